"""Makes a copy of a batch in which some tensors are replaced."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from devsafe._core._errors import DevsafeError
from devsafe._core.batches import _own_to, _tensordicts
from devsafe._core.batches._graph import reachable
from devsafe._core.batches._parts import IMMUTABLE, create, fill
from devsafe._core.batches._walk import Node, Swap, Walk, ancestors

Moved = dict[int, torch.Tensor]  # new tensors, by the ids of those that they replace


def mark_leaving(walk: Walk, replaced: set[int]) -> None:
    """Note where the tensors with these ids are, and refuse if one is in an object that must keep it."""
    for node in walk.nodes:
        if len(replaced) == len(walk.tensors):
            node.leaving = node.tensors
        else:
            node.leaving = [at for at in node.tensors if id(node.parts.values[at]) in replaced]
    changed = ancestors(node for node in walk.nodes if node.leaving)
    if not any(node.kind.refusal for node in changed):
        return
    outer = next(node for node in walk.routes if node in changed and node.kind.refusal)
    inner = next(node for node in reachable([outer], lambda node: node.children.values()) if node.leaving)
    raise DevsafeError(
        f"Cannot move the tensor at {walk.path(inner, inner.leaving[0])}: {walk.path(*walk.routes[outer])}"
        f" is a {type(outer.obj).__name__}, which {outer.kind.refusal}, or leave it there with skip=."
    )


def rebuild(walk: Walk, moved: Moved, device: torch.device) -> tuple[Any, list[Swap]]:
    """The batch with the `moved` tensors, and the swaps that its objects' own `to` methods ask for."""
    # What holds a tensor is copied even if nothing moves, so that writing to the result is always safe.
    holding = ancestors([node for node in walk.nodes if node.tensors])
    if _is_ordinary(walk):
        needed = [node for node in walk.innermost_first if node in holding or node is walk.root]
        return _copy(needed, moved)[walk.root][0], []

    with_to = set()
    if not walk.swaps:  # Otherwise each `to` has run already.
        with_to = {node for node in walk.nodes if node.kind.own_to}
    changed = _changed(walk, holding, with_to, device)
    _join_aliases(walk, changed)
    partly_skipped = ancestors(node for node in walk.nodes if node.skips)
    with_to = (with_to & changed) - partly_skipped
    needed = _needed(walk, holding | changed, with_to)

    # An own `to` may write to whatever it can reach, so it is lent copies of that too.
    callers = [node for node in needed if node in with_to]
    within_reach = set(_below(callers, lambda node: bool(node.kind.base) or node.kind.plain_data))
    lent = within_reach.difference(needed)
    clones = _own_to.lend_tensors(needed, within_reach, moved)
    copied = needed
    if lent:
        copied = _below([walk.root], lent.union(needed).__contains__)
    copies = _copy(copied, moved | {id(tensor): clone for clone, tensor in clones})

    for node in changed.intersection(needed):
        if node.kind.tensordict and node in partly_skipped:
            _tensordicts.relabel(copies[node], None)
        elif node.kind.tensordict:
            _tensordicts.relabel(copies[node], device)
    swaps = _own_to.call(walk, callers, lent, copies, device) + _own_to.unwritten(clones)
    return copies[walk.root][0], swaps


def _is_ordinary(walk: Walk) -> bool:
    """Whether copying what holds a tensor is all that there is to do, as it is for most batches."""
    if walk.swaps or _has_aliases(walk):
        return False
    return not any(node.kind.refusal or node.kind.own_to or node.kind.tensordict for node in walk.nodes)


def _has_aliases(walk: Walk) -> bool:
    """Whether some object has several nodes. The root is the one node that `walk.aliases` leaves out."""
    return len(walk.nodes) - 1 > len(walk.aliases)


def _changed(walk: Walk, holding: set[Node], with_to: set[Node], device: torch.device) -> set[Node]:
    """The nodes whose copies will differ from their objects."""
    # With no tensor in sight, only an object's own `to` knows whether it has something to move.
    changed = with_to - holding
    for node in walk.nodes:
        if node.leaving or (node.kind.tensordict and _tensordicts.is_labelled_otherwise(node.obj, device)):
            changed.add(node)
    return ancestors(changed)


def _needed(walk: Walk, wanted: set[Node], with_to: set[Node]) -> list[Node]:
    """The nodes that the result gets copies of, innermost first."""
    # Locking reaches into a TensorDict's children, so a copy must share none of them.
    entries = [child for node in walk.nodes if node.kind.tensordict for child in node.children.values()]
    wanted = wanted | ancestors(entries + walk.swapped)
    copied = {node for node in wanted if not node.kind.refusal} | with_to
    return _below([walk.root], copied.__contains__)


def _below(starts: list[Node], is_copied: Callable[[Node], bool]) -> list[Node]:
    """`starts` and the copied nodes that their copies hold, innermost first."""

    def copied_children(node: Node) -> list[Node]:
        if node.kind.base is None:  # Its copy is a deepcopy, which brings children of its own.
            return []
        return list(filter(is_copied, node.children.values()))

    return reachable(starts, copied_children)


def _join_aliases(walk: Walk, changed: set[Node]) -> None:
    """Lead every path to an object through one of its nodes, unless their copies would differ."""
    if not _has_aliases(walk):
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


def _copy(nodes: list[Node], moved: Moved) -> dict[Node, Any]:
    # Every mutable copy exists before any is filled, so that cycles can close.
    copies = {node: create(node.obj, node.kind) for node in nodes if node.kind.base not in IMMUTABLE}
    uncreated = set(nodes).difference(copies)
    for node in nodes:
        if uncreated:
            _create_immutables(node, uncreated, copies, moved)
        fill(copies[node], node.obj, node.kind, node.parts, _new_values(node, copies, moved))
        if node.kind.tensordict:
            _tensordicts.relock(copies[node])
    return copies


def _create_immutables(node: Node, uncreated: set[Node], copies: dict[Node, Any], moved: Moved) -> None:
    """Create the immutable copies among `node` and its children, each after those that are its items."""

    def uncreated_items(holder: Node) -> list[Node]:
        items = (child for position, child in holder.children.items() if position < holder.parts.items)
        return [child for child in items if child in uncreated]

    due = uncreated.intersection([node, *node.children.values()])
    for frozen in reachable(due, uncreated_items):
        items = _new_values(frozen, copies, moved)[: frozen.parts.items]
        copies[frozen] = create(frozen.obj, frozen.kind, items)
        uncreated.remove(frozen)


def _new_values(node: Node, copies: dict[Node, Any], moved: Moved) -> list[Any]:
    old = node.parts.values
    if len(node.leaving) == len(old):  # A long list of tensors needs no loop in Python.
        return list(map(moved.get, map(id, old), old))
    new = list(old)
    for position in node.leaving:
        new[position] = moved.get(id(old[position]), old[position])
    for position, child in node.children.items():
        new[position] = copies.get(child, old[position])
    return new
