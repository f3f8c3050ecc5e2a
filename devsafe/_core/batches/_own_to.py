"""Calls the `to` methods of a batch's objects, on copies, so that they cannot change the input.

A copy that is made only in case `to` writes to it is "lent". If it is left as it was, the original takes its
place again.
"""

import pickle
from typing import Any

import torch

from devsafe._core.batches._kinds import Kind, ndarray
from devsafe._core.batches._parts import take_apart
from devsafe._core.batches._walk import Node, Swap, Walk, ancestors
from devsafe._core.tensors._layout import is_plain


def call(
    walk: Walk, callers: list[Node], lent: set[Node], copies: dict[Node, Any], device: torch.device
) -> list[Swap]:
    """Let the copies of `callers` update their own records, such as a `.device`."""
    before = {node: _fingerprint(copies[node], node.kind) for node in lent}
    swaps = []
    for node in callers:
        copy = copies[node]
        try:
            if node.kind.own_to == "by keyword":
                result = copy.to(device=device)
            else:
                result = copy.to(device)
        except Exception as error:
            error.add_note(f"Raised by the .to() of {walk.path(*walk.routes[node])}. skip= leaves it out.")
            raise
        if result is None:  # It works in place.
            result = copy
        swaps.append((copy, result))
    written = ancestors(node for node in lent if _fingerprint(copies[node], node.kind) != before[node])
    return swaps + [(copies[node], node.obj) for node in lent - written]


def _fingerprint(obj: Any, kind: Kind) -> Any:
    """A value that changes when `obj` itself is written to."""
    if isinstance(obj, torch.Generator):  # Its pickle holds the address of a temporary tensor.
        return obj.get_state().tolist()
    if kind.plain_data or (kind.base is ndarray() and not obj.dtype.hasobject):
        try:
            return pickle.dumps(obj)
        except (pickle.PicklingError, TypeError, AttributeError):
            return object()  # It equals no other, so `obj` counts as written to.
    parts = take_apart(obj, kind)
    return parts.names, list(map(id, parts.values + parts.keys))


def lend_tensors(needed: list[Node], within_reach: set[Node], moved: dict[int, torch.Tensor]) -> list[Swap]:
    """Clone the tensors that a `to` can reach and that have not moved. Gives each clone with its original.

    Modules and optimizers are not among `needed`, so a model is never doubled.
    """
    staying = {}
    for node in within_reach.intersection(needed):
        for position in node.tensors:
            tensor = node.parts.values[position]
            if id(tensor) not in moved and is_plain(tensor) and not tensor.is_meta:
                staying[id(tensor)] = tensor
    if staying:
        for node in needed:  # All of them, so that a tensor that appears twice stays one.
            node.leaving = node.tensors
    return [(tensor.clone(), tensor) for tensor in staying.values()]


def unwritten(clones: list[Swap]) -> list[Swap]:
    return [(clone, tensor) for clone, tensor in clones if _is_unwritten(clone, tensor)]


def _is_unwritten(clone: torch.Tensor, tensor: torch.Tensor) -> bool:
    if (clone.shape, clone.dtype, clone.device) != (tensor.shape, tensor.dtype, tensor.device):
        return False
    if clone.requires_grad != (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return torch.equal(_bytes(clone), _bytes(tensor))  # As a number, NaN would differ from itself.


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
