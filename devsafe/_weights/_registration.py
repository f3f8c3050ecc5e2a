"""Pins the parts of a slot that a process copies to or from a GPU. The driver takes up to a second a GiB."""

import contextlib
import mmap
import weakref

import torch

from devsafe._core import _backend
from devsafe._core.tensors._layout import Extent
from devsafe._core.tensors._pump import SMALL_BYTES
from devsafe._ipc._regions import Region


class Registration:
    """The extents that it is given count from the offset `body` in `region`."""

    def __init__(self, region: Region, body: int) -> None:
        self._region, self._body = region, body
        self._extents: list[Extent] = []
        self._undo = contextlib.ExitStack()

    def cover(self, card: torch.device, extents: list[Extent]) -> None:
        """Try once for each list of extents."""
        # A generator comes here for each tensor, with the very same list.
        if extents is self._extents or extents == self._extents:
            return
        self.release()
        self._extents = extents
        weakref.finalize(self, self._undo.close).atexit = False
        for start, end in _spans(extents, self._body):
            undo = _backend.register(self._region.bytes[start:end], card)
            if undo is None:
                return
            self._undo.callback(undo)

    def release(self) -> None:
        self._extents = []
        self._undo.close()


def _spans(extents: list[Extent], body: int) -> list[list[int]]:
    """Whole pages. No extent lies partly in one, since the driver refuses a copy that does."""
    # torch takes a view for pinned if the start of its storage is.
    spans = [[0, mmap.PAGESIZE]]
    for extent in sorted((extent for extent in extents if extent.nbytes), key=lambda extent: extent.start):
        last = sum((size - 1) * step for size, step in zip(extent.shape, extent.stride, strict=True))
        start = body + extent.start
        end = start + (last + 1) * extent.dtype.itemsize
        start, end = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        if start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    # Small tensors cross through a staging buffer anyway.
    return [[start, end] for start, end in spans if start == 0 or end - start > SMALL_BYTES]
