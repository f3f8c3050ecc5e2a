"""Copies tensors to and from a version's bytes, bit for bit. Every copy is complete on return."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from devsafe._streams import wait_for_device
from devsafe._weights._manifest import Entry

# Below this, a torch call costs more than the copy.
_SMALL = 2**18
# Python's own copies hold the GIL, so none is longer than this.
_SPAN = 2**25
# Device tensors cross in pinned chunks of about this size, one in flight while the host copies another.
_CHUNK = 2**26
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Route = tuple[Entry, int]  # an entry, and the index of its tensor


class Block(NamedTuple):
    """The same bytes, seen by Python and by torch."""

    memory: memoryview
    bytes: Tensor


class Copier:
    """Valid for as long as the fingerprint of `tensors` is. It keeps none of them alive."""

    def __init__(self, routes: list[Route], tensors: list[Tensor]) -> None:
        self._raw: list[tuple[slice, memoryview]] = []
        self._host: list[Route] = []
        self._device: list[Route] = []
        for entry, index in routes:
            tensor, nbytes = tensors[index], entry.stop - entry.start
            if not nbytes:
                continue
            if not tensor.is_cpu:
                self._device.append((entry, index))
            elif is_plain(tensor, entry) and (nbytes < _SMALL or _few_threads()):
                raw = memoryview((ctypes.c_char * nbytes).from_address(tensor.data_ptr())).cast("B")
                for at in range(0, nbytes, _SPAN):
                    piece = raw[at : at + _SPAN]
                    self._raw.append((slice(entry.start + at, entry.start + at + len(piece)), piece))
            else:
                self._host.append((entry, index))

    def pack(self, tensors: list[Tensor], block: Block) -> None:
        memory = block.memory
        for span, raw in self._raw:
            memory[span] = raw
        if self._host or self._device:
            with torch.inference_mode():
                for entry, index in self._host:
                    _copy(entry.view(block.bytes), tensors[index])
                for device, routes in self._by_device(tensors).items():
                    _download(device, routes, tensors, block.bytes)

    def unpack(self, block: Block, tensors: list[Tensor]) -> None:
        memory = block.memory
        for span, raw in self._raw:
            raw[:] = memory[span]
        if self._host or self._device:
            with torch.inference_mode():
                for entry, index in self._host:
                    _copy(tensors[index], entry.view(block.bytes))
                for device, routes in self._by_device(tensors).items():
                    _upload(device, routes, tensors, block.bytes)

    def _by_device(self, tensors: list[Tensor]) -> dict[torch.device, list[Route]]:
        routes = defaultdict(list)
        for entry, index in self._device:
            routes[tensors[index].device].append((entry, index))
        return routes


def is_plain(tensor: Tensor, entry: Entry) -> bool:
    """Whether the tensor's memory looks exactly like the entry's bytes."""
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.dtype == entry.dtype and tensor.is_contiguous() and not lazy


def unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """One slice along each dimension in which `like` repeats its memory."""
    for dim, stride in enumerate(like.stride()):
        if stride == 0 and like.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    first, second = (tensor.detach().to_dense().resolve_conj().resolve_neg() for tensor in (first, second))
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    return torch.equal(_bits(first).cpu(), _bits(second).cpu())


def _bits(tensor: Tensor) -> Tensor:
    """As integers, since some dtypes have no kernels and NaN has many spellings."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def _copy(to: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    if 0 in to.stride():
        to, source = unexpanded(to, to), unexpanded(source, to)
    if to.dtype != source.dtype or any(t.is_conj() or t.is_neg() for t in (to, source)):
        to.copy_(source, non_blocking=non_blocking)
    elif to.is_cpu and source.is_cpu and to.is_contiguous() and source.is_contiguous() and _few_threads():
        ctypes.memmove(to.data_ptr(), source.data_ptr(), to.nbytes)
    else:
        _bits(to).copy_(_bits(source), non_blocking=non_blocking)


def _few_threads() -> bool:
    # One thread of memmove beats one of torch's copy, but not several.
    return torch.get_num_threads() <= 2


def _chunks(device: torch.device, routes: list[Route]) -> Iterator[tuple[int, Tensor, list[Route]]]:
    """Runs of adjacent entries: the offset, a host buffer for the run, and its routes into that buffer."""
    runs: list[list[Route]] = []
    for entry, index in sorted(routes, key=lambda route: route[0].start):
        if not runs or entry.start != runs[-1][-1][0].stop or entry.stop - runs[-1][0][0].start > _CHUNK:
            runs.append([])
        runs[-1].append((entry, index))
    for run in runs:
        start, stop = run[0][0].start, run[-1][0].stop
        # Pinning makes a context on the current card, which need not be one that this process uses.
        with torch.accelerator.device_index(device.index):
            buffer = torch.empty(
                stop - start, dtype=torch.uint8, device="cpu", pin_memory=device.type != "mps"
            )
        yield start, buffer, [(e._replace(start=e.start - start, stop=e.stop - start), i) for e, i in run]


def _download(device: torch.device, routes: list[Route], tensors: list[Tensor], data: Tensor) -> None:
    landed = None
    wait_for_device(device)  # The optimizer may have run on another stream.
    for start, buffer, run in _chunks(device, routes):
        for entry, index in run:
            _copy(entry.view(buffer), tensors[index].to(entry.dtype), non_blocking=device.type != "mps")
        if landed:
            _copy(*landed)
        wait_for_device(device)
        landed = data[start : start + len(buffer)], buffer
    if landed:
        _copy(*landed)


def _upload(device: torch.device, routes: list[Route], tensors: list[Tensor], data: Tensor) -> None:
    for start, buffer, run in _chunks(device, routes):
        _copy(buffer, data[start : start + len(buffer)])
        wait_for_device(
            device
        )  # For the chunk before, and for any forward pass that still reads the old weights.
        for entry, index in run:
            _copy(tensors[index], entry.view(buffer), non_blocking=device.type != "mps")
    wait_for_device(device)
