"""Catches an upload whose source is refilled through a plain NumPy array or by compiled code, where no hook runs.

The source gets a checksum when the copy starts, and another when the host has waited for it.
"""

import ctypes
import weakref
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._findings import Finding
from devsafe.sanitizer.report._sites import Place
from devsafe.sanitizer.rules._order import Access, Buffer, unordered
from devsafe.sanitizer.rules._regions import Region, span, whole


class _Upload(NamedTuple):
    storage: torch.UntypedStorage
    buffer: Buffer
    region: Region
    checksum: int
    copy: Access
    exposed: Place


class Checksums:
    def __init__(self, report: Callable[[Finding], object]) -> None:
        self.report = report
        self.exposed: weakref.WeakKeyDictionary[Buffer, Place] = weakref.WeakKeyDictionary()
        self.uploads: list[_Upload] = []

    def expose(self, storage: torch.UntypedStorage, buffer: Buffer, place: Place) -> None:
        """The program has got an array over this storage."""
        first = buffer not in self.exposed
        self.exposed[buffer] = place
        for access, region in unordered(buffer, None) if first else ():
            self.watch(storage, buffer, region or whole(storage.nbytes()), access)

    def watch(self, storage: torch.UntypedStorage, buffer: Buffer, region: Region, copy: Access) -> None:
        # A download that is still under way will change the bytes with good right.
        if buffer in self.exposed and not any(access.write for access, _ in unordered(buffer, None)):
            checksum = _checksum(storage, region)
            self.uploads.append(_Upload(storage, buffer, region, checksum, copy, self.exposed[buffer]))

    def forget(self, buffer: Buffer) -> None:
        """torch itself has written to the buffer, which the other rules judge."""
        if self.uploads:
            self.uploads = [upload for upload in self.uploads if upload.buffer is not buffer]

    def check_finished(self) -> None:
        uploads, self.uploads = self.uploads, []
        for upload in uploads:
            if upload.copy.tick > upload.copy.stream.done:
                self.uploads.append(upload)
            elif _checksum(upload.storage, upload.region) != upload.checksum:
                self.report(_wording.numpy_overwrite(upload.copy, upload.exposed))


def _checksum(storage: torch.UntypedStorage, region: Region) -> int:
    start, length = span(region) or (0, 0)
    length = min(length, storage.nbytes() - start)
    return zlib.crc32((ctypes.c_char * length).from_address(storage.data_ptr() + start)) if length > 0 else 0
