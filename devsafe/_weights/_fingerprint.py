"""A number for each entry of a state dict. Users log these, so the definition must never change.

A tensor's bytes, in row-major order, are read as little-endian int32 words. Each word is multiplied by an odd
weight for its position, and the products are summed modulo 2**64. Zeros add nothing, so the sums of shards add up
to that of the whole. The number is a hash of the dtype, the shape and the sum.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from devsafe._core._backend import HOST, wait_for_cards
from devsafe._core.batches._move import move
from devsafe._core.tensors._bytes import bytes_of
from devsafe._core.tensors._layout import Box, require_float, sent_dtype, tied_groups
from devsafe._core.tensors._pump import pieces
from devsafe._core.tensors._shards import Sharding
from devsafe._weights._ranks import Ranks, mesh_ranks, reporting_failure
from devsafe._weights._source import AnySource, for_each_part, reader_of
from devsafe._weights._state import Contents

# A position's weight is a table's entry for its place in a block, times a hash of the block's number.
_BLOCK_WORDS = 2**18
# The most elements that are cast or put in order at a time.
_RUN = 2**20


def fingerprint(source: AnySource, *, dtype: torch.dtype | None = None) -> dict[str, int]:
    """A checksum for each entry of a state dict, to compare weights between processes or over time.

    A number depends on the dtype, the shape and each value at its position, and not on the device, the strides or
    the sharding. It is computed where the tensors are, in a few MiB. It needs no publisher, so it can check any
    framework's own sync. It guards against accidents, not against forgery.

    Args:
        source: Whatever a `WeightPublisher` takes. If it holds DTensors, every rank of their mesh makes this call.
        dtype: Casts floating-point tensors first, to compare a `float32` trainer with a `bfloat16` engine.

    Returns:
        A number below `2**63` for each name of `state_dict()`, in its order. They are the same in every release.

    Raises:
        DevsafeError: The source holds something that a publisher would refuse.
        TypeError: `source` is of another kind, or `dtype` is not a floating-point type.

    Example:
        >>> import torch, devsafe
        >>> model = torch.nn.Linear(4, 2)
        >>> before = devsafe.fingerprint(model)
        >>> model.bias.data += 1
        >>> after = devsafe.fingerprint(model.to("cuda:1"))
        >>> [name for name in before if before[name] != after[name]]
        ['bias']
    """
    require_float(dtype)
    prints: dict[str, Any] = {}  # for a tensor, at first its dtype and shape
    sums: dict[str, tuple[Box | None, Tensor]] = {}  # over this rank's part, and still on its device
    shardings: list[Sharding] = []
    workspace = functools.cache(_workspace)

    def add(contents: Contents) -> None:
        wait_for_cards()
        contents.check_supported()
        prints.update(dict.fromkeys(contents.all_names))
        prints.update({name: digest(value) for name, value in contents.extra_values().items()})
        shardings.extend(map(Sharding.of, contents.sharded.values()))
        with torch.inference_mode():
            for group in tied_groups(contents.tensors):
                form, part = _sum(contents, group[0], dtype, workspace)
                for position in group:
                    prints[contents.names[position]], sums[contents.names[position]] = form, part

    with reporting_failure():
        wait_for_cards()  # A function or a hook may compute from tensors that an offload is still filling.
        # A mapping is read only once here, so it need not be one that can follow its model.
        for_each_part(
            Contents.of_mapping(source) if isinstance(source, Mapping) else reader_of(source)(), add
        )
        totals = move([total for _, total in sums.values()], HOST)
    own = {name: (box, total.item()) for (name, (box, _)), total in zip(sums.items(), totals, strict=True)}
    ranks = []
    if shardings:
        ranks = Ranks(mesh_ranks(shardings)).together(lambda: own)
    for name in own:
        # A part that several ranks hold counts once. This rank's copy comes last, so a replica that differs shows.
        by_box = dict(held[name] for held in (*ranks, own) if name in held)
        prints[name] = _hash(prints[name], sum(by_box.values()) % 2**64)
    return prints


def digest(value: Any) -> int:
    """The number for extra state. Like a tensor's, it does not depend on devices."""
    if isinstance(value, Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return fingerprint({"": dense})[""]
    if isinstance(value, Mapping):
        return _hash("mapping", sorted(map(digest, value.items())))
    if isinstance(value, set | frozenset):
        return _hash("set", sorted(map(digest, value)))
    if isinstance(value, list | tuple):
        return _hash("sequence", list(map(digest, value)))
    if isinstance(value, int | float | complex | str | bytes | type | torch.dtype | None):
        return _hash(value)
    return digest(value.__reduce_ex__(2)[1:3])


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "little") >> 1


@functools.cache
def _table() -> Tensor:
    noise = bytearray(hashlib.shake_128(b"devsafe fingerprint").digest(8 * _BLOCK_WORDS))
    return torch.frombuffer(noise, dtype=torch.int64) | 1


def _workspace(device: torch.device) -> tuple[Tensor, Tensor]:
    """The table, and room for a block. New memory for each block would cost more than the arithmetic."""
    return _table().to(device), torch.empty_like(_table(), device=device)


def _sum(contents: Contents, position: int, dtype: torch.dtype | None, workspace: Any) -> tuple[str, Any]:
    """The whole tensor's dtype and shape, and this rank's part with its sum."""
    tensor, box = contents.tensors[position], contents.box(position)
    shape, sent = tuple(contents.whole(position).shape), sent_dtype(tensor, dtype)
    table, scratch = workspace(tensor.device)
    total = table.new_zeros(())
    for start, run in _runs(tensor, box, shape, 0):
        words = _words(run.to(sent), start * sent.itemsize)
        block, place = divmod(start * sent.itemsize // 4, _BLOCK_WORDS)
        while count := min(words.numel(), _BLOCK_WORDS - place):
            weights, wide = table[place : place + count], scratch[:count].copy_(words[:count])
            # dot is quicker, but only the CPU has it for integers.
            total.add_(wide.dot(weights) if wide.is_cpu else wide.mul_(weights).sum(), alpha=_hash(block) | 1)
            words, block, place = words[count:], block + 1, 0
    return f"{sent} {shape}", (box, total)


def _words(run: Tensor, start: int) -> Tensor:
    """Those that `run` touches, if it begins `start` bytes into the whole."""
    data = bytes_of(run)
    if start % 4 or data.nbytes % 4 or data.storage_offset() % 4:
        data = torch.nn.functional.pad(data, (start % 4, 4 + -(start + data.nbytes) % 4))
    return data.view(torch.int32)


def _runs(
    tensor: Tensor, box: Box | None, shape: tuple[int, ...], start: int
) -> Iterator[tuple[int, Tensor]]:
    """Runs of the whole tensor of `shape`, each with the number of its first element. Outside `box` they are 0."""
    if not tensor.numel():
        return
    row = math.prod(shape[1:])
    if box:
        start += box[0][0] * row
    if box is None or tensor.shape[1:] == shape[1:]:
        for piece in pieces(tensor, _RUN):
            yield start, piece
            start += piece.numel()
    elif row > _RUN:
        for number, inner in enumerate(tensor.unbind()):
            yield from _runs(inner, box[1:], shape[1:], start + number * row)
    else:
        for rows in tensor.split(_RUN // row):
            padded = rows.new_zeros((len(rows), *shape[1:]))
            padded[(..., *(slice(at, at + length) for at, length in box[1:]))] = rows
            yield start, padded
            start += padded.numel()
