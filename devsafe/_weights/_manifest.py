"""Where each tensor lies in a version's bytes, and whether a model fits that layout."""

import json
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from devsafe._core._errors import WeightMismatchError
from devsafe._core.tensors._copier import Route
from devsafe._core.tensors._layout import Extent, Layout, identity, row_major, sent_dtype, tied_groups
from devsafe._ipc._cards import SendersCard
from devsafe._weights._state import Contents


class Pair(NamedTuple):
    """Tensors that are tied in a model, and the published ones that their names stand for."""

    positions: list[int]
    extents: dict[str, Extent]  # by one name of each; more than one if the publisher does not tie them

    @property
    def route(self) -> Route:
        return Route(next(iter(self.extents.values())), self.positions[0])


@dataclass
class Manifest:
    name: str = ""  # the publisher's
    run_id: str = ""
    extents: dict[str, Extent] = field(default_factory=dict)  # in the source's order; a tie's names share one
    homes: dict[str, str] = field(default_factory=dict)  # for each name, the first of its tie
    extras: list[str] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)
    card: SendersCard | None = None  # where the versions are, if not on the host

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def is_empty(self) -> bool:
        return not self.extents and not self.extras

    def add(self, contents: Contents, dtype: torch.dtype | None) -> None:
        """Lay out more of the source. Its floats travel as `dtype`."""
        firsts: dict[Hashable, str] = {}
        for position, (name, tensor) in enumerate(zip(contents.names, contents.tensors, strict=True)):
            home = self.homes[name] = firsts.setdefault(identity(tensor), name)
            if home == name:
                self.extents[name] = self.layout.add(
                    sent_dtype(tensor, dtype), contents.whole(position).shape
                )
            self.extents[name] = self.extents[home]
        self.extras += contents.extras

    def encode(self) -> bytes:
        rows = [
            (name, self.homes[name], _label(extent.dtype), extent.shape, extent.start)
            for name, extent in self.extents.items()
        ]
        card = self.card and (str(self.card.device), self.card.uuid, self.card.mask)
        fields = {"tensors": rows, "extras": self.extras, "bytes": self.nbytes, "card": card}
        return json.dumps({"name": self.name, "run": self.run_id, **fields}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Manifest":
        fields = json.loads(text)
        manifest = cls(fields["name"], fields["run"], extras=fields["extras"], layout=Layout(fields["bytes"]))
        for name, home, dtype, shape, start in fields["tensors"]:
            manifest.extents[name] = Extent(getattr(torch, dtype), torch.Size(shape), row_major(shape), start)
            manifest.homes[name] = home
        if fields["card"]:
            device, uuid, mask = fields["card"]
            manifest.card = SendersCard(torch.device(device), uuid, mask)
        return manifest

    def pair(self, contents: Contents) -> list[Pair]:
        """One name of a tie is enough, because many exports leave the others out."""
        pairs = []
        for group in tied_groups(contents.tensors):
            names = [contents.names[position] for position in group]
            homes = [self.homes[name] for name in names if name in self.homes]
            pairs.append(Pair(group, {home: self.extents[home] for home in homes}))
        return pairs

    def unpublished(self, contents: Contents, pairs: list[Pair]) -> list[str]:
        """The names that only the model has."""
        names = [contents.names[pair.positions[0]] for pair in pairs if not pair.extents]
        return names + [name for name in contents.extras if name not in self.extras]

    def unheld(self, names: Collection[str]) -> list[str]:
        """The names that only the publisher has, given those of the model's tensors and extra state."""
        held = {self.homes.get(name, name) for name in names}
        return [name for name in (*dict.fromkeys(self.homes.values()), *self.extras) if name not in held]


def misfits(contents: Contents, pairs: list[Pair], *, dtype: torch.dtype | None, cast: bool) -> list[str]:
    """A line for each tensor whose shape or dtype is not as published. `cast` lets any two floats pass."""
    lines = []
    for positions, extents in pairs:
        shape = contents.whole(positions[0]).shape
        held = sent_dtype(contents.tensors[positions[0]], dtype)
        for name, extent in extents.items():
            casts = cast and held.is_floating_point and extent.dtype.is_floating_point
            if shape != extent.shape or not (held == extent.dtype or casts):
                published = f"{_label(extent.dtype)} {tuple(extent.shape)}"
                lines.append(f"{name}: is {_label(held)} {tuple(shape)}, published as {published}")
    return lines


def missing(names: list[str]) -> list[str]:
    return [f"{name}: missing from the published weights" for name in names]


def unexpected(names: list[str]) -> list[str]:
    return [f"{name}: unexpected, published but not held here" for name in names]


def refuse(headline: str, problems: list[str], remedy: str) -> None:
    if problems:
        raise WeightMismatchError("\n  ".join([headline, *problems]) + "\n" + remedy)


def _label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
