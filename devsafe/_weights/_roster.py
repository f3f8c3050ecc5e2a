"""Which subscribers live, and what each holds. Each owns a small region that says so, and that ends with it."""

import contextlib
import os
import struct
import time
from typing import NamedTuple

from devsafe._ipc import _regions, _removal, _system
from devsafe._ipc._regions import Region

_RECORD = struct.Struct("3Q")  # a process id, a version, and the clock's nanoseconds when that was taken


class SubscriberStatus(NamedTuple):
    """A living subscriber."""

    pid: int
    version: int  # 0 until it holds a version of this run
    seconds: float  # since it took that version, or since it joined


class Entry:
    """One subscriber's line in the roster of the run `run_id`."""

    def __init__(self, run_id: str) -> None:
        self._stem = _stem(run_id)
        self._pid = self._version = 0
        self.note(0)

    def note(self, version: int) -> None:
        pid = os.getpid()
        if pid != self._pid:  # A forked child that pulls is a subscriber of its own.
            _regions.sweep(self._stem)
            self._region = Region.create(self._stem, _RECORD.size)
        elif version == self._version:
            return
        self._region.memory[:] = _RECORD.pack(pid, version, time.monotonic_ns())
        self._pid, self._version = pid, version

    def close(self) -> None:
        self._region.close()


def living(run_id: str) -> list[SubscriberStatus]:
    found = []
    for path in _regions.find(_stem(run_id)):
        # It may be just leaving or joining.
        with contextlib.suppress(FileNotFoundError, struct.error), _system.open_file(path) as file:
            pid, version, since = _RECORD.unpack(file.read())
            if pid:
                found.append(SubscriberStatus(pid, version, (time.monotonic_ns() - since) / 1e9))
    return sorted(found)


def remove(run_id: str) -> None:
    for path in _regions.paths(_regions.path_of(_stem(run_id))):
        _removal.remove(path)


def _stem(run_id: str) -> str:
    return f"@subscriber-{run_id}-"
