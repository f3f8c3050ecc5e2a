"""The loads and stores of one run of a kernel. It stands in for the interpreter's native module, which makes them."""

import ctypes
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from triton._C.libtriton import interpreter as native

Range = tuple[int, int]  # of addresses: the first, and one past the last


@dataclass
class Buffer:
    """A storage that a kernel can reach, and the part of it that the kernel has used."""

    storage: torch.UntypedStorage
    loaded: Range | None = None
    stored: Range | None = None

    def __post_init__(self) -> None:
        self.begin = self.storage.data_ptr()
        self.end = self.begin + self.storage.nbytes()


class Traffic:
    def __init__(
        self, storages: list[torch.UntypedStorage], find: Callable[[int], torch.UntypedStorage | None]
    ) -> None:
        """`find` gives the storage at an address that belongs to no argument, as in a table of pointers."""
        self.buffers = [Buffer(storage) for storage in storages]
        self.stray_store: int | None = None  # an address in no storage
        self._find = find
        self._overwritten: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def load(self, addresses: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: np.dtype) -> np.ndarray:
        # A GPU seldom notices a load past the end of a tensor, and kernels in use rely on that.
        return native.load(addresses, self._note(addresses, mask, dtype.itemsize, "loaded"), other, dtype)

    def store(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        native.store(addresses, values, self._before_store(addresses, values, mask))

    def atomic_rmw(
        self, operation: Any, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray, order: Any
    ) -> np.ndarray:
        return native.atomic_rmw(
            operation, addresses, values, self._before_store(addresses, values, mask), order
        )

    def atomic_cas(self, addresses: np.ndarray, old: np.ndarray, new: np.ndarray, order: Any) -> np.ndarray:
        if not self._before_store(addresses, new, np.ones(addresses.shape, dtype=bool)).all():
            return old
        return native.atomic_cas(addresses, old, new, order)

    def swap(self) -> None:
        """Take the stores back. A second call makes them again."""
        self._overwritten.reverse()
        for position, (addresses, values, mask) in enumerate(self._overwritten):
            self._overwritten[position] = addresses, native.load(addresses, mask, values, values.dtype), mask
            native.store(addresses, values, mask)

    def digest(self) -> int:
        """Of the memory that the kernel has used, as it is now."""
        digest = 0
        for buffer in self.buffers:
            for begin, end in filter(None, (buffer.loaded, buffer.stored)):
                digest = zlib.crc32((ctypes.c_char * (end - begin)).from_address(begin), digest)
        return digest

    def _before_store(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        valid = self._note(addresses, mask, values.itemsize, "stored")
        strays = addresses[np.logical_and(mask, ~valid)]
        if strays.size:
            self.stray_store = int(strays[0])
        self._overwritten.append((addresses, native.load(addresses, valid, values, values.dtype), valid))
        return valid

    def _note(self, addresses: np.ndarray, mask: np.ndarray, size: int, use: str) -> np.ndarray:
        """Widen the used part of each buffer that is hit. Returns `mask` without the addresses that hit none."""
        valid = np.broadcast_to(mask, addresses.shape).astype(bool)
        left = addresses[valid]
        while left.size:
            first = int(left.min())
            buffer = self._buffer_at(first, size)
            if buffer is None:
                gap_end = min(
                    (other.begin for other in self.buffers if other.begin > first), default=2**64 - 1
                )
                valid &= (addresses < first) | (addresses >= gap_end)
                left = left[(left >= gap_end) & (left > first)]
                continue
            inside = left <= buffer.end - size
            last = int(left[inside].max()) + size
            begin, end = getattr(buffer, use) or (first, last)
            setattr(buffer, use, (min(begin, first), max(end, last)))
            left = left[~inside]
        return valid

    def _buffer_at(self, address: int, size: int) -> Buffer | None:
        for buffer in self.buffers:
            if buffer.begin <= address < buffer.end:
                return buffer if address + size <= buffer.end else None
        storage = self._find(address)
        if storage is None:
            return None
        self.buffers.append(Buffer(storage))
        return self._buffer_at(address, size)
