"""Puts the sanitizer between a program and torch, and takes it out again."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

from devsafe.sanitizer import _effects, _mixed, _private
from devsafe.sanitizer._operators import Operator, describe, is_dense, tensors_in
from devsafe.sanitizer._tracker import Tracker

# hook(tracker, call, *args, **kwargs), where call() runs the original with the same arguments.
Hook = Callable[..., Any]


class _Thread(threading.local):
    # Set while torch serves a call that has been seen already, so that its inner steps are not counted.
    paused = False


_thread = _Thread()
_operators: dict[object, Operator] = {}
_patches: list[tuple[Any, str, object, object]] = []
tracker: Tracker | None = None


class _Watch(_private.Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        active = tracker
        if active is None or _thread.paused:
            return func(*args, **kwargs)
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # DTensor and the like unwrap themselves and come back.
        operator = _operators.get(func)
        if operator is None:
            if not _private.is_operator(func):
                return func(*args, **kwargs)
            operator = _operators[func] = describe(func)
        if operator.composite and all(map(is_dense, tensors_in(args))):
            return self.decompose(func, args, kwargs)
        _thread.paused = operator.builtin  # A custom operator may well wait, in Python.
        try:
            result = func(*args, **kwargs)
            if not operator.inert:
                _thread.paused = True
                with active.lock:
                    _effects.apply(active, operator, args, kwargs, result)
            return result
        except RuntimeError as error:
            with active.lock:
                _mixed.explain(active, operator.name, [*args, *kwargs.values()], error)
            raise
        finally:
            _thread.paused = False


mode = _Watch()


def wrap(owner: Any, name: str, hook: Hook, *, pause: bool = True) -> None:
    """Route `owner.name` through `hook`, if it exists. With `pause`, nothing inside it is seen."""
    found = inspect.getattr_static(owner, name, None) if owner else None
    original = getattr(owner, name, None)
    if found is None or original is None or hasattr(original, "_devsafe_hook"):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        active = tracker
        if active is None or _thread.paused:
            return original(*args, **kwargs)
        _thread.paused = pause
        try:
            return hook(active, lambda: original(*args, **kwargs), *args, **kwargs)
        finally:
            _thread.paused = False

    vars(wrapper)["_devsafe_hook"] = hook
    unbound = isinstance(owner, type) and isinstance(found, staticmethod | classmethod)
    replacement = staticmethod(wrapper) if unbound else wrapper
    _patches.append((owner, name, vars(owner).get(name), replacement))
    _private.set_attribute(owner, name, replacement)


def stop() -> None:
    global tracker
    if tracker:
        tracker.memories.clear()
        tracker.arrays.uploads.clear()
    tracker = None
    while _patches:
        owner, name, original, replacement = _patches.pop()
        # Whatever has replaced a wrapper stays. Should it call the wrapper, that now passes straight through.
        if vars(owner).get(name) is replacement:
            _private.set_attribute(owner, name, original)


def _after_fork() -> None:
    if tracker:
        tracker.lock = threading.RLock()
        tracker.journal.enrol()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
