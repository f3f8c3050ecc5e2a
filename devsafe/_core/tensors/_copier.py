"""Copies tensors to and from their places in a buffer, which is on the host or on a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from devsafe._core.tensors._bytes import is_raw, memory_of, move_memory
from devsafe._core.tensors._layout import Extent
from devsafe._core.tensors._packer import Packer
from devsafe._core.tensors._pump import SMALL_BYTES


class Route(NamedTuple):
    extent: Extent
    position: int  # of its tensor, in the list that a copier is given


class Copier:
    """A plan for `tensors` and any buffer on `device`. Every copy is complete on return.

    It keeps no tensor alive, and is valid for as long as they have the same addresses and layouts.
    The caller must have waited for whatever else uses them.
    """

    def __init__(self, routes: list[Route], tensors: list[Tensor], device: torch.device) -> None:
        self._small: list[tuple[slice, memoryview]] = []  # host to host: a place, and its tensor's memory
        self._large: list[tuple[int, int, int]] = []  # likewise: an offset, an address and a length
        self._others: list[Route] = []  # for torch to copy
        # Making a view costs more than copying a small tensor, so each buffer's are kept.
        self._places = WeakTensorKeyDictionary()
        self._packers: dict[bool, Packer] = {}  # for packing, and for unpacking
        # A GPU that would gain from reaching a host buffer directly, if there is one.
        self.bulk_card: torch.device | None = None
        on_host = device.type == "cpu"
        for route in routes:
            extent, tensor = route.extent, tensors[route.position]
            start, nbytes = extent.start, extent.nbytes
            if not nbytes:
                continue
            if (
                on_host
                and tensor.is_cpu
                and tensor.dtype == extent.dtype
                and is_raw(tensor)
                and extent.is_contiguous
            ):
                # Python's own copy has the least overhead, but holds the GIL.
                if nbytes <= SMALL_BYTES:
                    self._small.append((slice(start, start + nbytes), memory_of(tensor)))
                else:
                    self._large.append((start, tensor.data_ptr(), nbytes))
            else:
                self._others.append(route)
                if on_host and not tensor.is_cpu and nbytes > SMALL_BYTES:
                    self.bulk_card = tensor.device

    def pack(self, tensors: list[Tensor], buffer: Tensor) -> None:
        if self._small:
            memory = memory_of(buffer)
            for place, own in self._small:
                memory[place] = own
        if self._large:
            base = buffer.data_ptr()
            move_memory([(base + start, address, nbytes) for start, address, nbytes in self._large])
        self._copy_by_torch(tensors, buffer, packing=True)

    def unpack(self, buffer: Tensor, tensors: list[Tensor]) -> None:
        if self._small:
            memory = memory_of(buffer)
            for place, own in self._small:
                own[:] = memory[place]
        if self._large:
            base = buffer.data_ptr()
            move_memory([(address, base + start, nbytes) for start, address, nbytes in self._large])
        self._copy_by_torch(tensors, buffer, packing=False)

    def _copy_by_torch(self, tensors: list[Tensor], buffer: Tensor, packing: bool) -> None:
        if not self._others:
            return
        if buffer not in self._places:
            alias = buffer.detach()  # A view of the buffer itself would keep it alive.
            self._places[buffer] = [route.extent.view(alias) for route in self._others]
        places = self._places[buffer]
        own = [tensors[route.position] for route in self._others]
        targets, sources = (places, own) if packing else (own, places)
        if packing not in self._packers:
            self._packers[packing] = Packer(targets, sources)
        finish = self._packers[packing].start(targets, sources)
        finish()
