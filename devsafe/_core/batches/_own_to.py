"""Calls the `to` methods of a batch's objects, on deep copies, so that they cannot change the input."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from copy import deepcopy
from operator import methodcaller
from typing import Any

import torch

from devsafe._core._errors import DevsafeError
from devsafe._core.batches._send import Tensors
from devsafe._core.batches._walk import Node, Walk, descendants, path

Call = Callable[[Any], Any]


def calls(walk: Walk, device: torch.device) -> dict[Node, Call]:
    """How to call each `to` that is about devices. After swaps, each has run already."""
    found = {}
    for node in walk.nodes:
        if node.kind.has_to and not walk.swaps:
            # The object itself is not asked, since a wrapper such as pint's Quantity asks the array in it.
            has_device = "device" in node.parts.keys[: node.parts.attributes]
            call = _call(node.obj.__class__, has_device, device)
            if call:
                found[node] = call
    return found


@functools.lru_cache(maxsize=1024)
def _call(cls: Any, has_device: bool, device: torch.device) -> Call | None:
    """The signature decides, because an error from a trial call could be the user's own."""
    signature = inspect.signature(cls.to)
    forms: list[Any] = [([device], {}), ([], {"device": device})]
    if "device" in signature.parameters:
        forms.reverse()
    elif not has_device and not hasattr(cls, "device"):
        return None
    for args, kwargs in forms:
        with contextlib.suppress(TypeError):  # It does not take a device in this form, or needs more.
            signature.bind("self", *args, **kwargs)
            return methodcaller("to", *args, **kwargs)
    return None


def isolate(
    walk: Walk, callers: list[Node], assembled: set[Node], holding: set[Node], moved: Tensors
) -> dict[Node, Any]:
    """Copy all that the `to` of `callers` could write to, and that is neither moved nor `assembled` anew.

    Clones of tensors join `moved`. The copies of other objects are returned.
    """
    memo: dict[int, Any] = {}
    try:
        for node in reversed(descendants(callers, set(walk.nodes))):
            if hasattr(type(node.obj), "__del__") or (node.kind.refusal and node in holding):
                raise TypeError("A copy would double a model, or release the original's resource.")
        for node in descendants(callers, assembled):
            if node not in assembled:
                deepcopy(node.obj, memo)
    except Exception as error:
        where = path(node.place)
        raise DevsafeError(
            f"{where} is a {type(node.obj).__name__}, which cannot be copied, so an object's own .to() could change "
            f'it in your input. Call that .to() yourself, or pass skip="{where}" to move the tensors without it.'
        ) from error
    for node in descendants(callers, assembled):
        for position in node.tensors:
            tensor = node.values[position]
            if id(tensor) not in moved:
                moved[id(tensor)] = tensor.clone()
    return {node: memo[id(node.obj)] for node in walk.nodes if id(node.obj) in memo}


def run(call: Call, copy: Any, node: Node) -> Any:
    """Let the node's copy update its own records, such as a `.device`. Gives what is to take its place."""
    try:
        result = call(copy)
    except Exception as error:
        error.add_note(f"Raised by the .to() of {path(node.place)}. skip= leaves it out.")
        raise
    return copy if result is None else result
