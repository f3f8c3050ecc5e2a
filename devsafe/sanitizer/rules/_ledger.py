"""Compares the collectives of the ranks on one machine, before they run: a mismatch may never return.

The ranks of a group share a file. It has a row for each of their latest calls, with a cell for each rank. A rank fills
its cell and then reads its neighbours', so of two that differ at least one finds out. Nobody waits.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from devsafe.sanitizer.report._findings import Site

_ROWS, _CELL = 256, 2048


@dataclass
class Call:
    """What the ranks must agree on."""

    kind: str  # with its reduction or its root
    site: Site
    dtype: str = ""
    elements: int = 0
    nbytes: int = 0
    # In an all-to-all: the elements that go to, and come from, the rank before and the rank after.
    sent: list[int] = field(default_factory=list)
    received: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.kind} of {self.elements:,} x {self.dtype}" if self.elements else self.kind

    def fits(self, following: "Call") -> bool:
        """Whether the next rank's call is the other half of this one."""
        if (self.kind, self.nbytes) != (following.kind, following.nbytes):
            return False
        as_bytes = "uint8" in (self.dtype, following.dtype) and "reduce" not in self.kind
        if self.dtype != following.dtype:
            return as_bytes
        return not self.sent or (self.sent[1], self.received[1]) == (following.received[0], following.sent[0])


class Ledger:
    """This process has the column `rank` of `size`."""

    def __init__(self, path: Path, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.count = 0
        self.latest: Call | None = None
        self.is_spoiled = False  # After one mismatch all later calls would be out of step.
        self._path = path
        self._neighbours = [other for other in (rank - 1, rank + 1) if 0 <= other < size]

    def enter(self, call: Call) -> tuple[int, Call] | None:
        """Record this rank's next call. Gives a rank that made another, and its call."""
        if self.is_spoiled:
            return None
        self.count += 1
        self.latest = call
        self._write(json.dumps([self.count, asdict(call)]).encode())
        for rank in self._neighbours:
            theirs = self._read(rank, self.count)
            if theirs and not self._agree(call, rank, theirs):
                self.is_spoiled = True
                return rank, theirs
        return None

    def withdraw(self) -> None:
        """The backend refused the latest call's arguments, so it never reached the other ranks."""
        if not self.is_spoiled:
            self._write(b"")
            self.count -= 1

    def fault(self) -> tuple[int, Call | None] | None:
        """After a failure: a rank whose call differs from the latest, or None in its place if it has made none."""
        for rank in self._neighbours if self.latest and self.count else ():
            for number in range(max(1, self.count - _ROWS + 1), self.count + 1):
                mine, theirs = self._read(self.rank, number), self._read(rank, number)
                if mine and theirs and not self._agree(mine, rank, theirs):
                    self.latest = mine
                    return rank, theirs
                if mine and not theirs and self._has_come(rank):
                    self.latest = mine
                    return rank, None
        return None

    def _agree(self, mine: Call, rank: int, theirs: Call) -> bool:
        if rank > self.rank:
            return mine.fits(theirs)
        return theirs.fits(mine)

    def _has_come(self, rank: int) -> bool:
        """A rank on another machine, or outside the check, never writes here."""
        return self._path.with_name(f"rank-{rank}").exists()

    def _offset(self, rank: int, number: int) -> int:
        return (number % _ROWS * self.size + rank) * _CELL

    def _write(self, text: bytes) -> None:
        cell = text[: _CELL - 4].ljust(_CELL - 4)
        try:
            with open(self._path, "r+b", buffering=0) as file:
                file.seek(self._offset(self.rank, self.count))
                file.write(zlib.crc32(cell).to_bytes(4) + cell)
        except FileNotFoundError:
            pass  # The check that held the file is over.

    def _read(self, rank: int, number: int) -> Call | None:
        try:
            with open(self._path, "rb", buffering=0) as file:
                file.seek(self._offset(rank, number))
                cell = file.read(_CELL)
            if zlib.crc32(cell[4:]).to_bytes(4) != cell[:4]:  # It is being written.
                return None
            found, fields = json.loads(cell[4:])
        except (FileNotFoundError, ValueError):
            return None
        return Call(**{**fields, "site": Site.from_dict(fields["site"])}) if found == number else None
