"""Copies many tensors into as many others. Small ones cross the bus together."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from devsafe._core import _backend, _torch_private
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import copy_into, is_raw, unexpanded
from devsafe._core.tensors._layout import ALIGNMENT, Extent, Layout
from devsafe._core.tensors._pump import SMALL_BYTES, Pump

# The dtypes that every backend can pack.
_PACKED_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


class _Row(NamedTuple):
    """Flat tensors of one dtype, laid end to end as one. A place for each would cost more than copying it."""

    extent: Extent
    targets: list[Tensor]
    sources: list[Tensor]
    sizes: list[int]


class Packer:
    """A plan for copying each of `sources` into the target of the same position and shape.

    It keeps no tensor alive, and serves any tensors that have the same devices, dtypes and layouts.
    """

    def __init__(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        self._alone: list[int] = []
        # A bundle crosses in one copy, and is one chunk at most. It has the positions in each of its rows.
        self._bundles: dict[object, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
        chunk = filled = 0
        for position, (to, source) in enumerate(zip(targets, sources, strict=True)):
            devices = to.device, source.device
            dtypes = to.dtype, source.dtype
            if 0 < to.nbytes <= SMALL_BYTES and is_raw(to) and _can_pack(devices, dtypes):
                room = to.nbytes + ALIGNMENT
                filled += room
                if filled > _pump.CHUNK_BYTES:
                    chunk += 1
                    filled = room
                self._bundles[devices, chunk][dtypes].append(position)
            elif to.nbytes:
                self._alone.append(position)

    def start(self, targets: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
        """Queue the copies on the current streams. Gives a function that completes them, from any thread."""
        pumps: dict[torch.device, Pump] = {}

        def pump_for(position: int) -> Pump:
            card = targets[position].device
            if card.type == "cpu":
                card = sources[position].device
            return pumps.setdefault(card, Pump(card))

        def finish() -> None:
            for pump in pumps.values():
                pump.finish()

        alone = list(self._alone)
        try:
            # In this mode both ordinary and inference tensors can be written.
            with torch.inference_mode():
                for bundle in self._bundles.values():
                    rows = list(bundle.values())
                    try:
                        _copy_together(rows, targets, sources, pump_for(rows[0][0]))
                    except RuntimeError:  # A full GPU has no room for a bundle. Any other error comes again.
                        alone += [position for row in rows for position in row]
                for position in alone:
                    to = targets[position]
                    ends = unexpanded(to, to), unexpanded(sources[position], to)
                    if to.is_cpu and sources[position].is_cpu:
                        copy_into(*ends)
                    else:
                        pump_for(position).copy(*ends)
        except BaseException:
            finish()  # Nothing may be written after the caller has given the memory away.
            raise
        for pump in pumps.values():
            pump.seal()
        return finish


@functools.cache
def _can_pack(devices: tuple[torch.device, ...], dtypes: tuple[torch.dtype, ...]) -> bool:
    """Each argument has the target's and then the source's. A bundle holds the target's dtype."""
    has_dtypes = _PACKED_DTYPES.issuperset(dtypes) and not _backend.lacks(devices[1], dtypes[0])
    return has_dtypes and any(map(_backend.is_card, devices))


def _copy_together(bundle: list[list[int]], targets: list[Tensor], sources: list[Tensor], pump: Pump) -> None:
    first = bundle[0][0]
    device, source_device = targets[first].device, sources[first].device
    if device == source_device:
        for row in bundle:
            _torch_private.copy_each([targets[at] for at in row], [sources[at] for at in row])
        return
    layout = Layout()
    rows = []
    for row in bundle:
        flat = [targets[at].flatten() for at in row]
        sizes = list(map(Tensor.numel, flat))
        extent = layout.add(flat[0].dtype, torch.Size([sum(sizes)]))
        rows.append(_Row(extent, flat, [sources[at].flatten() for at in row], sizes))
    # Once this is dropped, the allocator hands its memory only to later work on the same stream.
    scratch = torch.empty(layout.nbytes, dtype=torch.uint8, device=pump.card)
    if source_device.type == "cpu":
        pump.upload(scratch, functools.partial(_gather, rows))
        _scatter(rows, scratch)
    elif device.type == "cpu":
        pump.download(_gather(rows, scratch), functools.partial(_scatter, rows))
    else:
        scratch.copy_(_gather(rows, torch.empty_like(scratch, device=source_device)))
        _scatter(rows, scratch)


def _gather(rows: list[_Row], packed: Tensor) -> Tensor:
    for extent, _, sources, _ in rows:
        # Always with `out`, which autocast leaves alone.
        if extent.dtype == sources[0].dtype:
            torch.cat(sources, out=extent.view(packed))
        else:
            extent.view(packed).copy_(torch.cat(sources, out=sources[0].new_empty(0)))
    return packed


def _scatter(rows: list[_Row], packed: Tensor) -> None:
    """On a GPU this is one kernel for each row."""
    for extent, targets, _, sizes in rows:
        torch.split_with_sizes_copy(extent.view(packed), sizes, out=targets)
