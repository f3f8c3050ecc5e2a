"""Races between processes on a GPU's memory that they all map.

Each such buffer has a folder, in which each process lists the work on it that its host has not waited for. A signal
to another process says nothing about that work, so an access that meets a listed one is a race.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from devsafe.sanitizer.report import _journal, _wording
from devsafe.sanitizer.report._findings import Finding, Site
from devsafe.sanitizer.report._sites import Place, site
from devsafe.sanitizer.rules._order import REGIONS_KEPT, Clock, Part, Stream
from devsafe.sanitizer.rules._regions import overlap

_LISTED = REGIONS_KEPT // 16  # The list is rewritten at each new entry.
# By (stream, is a write, region): the latest tick, and what the other processes are told.
_Unfinished = dict[tuple[Stream, bool, Part], tuple[int, dict[str, Any]]]


class Shared:
    def __init__(self, report: Callable[[Finding], object]) -> None:
        self.report = report
        self._unfinished: dict[Path, _Unfinished] = {}

    def access(self, folder: Path, stream: Stream, region: Part, write: bool, place: Place) -> None:
        mine, key = self._unfinished.setdefault(folder, {}), (stream, write, region)
        if key in mine:  # It has been listed all along, so a rival would have found it.
            mine[key] = stream.tick, mine[key][1]
            return
        if len(mine) >= _LISTED:
            del mine[next(iter(mine))]
        action = "written" if write else "read"
        listed = site(f"{action} by another process", place)
        mine[key] = stream.tick, {"write": write, "region": region, "site": asdict(listed)}
        # List first and look second: then of two processes at least one sees the other.
        self._publish(folder)
        for entry in _listed_by_others(folder):
            theirs = entry["region"]
            if theirs:
                offset, shape, strides, itemsize = theirs
                theirs = (offset, tuple(shape), tuple(strides), itemsize)
            if (write or entry["write"]) and overlap(region, theirs):
                self.report(_wording.ipc_race(site(action, place), Site.from_dict(entry["site"])))
                return

    def drop_finished(self) -> None:
        self._drop(lambda stream: stream.done)

    def hand_over(self, clock: Clock) -> None:
        """Other processes can wait for this work on the GPU, through an event or a collective."""
        self._drop(lambda stream: clock.get(stream, 0))

    def leave(self, folder: Path) -> None:
        """This process has unmapped the buffer, for which torch waits."""
        if self._unfinished.pop(folder, None):
            self._publish(folder)

    def _drop(self, over: Callable[[Stream], int]) -> None:
        for folder, mine in list(self._unfinished.items()):
            finished = [key for key, (tick, _) in mine.items() if tick <= over(key[0])]
            for key in finished:
                del mine[key]
            if not mine:
                self._unfinished.pop(folder, None)
            if finished:
                self._publish(folder)

    def _publish(self, folder: Path) -> None:
        file = folder / str(os.getpid())
        if mine := self._unfinished.get(folder):
            _journal.store(file, {"accesses": [entry for _, entry in mine.values()]})
        else:
            file.unlink(missing_ok=True)


def _listed_by_others(folder: Path) -> list[dict[str, Any]]:
    entries = []
    with contextlib.suppress(FileNotFoundError):  # The check is over.
        for name in os.listdir(folder):
            if name.isdigit() and int(name) != os.getpid() and _is_running(int(name)):
                entries += (_journal.load(folder / name) or {}).get("accesses", [])
    return entries


def _is_running(pid: int) -> bool:
    """A process's work on a GPU ends with it."""
    if os.name != "posix":
        return True
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
