"""Makes a copy of a batch in which some tensors are replaced."""

from collections import defaultdict
from itertools import permutations
from typing import Any

import torch

from devsafe._core._errors import DevsafeError
from devsafe._core.batches import _own_to, _tensordicts
from devsafe._core.batches._graph import reachable
from devsafe._core.batches._parts import IMMUTABLE, create, fill
from devsafe._core.batches._send import Tensors
from devsafe._core.batches._walk import Node, Swaps, Walk, ancestors, descendants, path

Copies = dict[Node, Any]


def mark_leaving(walk: Walk, moving: Tensors) -> None:
    """Note where the `moving` tensors are, and refuse if one is in an object that must keep it."""
    if moving:
        for node in walk.nodes:
            node.leaving += [at for at in node.tensors if id(node.values[at]) in moving]
    changed = ancestors(node for node in walk.nodes if node.leaving)
    for outer in walk.nodes:
        if outer.kind.refusal and outer in changed:
            inner = next(node for node in descendants([outer], changed) if node.leaving)
            tensor = path((inner, inner.leaving[0]))
            raise DevsafeError(outer.kind.refusal.format(tensor, path(outer.place), type(outer.obj).__name__))


def rebuild(walk: Walk, moved: Tensors, device: torch.device) -> tuple[Any, Swaps]:
    """The batch with the `moved` tensors, and the swaps that its objects' own `to` methods ask for."""
    # What holds a tensor is copied even if nothing moves, so that writing to the result is always safe.
    holding = ancestors(node for node in walk.nodes if node.tensors)
    calls = _own_to.calls(walk, device)
    # With no tensor in sight, only an object's own `to` knows whether it has something to move.
    changed = calls.keys() - holding
    wanted = list(walk.swapped)
    for node in walk.nodes:
        if node.leaving or (node.kind.tensordict and _tensordicts.is_labelled_otherwise(node.obj, device)):
            changed.add(node)
        if node.kind.tensordict:  # Locking reaches into its children, so a copy must share none of them.
            wanted += node.children.values()
    changed = ancestors(changed)
    _join_aliases(walk, changed)
    partly_skipped = ancestors(walk.skipping)

    assembled = _assemblable({walk.root} | holding | changed | ancestors(wanted))
    due = changed.intersection(calls) - partly_skipped
    callers = []
    copies: Copies = {}
    if due:
        # The outermost go first. What one wrote to an inner object would be lost if that had been replaced already.
        callers = [node for node in reversed(descendants([walk.root], assembled)) if node in due]
        copies = _own_to.isolate(walk, callers, assembled, holding, moved)
        assembled |= _assemblable(ancestors(copies).difference(copies))
    _assemble([node for node in descendants([walk.root], assembled) if node in assembled], copies, moved)

    for node in changed.intersection(copies):
        if node.kind.tensordict:
            _tensordicts.relabel(copies[node], None if node in partly_skipped else device)
    # A singleton, such as an enum's member, has no copy to call.
    swaps = [
        (copies[node], _own_to.run(calls[node], copies[node], node)) for node in callers if node in copies
    ]
    return copies[walk.root][0], swaps


def _assemblable(nodes: set[Node]) -> set[Node]:
    return {node for node in nodes if not node.kind.refusal}


def _join_aliases(walk: Walk, changed: set[Node]) -> None:
    """Lead every path to an object through one of its nodes, unless their copies would differ."""
    pairs = [pair for aliases in walk.aliases.values() for pair in permutations(aliases.values(), 2)]
    if not pairs:
        return

    def changes(node: Node) -> object:
        tensors = {position: id(node.values[position]) for position in node.leaving}
        return tensors, {position for position, child in node.children.items() if child in changed}

    holders = defaultdict(list)  # for a pair of nodes, the pairs that hold them in the same position
    for one, other in pairs:
        for position, child in one.children.items():
            holders[child, other.children.get(position)].append((one, other))
    # Two nodes stay apart if they change differently, or hold a pair that stays apart.
    unlike = [(one, other) for one, other in pairs if changes(one) != changes(other)]
    apart = set(reachable(unlike, holders.__getitem__))
    for node in walk.nodes:
        for position, child in node.children.items():
            first = next(
                alias for alias in walk.aliases[id(child.obj)].values() if (alias, child) not in apart
            )
            node.children[position] = first
            first.parents.append(node)


def _assemble(nodes: list[Node], copies: Copies, moved: Tensors) -> None:
    """Add to `copies` a copy of each of `nodes`, among which the innermost come first."""

    def new_values(node: Node) -> list[Any]:
        values = list(node.values)
        if moved:
            for position in node.tensors:
                values[position] = moved.get(id(values[position]), values[position])
        for position, child in node.children.items():
            values[position] = copies.get(child, child.obj)
        return values

    def uncreated_items(node: Node) -> list[Node]:
        return [
            child for at, child in node.children.items() if child in uncreated and at >= node.parts.attributes
        ]

    # Every mutable copy exists before any is filled, so that cycles can close.
    uncreated = {node for node in nodes if node.kind.base in IMMUTABLE}
    copies |= {node: create(node.obj, node.kind.base, []) for node in nodes if node not in uncreated}
    for node in nodes:
        # An immutable copy is created when it is first needed, after those that are its items.
        if uncreated:
            for frozen in reachable(uncreated.intersection([node, *node.children.values()]), uncreated_items):
                items = new_values(frozen)[frozen.parts.attributes :]
                copies[frozen] = create(frozen.obj, frozen.kind.base, items)
                uncreated.remove(frozen)
        fill(copies[node], node.obj, node.kind, node.parts, new_values(node))
        if node.kind.tensordict:
            _tensordicts.relock(copies[node])
