"""What one call of `load` asks for, and how far it has got."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from devsafe._core.batches._patterns import Patterns

Progress = bool | Callable[[int, int], object]


@dataclass
class Request:
    path: Path  # a folder gives way to the model's file in it
    device: torch.device
    keys: list[str] | None  # None means all
    skip: Patterns
    progress: Progress
    total: int = 0  # bytes
    done: int = 0
    printed: int = -1  # the last percentage on stderr
    is_reporting: bool = False  # stays True if the user's function raises

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        if self.progress and self.done < self.total:  # Completion is reported once, by `load`.
            self.report(self.done)

    def report(self, done: int) -> None:
        percent = 10 * done // max(self.total, 1) * 10
        if callable(self.progress):
            self.is_reporting = True
            self.progress(done, self.total)
            self.is_reporting = False
        elif self.progress and percent > self.printed:
            print(f"Loading: {percent}% of {self.total:,} bytes", file=sys.stderr)
            self.printed = percent
