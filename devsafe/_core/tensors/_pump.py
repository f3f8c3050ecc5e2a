"""Carries bytes across the bus between the host and one GPU, a chunk at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core.tensors._bytes import copy_into, is_raw
from devsafe._core.tensors._layout import in_order_of

# The most that crosses in one copy. A pump pins two of these at most, and torch keeps them for the next.
CHUNK_BYTES = 32 * 2**20
# Up to this size a tensor's own copy costs more than packing it with others.
SMALL_BYTES = 256 * 2**10

# The host's share of a chunk: filling the staging memory that it is given, or emptying it.
HostWork = Callable[[Tensor], object]


class _Chunk(NamedTuple):
    """A copy that is under way."""

    buffer: Tensor  # its staging memory
    stage: Tensor  # what crosses, in that memory
    wait: Callable[[], None]
    drain: HostWork | None  # what the host has to do once it has landed


class Pump:
    """Queues copies on the GPU's current stream. The host works on one chunk while the bus carries another.

    Nothing is complete, and no source may be changed or dropped, until `finish` has returned.
    """

    def __init__(self, card: torch.device) -> None:
        self.card = card
        self._chunks: deque[_Chunk] = deque()
        self._wait_for_all: Callable[[], None] | None = None

    def upload(self, to: Tensor, fill: HostWork, dtype: torch.dtype | None = None) -> None:
        """Send what `fill` puts in a host tensor with the shape of `to`, which is one chunk at most."""
        buffer, stage = self._stage(to.shape, dtype or to.dtype)
        fill(stage)
        copy_into(to, stage, non_blocking=True)
        self._chunks.append(_Chunk(buffer, stage, _backend.mark(self.card), None))

    def download(self, source: Tensor, drain: HostWork, dtype: torch.dtype | None = None) -> None:
        """Fetch `source`, which is one chunk at most. `drain` gets it on the host, by the end of `finish`."""
        buffer, stage = self._stage(source.shape, dtype or source.dtype)
        copy_into(stage, source, non_blocking=True)
        self._chunks.append(_Chunk(buffer, stage, _backend.mark(self.card), drain))

    def copy(self, to: Tensor, source: Tensor) -> None:
        """Like `to.copy_(source)`, for tensors of one shape and any size."""
        if to.is_cpu == source.is_cpu:
            copy_into(to, source)
            return
        on_host, on_card = sorted((to, source), key=lambda tensor: not tensor.is_cpu)
        # A GPU casts and transposes faster than the host, but the bus should carry the narrower dtype.
        if on_host.itemsize <= on_card.itemsize and not _backend.lacks(self.card, on_host.dtype):
            try:
                self._copy_as(on_host, to, source)
                return
            except torch.OutOfMemoryError:
                pass  # A full GPU has no room to do either.
        self._copy_as(on_card, to, source)

    def _copy_as(self, like: Tensor, to: Tensor, source: Tensor) -> None:
        """The bytes cross in the dtype and the order in which `like` has them."""
        limit = CHUNK_BYTES // like.itemsize
        targets, sources = pieces(in_order_of(like, to), limit), pieces(in_order_of(like, source), limit)
        for target, piece in zip(targets, sources, strict=True):
            if not piece.is_cpu:
                # torch would apply these two flags on the host, without waiting for the copy.
                piece = piece.resolve_conj().resolve_neg()
            if self._reaches(piece if piece.is_cpu else target, like.dtype):
                copy_into(target, piece, non_blocking=True)
            elif piece.is_cpu:
                self.upload(target, partial(copy_into, source=piece), like.dtype)
            else:
                self.download(piece, partial(copy_into, target), like.dtype)

    def _reaches(self, on_host: Tensor, dtype: torch.dtype) -> bool:
        """Whether the GPU can use this memory as it is, with no staging."""
        fits = on_host.dtype == dtype and is_raw(on_host)
        return fits and _backend.has_streams(self.card) and on_host.is_pinned()

    def _stage(self, shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A free staging buffer, and a tensor in it."""
        nbytes, buffer = shape.numel() * dtype.itemsize, None
        if len(self._chunks) == 2:
            oldest = self._chunks[0]
            oldest.wait()
            _drain(oldest)
            buffer = self._chunks.popleft().buffer
        if buffer is None or len(buffer) < nbytes:
            buffer = _backend.staging_buffer(nbytes, self.card)
        return buffer, buffer[:nbytes].view(dtype).view(shape)

    def seal(self) -> None:
        """Let `finish` wait for what the current stream has been given until now, and for nothing later."""
        self._wait_for_all = _backend.mark(self.card)

    def finish(self) -> None:
        wait = self._wait_for_all or _backend.mark(self.card)
        wait()
        for chunk in self._chunks:
            _drain(chunk)
        self._chunks.clear()
        self._wait_for_all = None


def _drain(chunk: _Chunk) -> None:
    if chunk.drain:
        # In this mode both ordinary and inference tensors can be written.
        with torch.inference_mode():
            chunk.drain(chunk.stage)


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of `tensor`, in order, that have `limit` elements at most."""
    if tensor.numel() <= limit:
        yield tensor
    elif rows := limit // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from pieces(row, limit)
