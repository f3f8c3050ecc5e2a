"""Calls the `to` methods of a batch's objects, on deep copies, so that they cannot change the input."""

from copy import deepcopy
from typing import Any

import torch

from devsafe._core._errors import DevsafeError
from devsafe._core.batches._send import Tensors
from devsafe._core.batches._walk import Node, Swap, Walk, ancestors, descendants


def takes_a_device(node: Node) -> bool:
    """Whether its `to` is about devices, and needs nothing else."""
    # Not hasattr on the object: a wrapper such as pint's Quantity passes the question on to what it wraps.
    has_device = "device" in node.parts.names or hasattr(type(node.obj), "device")
    if not has_device and "device" not in node.kind.to.parameters:
        return False
    return _accepts(node, "cpu") or _accepts(node, device="cpu")


def _accepts(node: Node, *args: str, **kwargs: str) -> bool:
    try:
        node.kind.to.bind(node.obj, *args, **kwargs)
    except TypeError:
        return False
    return True


def isolate(walk: Walk, callers: list[Node], assembled: set[Node], moved: Tensors) -> dict[Node, Any]:
    """Copy all that the `to` of `callers` could write to, and that is neither moved nor `assembled` anew.

    Clones of tensors join `moved`. Copies of other objects are returned.
    """
    within_reach = descendants(callers)
    holding = ancestors(node for node in within_reach if node.tensors)
    for node in within_reach:
        if hasattr(type(node.obj), "__del__") or (node.kind.refusal and node in holding):
            raise _unprotected(walk, node)
    memo: dict[int, Any] = {}
    for node in assembled.intersection(within_reach):
        for position in node.tensors:
            tensor = node.parts.values[position]
            if id(tensor) not in moved:
                moved[id(tensor)] = tensor.clone()
        for child in node.children.values():
            if child.kind.refusal or child not in assembled:
                try:
                    deepcopy(child.obj, memo)
                except Exception as error:
                    raise _unprotected(walk, child) from error
    return {node: memo[id(node.obj)] for node in walk.nodes if id(node.obj) in memo}


def _unprotected(walk: Walk, node: Node) -> DevsafeError:
    path = walk.path_to(node)
    return DevsafeError(
        f"{path} is a {type(node.obj).__name__}, which cannot be copied, so the .to() of the object that holds it "
        f'could change your input. Call that .to() yourself, or pass skip="{path}" to move the tensors without it.'
    )


def call(walk: Walk, node: Node, copy: Any, device: torch.device) -> Swap:
    """Let the node's copy update its own records, such as a `.device`. Gives it with what is to take its place."""
    is_named = "device" in node.kind.to.parameters and _accepts(node, device="cpu")
    try:
        if is_named or not _accepts(node, "cpu"):
            result = copy.to(device=device)
        else:
            result = copy.to(device)
    except Exception as error:
        error.add_note(f"Raised by the .to() of {walk.path_to(node)}. skip= leaves it out.")
        raise
    if result is None:  # It works in place.
        return copy, copy
    return copy, result
