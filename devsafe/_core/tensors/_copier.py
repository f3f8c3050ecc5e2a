"""Copies tensors to and from their places in a buffer, which is on the host or on a card."""

import contextlib
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from devsafe._core import _torch_private
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import copy_into, is_raw, memory_of, move_memory, unexpanded
from devsafe._core.tensors._layout import Extent, Layout, aligned
from devsafe._core.tensors._pump import SMALL_BYTES, Pump


class Route(NamedTuple):
    extent: Extent
    position: int  # of its tensor, in the list that a copier is given


class Copier:
    """A plan for `tensors` and any buffer on `device`. Every copy is complete on return.

    It keeps no tensor alive, and is valid for as long as they have the same addresses and layouts.
    The caller must have waited for whatever else uses them.
    """

    def __init__(self, routes: list[Route], tensors: list[Tensor], device: torch.device) -> None:
        self._device = device
        self._small: list[tuple[slice, memoryview]] = []  # host to host: a place, and its tensor's memory
        self._large: list[tuple[int, int, int]] = []  # likewise: an offset, an address and a length
        self._beside = _Group()  # on the buffer's own card
        self._bundles: dict[torch.device, list[_Bundle]] = defaultdict(list)  # small, across the bus
        self._others: list[Route] = []
        # A card that would gain from reaching a host buffer directly, if there is one.
        self.bulk_card: torch.device | None = None
        for route in routes:
            if route.extent.nbytes:
                self._plan(route, tensors[route.position])

    def _plan(self, route: Route, tensor: Tensor) -> None:
        extent, on_host = route.extent, self._device.type == "cpu"
        start, nbytes = extent.start, extent.nbytes
        in_order = is_raw(tensor) and extent.is_contiguous
        packs = in_order and _pump.packs(tensor.device, tensor.dtype, extent.dtype)
        if on_host and tensor.is_cpu and in_order and tensor.dtype == extent.dtype:
            # Python's own copy has the least overhead, but holds the GIL.
            if nbytes <= SMALL_BYTES:
                self._small.append((slice(start, start + nbytes), memory_of(tensor)))
            else:
                self._large.append((start, tensor.data_ptr(), nbytes))
        elif packs and not on_host and tensor.device == self._device:
            self._beside.add(route, tensor.dtype)
        elif packs and on_host and not tensor.is_cpu and nbytes <= SMALL_BYTES:
            bundles = self._bundles[tensor.device]
            if not bundles or aligned(bundles[-1].layout.nbytes) + nbytes > _pump.CHUNK_BYTES:
                bundles.append(_Bundle())
            bundles[-1].add(route, tensor.dtype)
        else:
            self._others.append(route)
            if on_host and not tensor.is_cpu:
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
        if not (self._beside.routes or self._bundles or self._others):
            return
        pumps: dict[torch.device, Pump] = {}
        with torch.inference_mode(), contextlib.ExitStack() as stack:

            def pump_for(card: torch.device) -> Pump:
                if card not in pumps:
                    pumps[card] = Pump(card)
                    stack.callback(pumps[card].finish)
                return pumps[card]

            if not buffer.is_cpu:
                pump_for(buffer.device)
                self._beside.copy(tensors, buffer, packing)
            alone = list(self._others)
            for card, bundles in self._bundles.items():
                for bundle in bundles:
                    if not bundle.copy(tensors, buffer, packing, pump_for(card)):
                        alone += bundle.routes
            for extent, position in alone:
                tensor, place = tensors[position], extent.view(buffer)
                if packing:
                    ends = place, tensor
                else:
                    ends = unexpanded(tensor, tensor), unexpanded(place, tensor)
                if cards := [end.device for end in ends if not end.is_cpu]:
                    pump_for(cards[0]).copy(*ends)
                else:
                    copy_into(*ends)


class _Group:
    """Tensors on the card that their buffer is on. A few kernels copy any number of them."""

    def __init__(self) -> None:
        self.routes: dict[tuple[torch.dtype, torch.dtype], list[Route]] = defaultdict(list)
        # Making a view costs more than copying a small tensor, so each buffer's are kept.
        self._views = WeakTensorKeyDictionary()

    def add(self, route: Route, dtype: torch.dtype) -> None:
        self.routes[dtype, route.extent.dtype].append(route)

    def copy(self, tensors: list[Tensor], buffer: Tensor, packing: bool) -> None:
        if buffer not in self._views:
            alias = buffer.detach()  # A view of the buffer itself would keep it alive.
            self._views[buffer] = [
                [route.extent.view(alias) for route in alike] for alike in self.routes.values()
            ]
        for alike, places in zip(self.routes.values(), self._views[buffer], strict=True):
            own = [tensors[route.position] for route in alike]
            if packing:
                _torch_private.copy_each(places, own)
            else:
                _torch_private.copy_each(own, places)


class _Bundle:
    """Small tensors that cross the bus in one copy, by way of a scratch buffer on their card."""

    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.layout = Layout()  # of the scratch buffer
        self._group = _Group()
        self._runs: list[list[int]] = []  # an offset in the scratch, one in the host buffer, and a length
        self._scratch: Tensor | None = None  # it holds memory only during a copy

    def add(self, route: Route, dtype: torch.dtype) -> None:
        place = self.layout.add(route.extent.dtype, route.extent.shape)
        self.routes.append(route)
        self._group.add(Route(place, route.position), dtype)
        if self._runs:
            here, there, nbytes = self._runs[-1]
            if (here + nbytes, there + nbytes) == (place.start, route.extent.start):
                self._runs[-1][2] += place.nbytes
                return
        self._runs.append([place.start, route.extent.start, place.nbytes])

    def copy(self, tensors: list[Tensor], buffer: Tensor, packing: bool, pump: Pump) -> bool:
        """False, with nothing done, if the card has no room."""
        try:
            if self._scratch is None:
                self._scratch = torch.empty(0, dtype=torch.uint8, device=pump.card)
            storage = self._scratch.untyped_storage().resize_(self.layout.nbytes)
        except RuntimeError:
            return False
        try:
            scratch = self._scratch.set_(storage)
            if packing:
                self._group.copy(tensors, scratch, packing)
                pump.download(scratch, partial(self._scatter, buffer))
            else:
                pump.upload(scratch, partial(self._gather, buffer))
                self._group.copy(tensors, scratch, packing)
        finally:
            # The allocator hands this memory only to later work on the same stream.
            storage.resize_(0)
        return True

    def _scatter(self, buffer: Tensor, stage: Tensor) -> None:
        to, source = memory_of(buffer), memory_of(stage)
        for here, there, nbytes in self._runs:
            to[there : there + nbytes] = source[here : here + nbytes]

    def _gather(self, buffer: Tensor, stage: Tensor) -> None:
        to, source = memory_of(stage), memory_of(buffer)
        for here, there, nbytes in self._runs:
            to[here : here + nbytes] = source[there : there + nbytes]
