"""Finds every tensor in a batch, and remembers the way to it."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from numbers import Number
from operator import attrgetter
from types import MethodType
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from devsafe._core.batches._graph import reachable
from devsafe._core.batches._kinds import SCALARS, Kind, kind_of, ndarray
from devsafe._core.batches._parts import MAPPING_KEY, take_apart
from devsafe._core.batches._patterns import NOTHING, Hidden, Patterns

Swaps = Iterable[tuple[Any, Any]]  # objects, each with what is to take its place
Place = tuple["Node", int]  # a node, and a position in its values


class Node:
    """One object of a batch. It has a node for each state in which the patterns reach it."""

    def __init__(self, obj: Any, kind: Kind, skip: Patterns, tensorize: Patterns) -> None:
        self.obj = obj
        self.kind = kind
        self.skip = skip
        self.tensorize = tensorize
        self.place: Any = None  # the last step of the shortest way here; None for the root
        self.parts = take_apart(obj, kind)
        self.values = self.parts.values
        self.tensors: list[int] = []  # positions
        self.leaving: list[int] = []  # those of them that are to be replaced
        self.children: dict[int, Node] = {}
        self.parents: list[Node] = []


class Walk:
    """What is reachable from `batch`, once `swaps` have been made."""

    def __init__(
        self, batch: Any, skip: Patterns = NOTHING, tensorize: Patterns = NOTHING, swaps: Swaps = ()
    ) -> None:
        # A list around the batch, so that a bare tensor has a place too.
        self.root = Node([batch], Kind(list), skip, tensorize)
        self.root.parts.keys.append(Hidden())
        self.nodes = [self.root]  # the nearest first
        # Each object's nodes, by its id and then by their patterns.
        self.aliases: dict[int, dict[object, Node]] = defaultdict(dict)
        self.found: list[Tensor] = []  # once for each place
        self.numbers: list[Place] = []  # the lists and arrays to tensorize
        self.skipping: list[Node] = []  # those with an entry that is skipped
        self.swaps = {id(old): new for old, new in swaps}
        self.swapped: list[Node] = []  # those in which one of `swaps` was made
        self._open: dict[int, Node] = {}  # those that lead to the one being visited, by the object's id
        reachable([self.root], self._visit)
        for node in self.nodes:
            for position, child in node.children.items():
                if not child.place:
                    child.place = node, position
                    self.nodes.append(child)

    def __del__(self) -> None:
        # Nodes refer to each other. Left to the cycle collector, they would keep the sources on their GPU.
        for node in self.nodes:
            node.children.clear()
            node.parents.clear()

    def places(self) -> dict[Place, Tensor]:
        return {(node, at): node.values[at] for node in self.nodes for at in node.tensors}

    def _visit(self, node: Node) -> Iterator[Node]:
        """Record the node's tensors, and give its children."""
        classes = set(map(type, node.values))
        if classes <= SCALARS:
            return
        # Lists of tensors are most of a batch, so they take a shorter way. A bare name never matches a position.
        if classes == {Tensor} and not (node.parts.keys or node.skip.paths):
            node.tensors += range(len(node.values))
            self.found += node.values
            return
        is_packed = isinstance(node.obj, PackedSequence)
        skip, tensorize = node.skip, node.tensorize
        self._open[id(node.obj)] = node
        for position, value in enumerate(node.values):
            if type(value) in SCALARS:
                continue
            key = node.parts.key(position)
            if is_packed and key == "batch_sizes":  # torch needs them on the host.
                continue
            if node.skip.names or node.tensorize.names:
                skip, tensorize = node.skip.enter(key), node.tensorize.enter(key)
            new = self.swaps.get(id(value), value)
            # A wrapper that takes the place of an object must not come to wrap itself.
            if new is not value and (type(new) is type(value) or id(new) not in self._open):
                value = node.values[position] = new
                self.swapped.append(node)
            if skip.matched:
                self.skipping.append(node)
            elif issubclass(type(value), Tensor):
                node.tensors.append(position)
                self.found.append(value)
            elif tensorize.matched and _holds_numbers(node, key, value):
                self.numbers.append((node, position))
            elif child := self._node_for(value, skip, tensorize):
                node.children[position] = child
                child.parents.append(node)
                yield child
        del self._open[id(node.obj)]

    def _node_for(self, obj: Any, skip: Patterns, tensorize: Patterns) -> Node | None:
        """None for an object that is never looked into."""
        # A path that comes back to an object ends there. Otherwise a pattern would unroll the cycle.
        if id(obj) in self._open:
            return self._open[id(obj)]
        cls: Any = type(obj)
        kind = kind_of(cls)
        if kind is None:
            return None
        if cls is MethodType and id(obj.__self__) in self._open:
            kind = Kind(MethodType)  # Its object is copied, so it is bound to the copy.
        aliases = self.aliases[id(obj)]
        if (skip, tensorize) not in aliases:
            aliases[skip, tensorize] = Node(obj, kind, skip, tensorize)
        return aliases[skip, tensorize]


def _holds_numbers(node: Node, key: Any, value: Any) -> bool:
    """Whether this is a list or array of the user's numbers, not a key or a container's bookkeeping."""
    if key is MAPPING_KEY or isinstance(key, Hidden) or node.kind.tensordict:
        return False
    if type(value) in (list, tuple):
        numpy_bool = getattr(sys.modules.get("numpy"), "bool_", bool)  # It is not registered as a Number.
        return all(issubclass(cls, (Number, numpy_bool)) for cls in set(map(type, value)))
    return isinstance(value, ndarray()) and value.dtype.kind in "biufc"


def way_back(place: Place) -> Iterator[tuple[Node, Any]]:
    """Each node from `place` to the root, with the key by which the way leaves it."""
    while place:
        node, position = place
        yield node, node.parts.key(position)
        place = node.place


def path(place: Place) -> str:
    """The place as `skip` would name it. A long path shows only its end."""
    text = ""
    for steps, (_, key) in enumerate(way_back(place)):
        if steps == 32:
            return f"**{text}"
        if not isinstance(key, str):
            text = f"[{key!r}]{text}"
        elif not isinstance(key, Hidden):
            text = f".{key}{text}"
    return text.removeprefix(".") or "the batch"


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and every node from which one of them can be reached."""
    return set(reachable(nodes, attrgetter("parents")))


def descendants(nodes: Iterable[Node], through: set[Node]) -> list[Node]:
    """`nodes`, and all that they lead to by way of nodes in `through`. The innermost come first."""
    return reachable(nodes, lambda node: node.children.values() if node in through else ())
