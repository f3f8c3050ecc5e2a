"""Reports how much of a checkpoint has been read."""

import sys
import time
from collections.abc import Callable
from pathlib import Path


class Meter:
    """Counts bytes for `load`'s `progress` argument."""

    def __init__(self, path: Path, total: int, progress: bool | Callable[[int, int], object]) -> None:
        self.path = path
        self.total = total
        self.progress = progress
        self._done = 0
        self._next_line = 0.0  # when stderr is next written to, by time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._done < self.total:  # Completion is reported once, by `finish`.
            self._report(self._done)

    def finish(self) -> None:
        self._report(self.total)

    def _report(self, done: int) -> None:
        if callable(self.progress):
            self.progress(done, self.total)
        elif self.progress and done == self.total:
            self._print(1, end="\n")
        elif self.progress and time.monotonic() >= self._next_line:
            # A terminal gets one line, rewritten. A log gets a line now and then.
            if sys.stderr.isatty():
                self._print(done / self.total, end="\r")
                self._next_line = time.monotonic() + 0.2
            else:
                self._print(done / self.total, end="\n")
                self._next_line = time.monotonic() + 5

    def _print(self, share: float, end: str) -> None:
        line = f"Loading {self.path.name}: {share:4.0%} of {size(self.total)}"
        print(line, end=end, file=sys.stderr, flush=True)


def size(nbytes: int) -> str:
    if nbytes >= 2**30:
        return f"{nbytes / 2**30:,.2f} GiB"
    return f"{nbytes / 2**20:,.1f} MiB"
