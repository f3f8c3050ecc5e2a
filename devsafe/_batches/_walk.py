"""Finds every tensor in a batch, and remembers the way to it."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from devsafe._batches._kinds import SCALARS, Hidden, Index, Kind, Parts, kind_of, take_apart
from devsafe._batches._patterns import NOTHING, Patterns
from devsafe._errors import DevsafeError

MAX_DEPTH = 200
_ONLY_TENSORS = {torch.Tensor}


@dataclass(slots=True, eq=False)
class Node:
    """One object of a batch, with its contents as they were when it was visited."""

    obj: Any
    kind: Kind
    parts: Parts
    parents: list[tuple["Node", int]]  # with this object's position in each; paths follow the first
    tensors: Sequence[int] = ()  # positions in parts.values
    children: list[tuple[int, "Node"]] = field(default_factory=list)
    skips: bool = False

    def path(self, position: int | None = None) -> str:
        steps = [] if position is None else [self.parts.key(position)]
        node = self
        while node.parents:
            node, position = node.parents[0]
            steps.append(node.parts.key(position))
        shown = (step for step in reversed(steps) if not isinstance(step, Hidden))
        text = "".join(f".{step}" if isinstance(step, str) else f"[{step!r}]" for step in shown)
        return text.removeprefix(".") or "the batch"


class Walk:
    """The objects and tensors that are reachable from `batch`, each visited once."""

    def __init__(
        self,
        batch: Any,
        skip: Patterns = NOTHING,
        tensorize: Patterns = NOTHING,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # by id
        self.made: dict[int, tuple[Any, torch.Tensor]] = {}  # by the id of the list or array
        self.nodes: dict[Any, Node] = {}
        self._dtype = dtype
        self.root = Node(None, Kind(list), Parts([batch], 1, [Hidden()]), [])
        self._visit(self.root, skip, tensorize, 0)

    def __del__(self) -> None:
        # Nodes refer to each other. Left to the cycle collector, they would keep the sources on their card.
        for node in (self.root, *self.nodes.values()):
            node.children.clear()
            node.parents.clear()

    def places(self) -> Iterable[tuple[Node, int, torch.Tensor]]:
        for node in (self.root, *self.nodes.values()):
            for position in node.tensors:
                yield node, position, node.parts.values[position]

    def path_of(self, tensor: torch.Tensor) -> str:
        return next(node.path(position) for node, position, found in self.places() if found is tensor)

    def _visit(self, node: Node, skip: Patterns, tensorize: Patterns, depth: int) -> None:
        values = node.parts.values
        # Long lists of tensors or of numbers are most of a batch, and need no loop in Python.
        classes = set(map(type, values))
        by_key = node.parts.keys is not None or node.parts.names
        selective = bool(skip.paths or tensorize.paths or (by_key and (skip.names or tensorize.names)))
        if classes <= SCALARS:
            return
        if classes == _ONLY_TENSORS and not selective and not isinstance(node.obj, PackedSequence):
            node.tensors = range(len(values))
            self.tensors.update(zip(map(id, values), values, strict=True))
            return
        node.tensors = tensors = []
        inner_skip, inner_tensorize = skip, tensorize
        for position, value in enumerate(values):
            # torch needs a PackedSequence's batch_sizes on the host.
            if type(value) in SCALARS or (position == 1 and isinstance(node.obj, PackedSequence)):
                continue
            if selective:
                key = node.parts.key(position)
                inner_skip, inner_tensorize = skip.enter(key), tensorize.enter(key)
            if inner_skip.matched:
                node.skips = True
                continue
            if inner_tensorize.matched and _is_numeric(value) and _is_entry(node, position):
                value = values[position] = self._tensorize(node, position)
            if issubclass(type(value), torch.Tensor):
                tensors.append(position)
                self.tensors[id(value)] = value
            else:
                self._descend(node, position, inner_skip, inner_tensorize, depth + 1)

    def _descend(self, parent: Node, position: int, skip: Patterns, tensorize: Patterns, depth: int) -> None:
        obj = parent.parts.values[position]
        kind = kind_of(type(obj))  # type: ignore[arg-type]
        if kind is None:
            return
        # An object that is reached by two paths is one node, unless the patterns treat the paths differently.
        identity = (id(obj), skip.paths, tensorize.paths, tensorize.matched)
        node = self.nodes.get(identity)
        if node is not None:
            node.parents.append((parent, position))
        elif depth > MAX_DEPTH:
            raise DevsafeError(
                f"The batch is nested more than {MAX_DEPTH} levels deep, at {parent.path()[:60]}... "
                "Flatten that entry, or leave it out with skip=."
            )
        else:
            node = self.nodes[identity] = Node(obj, kind, take_apart(obj, kind), [(parent, position)])
            self._visit(node, skip, tensorize, depth)
        parent.children.append((position, node))

    def _tensorize(self, node: Node, position: int) -> torch.Tensor:
        numbers = node.parts.values[position]
        samples = node.parts.values if isinstance(node.parts.key(position), Index) else []
        if id(numbers) not in self.made:
            try:
                self.made[id(numbers)] = numbers, _to_tensor(numbers, samples, self._dtype)
            except (TypeError, ValueError, RuntimeError, OverflowError) as error:
                raise DevsafeError(
                    f"Cannot turn {node.path(position)} into a tensor: {error}. Take it out of tensorize=."
                ) from error
        return self.made[id(numbers)][1]


def _is_entry(node: Node, position: int) -> bool:
    """Whether this is the user's data, and not a key or a container's own bookkeeping."""
    key = node.parts.key(position)
    return isinstance(key, Index) or not (isinstance(key, Hidden) or node.kind.tensordict or key == "<key>")


def _is_numeric(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if type(value) in (list, tuple):
        numbers = (Number, numpy.bool_) if numpy else Number
        return all(issubclass(cls, numbers) for cls in set(map(type, value)))
    return numpy is not None and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc"


def _to_tensor(numbers: Any, samples: list[Any], dtype: torch.dtype | None) -> torch.Tensor:
    if not isinstance(numbers, list | tuple):
        return torch.from_numpy(numbers.astype(numbers.dtype.newbyteorder("="), order="C"))
    if not numbers:
        # An empty sample among lists of token ids must not become a float tensor.
        for like in samples:
            if isinstance(like, torch.Tensor) or (type(like) in (list, tuple) and like and _is_numeric(like)):
                return torch.empty(0, dtype=torch.as_tensor(like).dtype, device="cpu")
    tensor = torch.tensor(numbers, device="cpu")
    # Python floats are doubles, and the default dtype would round them on the way.
    wide = dtype == torch.float64 and tensor.is_floating_point()
    return torch.tensor(numbers, dtype=dtype, device="cpu") if wide else tensor


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and every node from which one of them can be reached."""
    found = set(nodes)
    pending = list(found)
    while pending:
        for parent, _ in pending.pop().parents:
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found
