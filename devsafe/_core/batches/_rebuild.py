"""Makes a copy of a batch in which some tensors are replaced."""

import itertools
from collections import defaultdict
from typing import Any

import torch

from devsafe._core._errors import DevsafeError
from devsafe._core.batches import _own_to, _tensordicts
from devsafe._core.batches._graph import reachable
from devsafe._core.batches._parts import IMMUTABLE, create, fill
from devsafe._core.batches._send import Tensors
from devsafe._core.batches._walk import Node, Swap, Walk, ancestors, descendants


def mark_leaving(walk: Walk, replaced: set[int]) -> None:
    """Note where the tensors with these ids are, and refuse if one is in an object that must keep it."""
    if not replaced:
        return
    for node in walk.nodes:
        node.leaving = [at for at in node.tensors if id(node.parts.values[at]) in replaced]
    changed = ancestors(node for node in walk.nodes if node.leaving)
    for outer in walk.nodes:
        if outer.kind.refusal and outer in changed:
            inner = next(node for node in descendants([outer]) if node.leaving)
            tensor = walk.path(inner, inner.leaving[0])
            cls = type(outer.obj).__name__
            raise DevsafeError(outer.kind.refusal.format(tensor=tensor, holder=walk.path_to(outer), cls=cls))


def rebuild(walk: Walk, moved: Tensors, device: torch.device) -> tuple[Any, list[Swap]]:
    """The batch with the `moved` tensors, and the swaps that its objects' own `to` methods ask for."""
    # What holds a tensor is copied even if nothing moves, so that writing to the result is always safe.
    holding = ancestors(node for node in walk.nodes if node.tensors)
    tensordicts = [node for node in walk.nodes if node.kind.tensordict]
    with_to = set()
    if not walk.swaps:  # Otherwise each `to` has run already.
        with_to = {node for node in walk.nodes if node.kind.to and _own_to.takes_a_device(node)}

    leaving = [node for node in walk.nodes if node.leaving]
    mislabelled = [node for node in tensordicts if _tensordicts.is_labelled_otherwise(node.obj, device)]
    # With no tensor in sight, only an object's own `to` knows whether it has something to move.
    changed = ancestors([*leaving, *mislabelled, *(with_to - holding)])
    _join_aliases(walk, changed)
    partly_skipped = ancestors(node for node in walk.nodes if node.skips)

    # Locking reaches into a TensorDict's children, so a copy must share none of them.
    entries = [child for node in tensordicts for child in node.children.values()]
    wanted = holding | changed | ancestors(entries + walk.swapped)
    nodes = _assembled(walk, wanted)
    with_to = (with_to & changed) - partly_skipped
    callers = [node for node in nodes if node in with_to]
    copies: dict[Node, Any] = {}
    if callers:
        copies = _own_to.isolate(walk, callers, wanted, moved)
        nodes = _assembled(walk, wanted | ancestors(copies).difference(copies))
    _assemble(nodes, copies, moved)

    for node in changed.intersection(tensordicts, copies):
        _tensordicts.relabel(copies[node], None if node in partly_skipped else device)
    swaps = [_own_to.call(walk, node, copies[node], device) for node in callers]
    return copies[walk.root][0], swaps


def _assembled(walk: Walk, wanted: set[Node]) -> list[Node]:
    """The `wanted` nodes that the result can hold copies of, innermost first."""

    def children(node: Node) -> list[Node]:
        return [child for child in node.children.values() if child in wanted and not child.kind.refusal]

    return reachable([walk.root], children)


def _join_aliases(walk: Walk, changed: set[Node]) -> None:
    """Lead every path to an object through one of its nodes, unless their copies would differ."""
    if len(walk.nodes) == len(walk.aliases) + 1:  # The root is the one node that they leave out.
        return

    def changes(node: Node) -> tuple[dict[int, int], set[int]]:
        tensors = {position: id(node.parts.values[position]) for position in node.leaving}
        children = {position for position, child in node.children.items() if child in changed}
        return tensors, children

    pairs = [pair for aliases in walk.aliases.values() for pair in itertools.permutations(aliases, 2)]
    holders = defaultdict(list)  # for a pair of nodes, the pairs that hold them in the same position
    for one, other in pairs:
        for position, child in one.children.items():
            holders[child, other.children.get(position)].append((one, other))
    # Two nodes stay apart if they change differently, or hold a pair that stays apart.
    unlike = [(one, other) for one, other in pairs if changes(one) != changes(other)]
    apart = set(reachable(unlike, holders.__getitem__))
    for node in walk.nodes:
        for position, child in node.children.items():
            first = next(alias for alias in walk.aliases[id(child.obj)] if (alias, child) not in apart)
            node.children[position] = first
            first.parents.append(node)


def _assemble(nodes: list[Node], copies: dict[Node, Any], moved: Tensors) -> None:
    """Add a copy of each of `nodes` to `copies`."""
    # Every mutable copy exists before any is filled, so that cycles can close.
    uncreated = {node for node in nodes if node.kind.base in IMMUTABLE}
    copies.update({node: create(node.obj, node.kind) for node in nodes if node not in uncreated})
    for node in nodes:
        if uncreated:
            _create_immutables(node, uncreated, copies, moved)
        fill(copies[node], node.obj, node.kind, node.parts, _new_values(node, copies, moved))
        if node.kind.tensordict:
            _tensordicts.relock(copies[node])


def _create_immutables(node: Node, uncreated: set[Node], copies: dict[Node, Any], moved: Tensors) -> None:
    """Create the immutable copies among `node` and its children, each after those that are its items."""

    def uncreated_items(holder: Node) -> list[Node]:
        items = (child for position, child in holder.children.items() if position < holder.parts.items)
        return [child for child in items if child in uncreated]

    due = uncreated.intersection([node, *node.children.values()])
    for frozen in reachable(due, uncreated_items):
        items = _new_values(frozen, copies, moved)[: frozen.parts.items]
        copies[frozen] = create(frozen.obj, frozen.kind, items)
        uncreated.remove(frozen)


def _new_values(node: Node, copies: dict[Node, Any], moved: Tensors) -> list[Any]:
    old = node.parts.values
    new = list(old)
    if moved:
        for position in node.tensors:
            new[position] = moved.get(id(old[position]), old[position])
    for position, child in node.children.items():
        new[position] = copies.get(child, old[position])
    return new
