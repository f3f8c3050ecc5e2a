"""Makes a copy of a batch in which some tensors are replaced."""

from collections.abc import Container
from copy import copy as shallow_copy
from typing import Any

import torch

from devsafe._batches import _tensordicts
from devsafe._batches._kinds import assemble, shell
from devsafe._batches._walk import Node, Walk, ancestors
from devsafe._errors import DevsafeError


class Rebuild:
    """Refuses at once if a tensor in `replaced` (by id) cannot be replaced, before anything is copied."""

    def __init__(self, walk: Walk, replaced: Container[int], device: torch.device) -> None:
        self._walk, self._device = walk, device
        nodes = [walk.root, *walk.nodes.values()]
        holders = [node for node in nodes if node.tensors]
        changed = [node for node in holders if replaced and _first_replaced(node, replaced) is not None]
        for node in changed if any(node.kind.base is None for node in nodes) else ():
            _refuse_if_sealed(node, replaced)
        # What holds a tensor is copied even if nothing moves, so that writing to the result is always safe.
        self._copied = ancestors(holders)
        changed += [node for node in nodes if self._keeps_a_device(node)]
        self._changed = ancestors(changed)
        # Locking reaches into a TensorDict's children, so a copy must share none of them.
        self._copied |= self._changed | ancestors(
            child for node in nodes if node.kind.tensordict for _, child in node.children
        )
        self._partial = ancestors(node for node in nodes if node.skips)
        self._tensors: dict[int, torch.Tensor] = {}
        self._copies: dict[Node, Any] = {}

    def run(self, tensors: dict[int, torch.Tensor]) -> Any:
        """The new batch. `tensors` holds the replacements, by the id of the tensor that each replaces."""
        self._tensors, self._copies = tensors, {}
        return self._values(self._walk.root)[0]

    def _keeps_a_device(self, node: Node) -> bool:
        if node.kind.tensordict:
            return _tensordicts.is_labelled_otherwise(node.obj, self._device)
        # With no tensor in sight, only the object knows whether it has something to move.
        return node.kind.has_to and node not in self._copied

    def _values(self, node: Node) -> list[Any]:
        values = list(node.parts.values)
        if self._tensors:
            for position in node.tensors:
                values[position] = self._tensors.get(id(values[position]), values[position])
        for position, child in node.children:
            if child in self._copied and child.kind.base is not None:
                values[position] = self._copy(child)
            elif child.kind.has_to and child in self._changed:
                values[position] = self._call_to(child, shallow_copy(child.obj))
        return values

    def _copy(self, node: Node) -> Any:
        if node in self._copies:
            return self._copies[node]
        copy = shell(node.obj, node.kind)
        if copy is not None:
            self._copies[node] = copy
        values = self._values(node)
        # A tuple that is part of a cycle has been made by now, on the second way round.
        if copy is not None or node not in self._copies:
            self._copies[node] = self._finish(node, assemble(copy, node.obj, node.kind, node.parts, values))
        return self._copies[node]

    def _finish(self, node: Node, copy: Any) -> Any:
        if node.kind.tensordict:
            if node in self._changed:
                _tensordicts.relabel(copy, None if node in self._partial else self._device)
            _tensordicts.relock(copy)
        elif node.kind.has_to and node in self._changed and node not in self._partial:
            return self._call_to(node, copy)
        return copy

    def _call_to(self, node: Node, copy: Any) -> Any:
        """Let the copy update its own records. Its tensors are in place, and the original is out of reach."""
        try:
            result = copy.to(self._device)
        except RuntimeError as error:
            error.add_note(f"Raised by the .to() of {node.path()}. devsafe.move leaves it out under skip=.")
            raise
        except (TypeError, ValueError, LookupError, AttributeError):
            # This `to` does not take devices: it converts units or formats.
            return copy
        return copy if result is None else result


def _first_replaced(node: Node, replaced: Container[int]) -> int | None:
    return next((position for position in node.tensors if id(node.parts.values[position]) in replaced), None)


def _refuse_if_sealed(node: Node, replaced: Container[int]) -> None:
    sealed = [holder for holder in ancestors([node]) if holder.kind.base is None]
    if sealed:
        holder = min(sealed, key=lambda holder: len(holder.path()))
        raise DevsafeError(
            f"Cannot move the tensor at {node.path(_first_replaced(node, replaced))}: {holder.path()} is a "
            f"{type(holder.obj).__name__}, which {holder.kind.refusal}. Move it yourself, or leave it "
            "where it is with skip=."
        )
