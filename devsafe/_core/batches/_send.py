"""Makes the new tensors of a move: what `.to` gives, but with the plain ones handed to the packer."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from devsafe._core._backend import (
    can_wait,
    current_stream,
    has_streams,
    lacks,
    mark,
    on_stream,
    side_stream,
    staging_buffer,
)
from devsafe._core._errors import DevsafeError
from devsafe._core.batches._walk import Walk, path
from devsafe._core.tensors._layout import dense_stride, in_order_of, is_plain, sent_dtype
from devsafe._core.tensors._packer import Packer
from devsafe._core.tensors._pump import CHUNK_BYTES, SMALL_BYTES

Tensors = dict[int, Tensor]  # by the id of a tensor in the batch


def send(
    walk: Walk, tensors: Tensors, device: torch.device, dtype: torch.dtype | None, overlap: bool
) -> Callable[[], Tensors]:
    """Start the copies, on side streams if they are to `overlap`. Gives a function that completes them."""
    results: Tensors = {}
    raw = []
    targets, sources = [], []
    with contextlib.ExitStack() as streams:
        try:
            for key, tensor in tensors.items():
                tracked = tensor.requires_grad and torch.is_grad_enabled()
                crosses = _crosses_the_bus(tensor.device, device)
                if crosses and is_plain(tensor) and not tracked:
                    raw.append(tensor)
                    continue
                results[key] = tensor.to(device, sent_dtype(tensor, dtype))
                # Even a blocking copy between two GPUs returns before it has run.
                if crosses and tensor.device.type == device.type:
                    mark(device)()
            if overlap and raw:
                _enter_side_streams(streams, {tensor.device for tensor in raw}, device)
            for tensor in raw:
                result = _empty_like(tensor, sent_dtype(tensor, dtype), device, overlap)
                results[id(tensor)] = result
                targets.append(in_order_of(result, result))
                sources.append(in_order_of(result, tensor))
        except (RuntimeError, TypeError, AssertionError) as error:
            where = next(path(place) for place, found in walk.places().items() if found is tensor)
            # Callers catch this type to retry with a smaller batch.
            if isinstance(error, torch.OutOfMemoryError):
                error.add_note(f"Raised while moving {where} to {device}.")
                raise
            found = f"{where} ({tensor.device}, {tensor.dtype})"
            if lacks(device, sent_dtype(tensor, dtype)):
                raise DevsafeError(
                    f"Cannot move {found} to {device}, which has no {sent_dtype(tensor, dtype)}. "
                    "Cast floats with dtype=torch.float32, or pass skip=."
                ) from error
            raise DevsafeError(f"Cannot move {found} to {device}: {error}") from error
        wait = Packer(targets, sources).start(targets, sources)

    def finish() -> Tensors:
        wait()
        if overlap and has_streams(device):
            # Their memory belongs to the side stream, which must not reuse it while this one still reads it.
            stream = current_stream(device)
            for result in targets:
                result.record_stream(stream)
        return results

    return finish


@functools.cache
def _crosses_the_bus(source: torch.device, target: torch.device) -> bool:
    """Whether this is a copy to, from or between the GPUs of one backend that can be waited for."""
    ends = [device for device in (source, target) if device.type != "cpu"]
    return source != target and ends[0].type == ends[-1].type and can_wait(ends[0])


def _enter_side_streams(
    stack: contextlib.ExitStack, sources: set[torch.device], target: torch.device
) -> None:
    for card in filter(has_streams, sources | {target}):
        stream = side_stream(card)
        if card in sources:
            stream.wait_stream(current_stream(card))
        stack.enter_context(on_stream(card, stream))


def _empty_like(tensor: Tensor, dtype: torch.dtype, device: torch.device, overlap: bool) -> Tensor:
    # A download goes on without the host only into pinned memory, which is too scarce for a huge tensor.
    if overlap and device.type == "cpu" and SMALL_BYTES < tensor.nbytes <= 2 * CHUNK_BYTES:
        memory = staging_buffer(tensor.numel() * dtype.itemsize, tensor.device)
        return memory.view(dtype).as_strided(tensor.shape, dense_stride(tensor)).detach()
    return torch.empty_like(tensor, dtype=dtype, device=device)
