"""Copies many tensors into as many others. Small ones cross the bus together."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from devsafe._core._backend import HOST, lacks
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import copy_into, is_raw, unexpanded
from devsafe._core.tensors._layout import ALIGNMENT, Layout
from devsafe._core.tensors._pump import SMALL_BYTES, Pump

Row = tuple[list[Tensor], list[Tensor]]  # targets of one dtype, and their sources, also of one dtype

# The dtypes that every backend can pack.
_PACKED_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PACKED_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Packer:
    """A plan for these targets and sources, and for any others with their devices, dtypes and layouts."""

    def __init__(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        # A bundle crosses in one copy. It holds the positions of its tensors, in a row for each pair of dtypes.
        self._bundles: dict[object, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._alone = []
        chunk = filled = 0
        for position, (to, source) in enumerate(zip(targets, sources, strict=True)):
            devices = to.device, source.device
            dtypes = to.dtype, source.dtype
            nbytes = to.nbytes
            if 0 < nbytes <= SMALL_BYTES and is_raw(to) and _can_pack(devices, dtypes):
                filled += nbytes + ALIGNMENT
                if filled > _pump.CHUNK_BYTES:
                    chunk += 1
                    filled = nbytes + ALIGNMENT
                self._bundles[devices, chunk][dtypes].append(position)
            elif nbytes:
                self._alone.append(position)

    def start(self, targets: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
        """Queue the copies on the current streams. Gives a function that completes them, from any thread."""
        alone = list(self._alone)
        pumps: dict[torch.device, Pump] = {}

        def pump_for(to: Tensor, source: Tensor) -> Pump:
            gpu = source.device if to.is_cpu else to.device
            return pumps.setdefault(gpu, Pump(gpu))

        def finish() -> None:
            for pump in pumps.values():
                pump.finish()

        try:
            # In this mode both ordinary and inference tensors can be written.
            with torch.inference_mode():
                for bundle in self._bundles.values():
                    rows = [
                        ([targets[at] for at in row], [sources[at] for at in row]) for row in bundle.values()
                    ]
                    try:
                        _copy_together(rows, pump_for)
                    except RuntimeError:  # A full GPU has no room for a bundle. Any other error comes again.
                        alone += chain(*bundle.values())
                for position in alone:
                    to, source = targets[position], sources[position]
                    copy = copy_into if to.is_cpu and source.is_cpu else pump_for(to, source).copy
                    copy(unexpanded(to, to), unexpanded(source, to))
        except BaseException:
            finish()  # Nothing may be written after the caller has given the memory away.
            raise
        for pump in pumps.values():
            pump.seal()
        return finish


@functools.cache
def _can_pack(devices: Sequence[torch.device], dtypes: Sequence[torch.dtype]) -> bool:
    """Each argument has the target's and then the source's. A bundle holds the target's dtype."""
    return devices != (HOST, HOST) and _PACKED_DTYPES.issuperset(dtypes) and not lacks(devices[1], dtypes[0])


def _copy_together(bundle: list[Row], pump_for: Callable[[Tensor, Tensor], Pump]) -> None:
    targets, sources = bundle[0]
    to, source = targets[0], sources[0]
    pump = pump_for(to, source)
    # A row's tensors lie end to end as one, since a place for each would cost more than copying it.
    layout = Layout()
    rows = []
    for targets, sources in bundle:
        targets, sources = list(map(Tensor.flatten, targets)), list(map(Tensor.flatten, sources))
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
