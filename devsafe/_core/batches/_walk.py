"""Finds every tensor in a batch, and remembers the way to it."""

import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Number
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from devsafe._core.batches._graph import reachable
from devsafe._core.batches._kinds import SCALARS, Kind, kind_of, ndarray
from devsafe._core.batches._parts import Parts, take_apart
from devsafe._core.batches._patterns import NOTHING, Hidden, Patterns

Swap = tuple[Any, Any]  # an object, and what is to take its place

_PATH_STEPS = 32  # the most that a message shows


@dataclass(slots=True, eq=False)
class Node:
    """One object of a batch. It has a node for each state in which the patterns reach it."""

    obj: Any
    kind: Kind
    parts: Parts  # as they were when it was visited
    skip: Patterns
    tensorize: Patterns
    tensors: list[int] = field(default_factory=list)  # positions in parts.values
    leaving: list[int] = field(default_factory=list)  # those of them that are to be replaced
    children: dict[int, "Node"] = field(default_factory=dict)  # by position
    parents: list["Node"] = field(default_factory=list)
    skips: bool = False  # one of its entries is skipped


class Walk:
    """What is reachable from `batch`, once `swaps` have been made."""

    def __init__(
        self, batch: Any, skip: Patterns = NOTHING, tensorize: Patterns = NOTHING, swaps: Iterable[Swap] = ()
    ) -> None:
        # A list around the batch, so that a bare tensor has a place too.
        self.root = Node([batch], Kind(list), Parts([batch], 1, [Hidden()], []), skip, tensorize)
        self.nodes = [self.root]  # in the order of discovery
        self.aliases: dict[int, list[Node]] = {}  # each object's nodes, by its id
        self.found: list[torch.Tensor] = []  # once for each place
        self.numbers: list[tuple[Node, int]] = []  # the places of the lists and arrays to tensorize
        self.swaps = {id(old): new for old, new in swaps}
        self.swapped: list[Node] = []  # those in which one of `swaps` was made
        self._is_selective = bool(skip.names or tensorize.names)
        self._open: dict[int, Node] = {}  # those that lead to the one being visited, by the object's id
        reachable([self.root], self._visit)

    def __del__(self) -> None:
        # Nodes refer to each other. Left to the cycle collector, they would keep the sources on their card.
        for node in self.nodes:
            node.children.clear()
            node.parents.clear()

    @property
    def tensors(self) -> dict[int, torch.Tensor]:
        """Each tensor once, by its id."""
        return {id(tensor): tensor for tensor in self.found}

    def places(self) -> Iterator[tuple[Node, int, torch.Tensor]]:
        """Each tensor, with the node that holds it and its position there."""
        for node in self.nodes:
            for position in node.tensors:
                yield node, position, node.parts.values[position]

    @functools.cached_property
    def routes(self) -> dict[Node, tuple[Node, int]]:
        """The parent, and the position in it, on the shortest way to each node. The nearest come first."""
        routes = {}
        queue = [self.root]
        for node in queue:
            for position, child in node.children.items():
                if child not in routes:
                    routes[child] = node, position
                    queue.append(child)
        return routes

    def path(self, node: Node, position: int) -> str:
        text = ""
        for _ in range(_PATH_STEPS):
            if node is self.root:
                return text.removeprefix(".") or "the batch"
            key = node.parts.key(position)
            if not isinstance(key, str):
                text = f"[{key!r}]{text}"
            elif not isinstance(key, Hidden):
                text = f".{key}{text}"
            node, position = self.routes[node]
        return f"**{text}"

    def path_to(self, node: Node) -> str:
        return self.path(*self.routes[node])

    def path_of(self, tensor: torch.Tensor) -> str:
        return next(self.path(node, position) for node, position, found in self.places() if found is tensor)

    def _visit(self, node: Node) -> Iterator[Node]:
        """Record the node's tensors, and give its children."""
        values = node.parts.values
        classes = set(map(type, values))
        if classes <= SCALARS:
            return
        # Lists of tensors are most of a batch, so they take a shorter way. A bare name never matches a position.
        if classes == {torch.Tensor} and type(node.obj) in (list, tuple) and not node.skip.paths:
            node.tensors = list(range(len(values)))
            self.found += values
            return
        is_packed = issubclass(type(node.obj), PackedSequence)
        skip = node.skip
        tensorize = node.tensorize
        self._open[id(node.obj)] = node
        for position, value in enumerate(values):
            # torch needs a PackedSequence's batch_sizes on the host.
            if type(value) in SCALARS or (is_packed and position == 1):
                continue
            if self._is_selective:
                key = node.parts.key(position)
                skip = node.skip.enter(key)
                tensorize = node.tensorize.enter(key)
            if id(value) in self.swaps:
                value = self._swap(node, position)
            if skip.matched:
                node.skips = True
            elif issubclass(type(value), torch.Tensor):
                node.tensors.append(position)
                self.found.append(value)
            elif tensorize.matched and _holds_numbers(node, position):
                self.numbers.append((node, position))
            elif child := self._node_for(value, skip, tensorize):
                node.children[position] = child
                child.parents.append(node)
                yield child
        del self._open[id(node.obj)]

    def _swap(self, node: Node, position: int) -> Any:
        """Make the swap that is due at `position`, and give the entry."""
        old = node.parts.values[position]
        new = self.swaps[id(old)]
        # A wrapper that takes the place of an object must not come to wrap itself.
        if type(new) is not type(old) and id(new) in self._open:
            return old
        node.parts.values[position] = new
        self.swapped.append(node)
        return new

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
        aliases = self.aliases.setdefault(id(obj), [])
        for node in aliases:
            if node.skip == skip and node.tensorize == tensorize:
                return node
        node = Node(obj, kind, take_apart(obj, kind), skip, tensorize)
        aliases.append(node)
        self.nodes.append(node)
        return node


def _holds_numbers(node: Node, position: int) -> bool:
    """Whether this is a list or array of the user's numbers, not a key or a container's bookkeeping."""
    key = node.parts.key(position)
    is_mapping_key = node.parts.items <= position < node.parts.first_attribute
    is_tensordict_attribute = node.kind.tensordict and isinstance(key, str)
    if is_mapping_key or is_tensordict_attribute or isinstance(key, Hidden):
        return False
    value = node.parts.values[position]
    if type(value) in (list, tuple):
        numpy_bool = getattr(sys.modules.get("numpy"), "bool_", bool)  # It is not registered as a Number.
        return all(issubclass(cls, (Number, numpy_bool)) for cls in set(map(type, value)))
    return isinstance(value, ndarray()) and value.dtype.kind in "biufc"


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and every node from which one of them can be reached."""
    return set(reachable(nodes, attrgetter("parents")))


def descendants(nodes: Iterable[Node]) -> list[Node]:
    """`nodes`, and every node that can be reached from one of them."""
    return reachable(nodes, lambda node: node.children.values())
