"""Where each tensor lies in a version's bytes, and whether a model fits that layout."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from devsafe._errors import WeightMismatchError
from devsafe._weights._state import State, check_supported, identity


class Entry(NamedTuple):
    names: tuple[str, ...]  # more than one if tied
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int

    def view(self, data: Tensor) -> Tensor:
        return data[self.start : self.stop].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Manifest:
    entries: list[Entry]
    extras: list[str]

    @property
    def nbytes(self) -> int:
        return self.entries[-1].stop if self.entries else 0

    @classmethod
    def describe(cls, state: State, dtype: torch.dtype | None) -> "Manifest":
        tensors = state.read()
        sized = []
        for group in tied_groups(tensors):
            tensor = tensors[group[0]]
            sent = sent_dtype(tensor, dtype)
            names = tuple(state.names[index] for index in group)
            sized.append((tensor.numel() * sent.itemsize, names, sent, tuple(tensor.shape)))
        # The roundest sizes go first, which aligns every tensor without any padding.
        sized.sort(key=lambda item: -math.gcd(item[0], 64))
        entries, start = [], 0
        for nbytes, names, sent, shape in sized:
            entries.append(Entry(names, sent, shape, start, start + nbytes))
            start += nbytes
        return cls(entries, list(state.extras))

    def encode(self) -> bytes:
        rows = [entry._replace(dtype=_label(entry.dtype)) for entry in self.entries]  # type: ignore[arg-type]
        return json.dumps({"tensors": rows, "extras": self.extras}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Manifest":
        fields = json.loads(text)
        entries = [
            Entry(tuple(names), getattr(torch, dtype), tuple(shape), start, stop)
            for names, dtype, shape, start, stop in fields["tensors"]
        ]
        return cls(entries, fields["extras"])

    def match(
        self, state: State, tensors: list[Tensor], dtype: torch.dtype | None = None
    ) -> tuple[list[tuple[list[int], list[Entry]]], list[str]]:
        """Pair each group of tied tensors with the entries that it is named in, and list what does not fit.

        One name of a tie is enough, because many exports leave the others out.
        """
        check_supported(state.names, tensors)
        by_name = {name: entry for entry in self.entries for name in entry.names}
        pairs, problems = [], []
        for group in tied_groups(tensors):
            names, tensor = [state.names[index] for index in group], tensors[group[0]]
            entries = list(dict.fromkeys(by_name[name] for name in names if name in by_name))
            if not entries:
                problems.append(f"{names[0]}: missing from the published weights")
            held = (sent_dtype(tensor, dtype), tuple(tensor.shape))
            problems += [
                f"{entry.names[0]}: is {_label(held[0])} {held[1]}, "
                f"published as {_label(entry.dtype)} {entry.shape}"
                for entry in entries
                if held != (entry.dtype, entry.shape)
            ]
            pairs.append((group, entries))
        present = {*state.names, *state.extras}
        absent = [entry.names[0] for entry in self.entries if present.isdisjoint(entry.names)]
        absent += [name for name in self.extras if name not in present]
        problems += [f"{name}: unexpected, published but not held here" for name in absent]
        problems += [
            f"{name}: missing from the published weights" for name in state.extras if name not in self.extras
        ]
        return pairs, problems


def tied_groups(tensors: list[Tensor]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[identity(tensor)].append(index)
    return list(groups.values())


def sent_dtype(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype


def refuse(headline: str, problems: list[str], remedy: str) -> None:
    if problems:
        raise WeightMismatchError("\n  ".join([headline, *problems]) + "\n" + remedy)


def _label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
