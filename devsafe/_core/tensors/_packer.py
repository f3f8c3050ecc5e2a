"""Copies many tensors into as many others. Small ones cross the bus together."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from devsafe._core._backend import HOST, lacks
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import copy_into, is_raw, unexpanded
from devsafe._core.tensors._layout import ALIGNMENT, Layout
from devsafe._core.tensors._pump import SMALL_BYTES, Pump

Pairs = list[tuple[Tensor, Tensor]]  # targets, each with its source of the same shape
Bundle = dict[object, Pairs]  # crosses in one copy, and has a row for each pair of dtypes

# The dtypes that every backend can pack.
_PACKED_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PACKED_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def start_copies(pairs: Pairs) -> Callable[[], None]:
    """Queue the copies on the current streams. Gives a function that completes them, from any thread."""
    bundles, alone = _sort(pairs)
    pumps: dict[torch.device, Pump] = {}

    def pump_for(to: Tensor, source: Tensor) -> Pump:
        card = source.device if to.is_cpu else to.device
        return pumps.setdefault(card, Pump(card))

    def finish() -> None:
        for pump in pumps.values():
            pump.finish()

    try:
        # In this mode both ordinary and inference tensors can be written.
        with torch.inference_mode():
            for bundle in bundles:
                rows = list(bundle.values())
                try:
                    _copy_together(rows, pump_for(*rows[0][0]))
                except RuntimeError:  # A full GPU has no room for a bundle. Any other error comes again.
                    alone += chain(*rows)
            for to, source in alone:
                copy = copy_into if to.is_cpu and source.is_cpu else pump_for(to, source).copy
                copy(unexpanded(to, to), unexpanded(source, to))
    except BaseException:
        finish()  # Nothing may be written after the caller has given the memory away.
        raise
    for pump in pumps.values():
        pump.seal()
    return finish


def _sort(pairs: Pairs) -> tuple[Iterable[Bundle], Pairs]:
    """The bundles and the other pairs. A bundle is one chunk at most."""
    bundles: dict[object, Bundle] = defaultdict(lambda: defaultdict(list))
    alone = []
    chunk = filled = 0
    for to, source in pairs:
        devices = to.device, source.device
        dtypes = to.dtype, source.dtype
        if 0 < to.nbytes <= SMALL_BYTES and is_raw(to) and _can_pack(devices, dtypes):
            filled += to.nbytes + ALIGNMENT
            if filled > _pump.CHUNK_BYTES:
                chunk += 1
                filled = to.nbytes + ALIGNMENT
            bundles[devices, chunk][dtypes].append((to, source))
        elif to.nbytes:
            alone.append((to, source))
    return bundles.values(), alone


@functools.cache
def _can_pack(devices: Sequence[torch.device], dtypes: Sequence[torch.dtype]) -> bool:
    """Each argument has the target's and then the source's. A bundle holds the target's dtype."""
    return devices != (HOST, HOST) and _PACKED_DTYPES.issuperset(dtypes) and not lacks(devices[1], dtypes[0])


def _copy_together(bundle: list[Pairs], pump: Pump) -> None:
    # A row's tensors lie end to end as one, since a place for each would cost more than copying it.
    layout = Layout()
    rows = []
    for pairs in bundle:
        targets = [to.flatten() for to, _ in pairs]
        sources = [source.flatten() for _, source in pairs]
        sizes = list(map(Tensor.numel, targets))
        rows.append((layout.add(targets[0].dtype, torch.Size([sum(sizes)])), targets, sources, sizes))

    def gather(packed: Tensor) -> None:
        for extent, _, sources, _ in rows:
            # Always with `out`, which autocast leaves alone.
            if extent.dtype == sources[0].dtype:
                torch.cat(sources, out=extent.view(packed))
            else:
                extent.view(packed).copy_(torch.cat(sources, out=sources[0].new_empty(0)))

    def scatter(packed: Tensor) -> None:
        for extent, targets, _, sizes in rows:
            torch.split_with_sizes_copy(extent.view(packed), sizes, out=targets)

    to, source = bundle[0][0]
    # Once this is dropped, the allocator hands its memory only to later work on the same stream.
    scratch = (to if source.is_cpu else source).new_empty(layout.nbytes, dtype=torch.uint8)
    if source.is_cpu:
        pump.upload(scratch, gather)
    else:
        gather(scratch)
    if to.is_cpu:
        pump.download(scratch, scatter)
    else:
        scatter(scratch.to(to.device))
