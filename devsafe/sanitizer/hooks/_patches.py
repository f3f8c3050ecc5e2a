"""Puts hooks in place of functions, and takes them out again."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devsafe.sanitizer.hooks import _errors, _private
from devsafe.sanitizer.hooks._tracker import Tracker

# hook(tracker, call, *args, **kwargs), where call() runs the original, call.func, with the same arguments.
Hook = Callable[..., Any]


class _Thread(threading.local):
    # Set while torch serves a call that has been seen already, so that its inner steps are not counted.
    paused = False


this_thread = _Thread()
_undo: list[tuple[Any, str, object, object]] = []
tracker: Tracker | None = None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    before, this_thread.paused = this_thread.paused, True
    try:
        yield
    finally:
        this_thread.paused = before


def wrap(owner: Any, name: str, hook: Hook, *, pause: bool = True) -> None:
    """Route `owner.name` through `hook`, if it exists. With `pause`, nothing inside it is seen."""
    found = inspect.getattr_static(owner, name, None) if owner else None
    original = getattr(owner, name, None)
    if found is None or original is None or hasattr(original, "_devsafe_hook"):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        active = tracker
        if active is None or this_thread.paused:
            return original(*args, **kwargs)
        this_thread.paused = pause
        try:
            return hook(active, functools.partial(original, *args, **kwargs), *args, **kwargs)
        except Exception as error:
            this_thread.paused = True
            if pause:  # Otherwise the error may come from any depth of the program.
                _errors.raised(active, error, [*args, *kwargs.values()])
            raise
        finally:
            this_thread.paused = False

    _private.hide_from_compiler(wrapper)
    vars(wrapper)["_devsafe_hook"] = hook
    replacement: object = wrapper
    if name == "__new__" or (isinstance(owner, type) and isinstance(found, staticmethod | classmethod)):
        replacement = staticmethod(wrapper)
    elif owner is torch.Tensor:
        replacement = _TensorMethod(wrapper, original)
    _undo.append((owner, name, vars(owner).get(name), replacement))
    _private.set_attribute(owner, name, replacement)


class _TensorMethod:
    """Equal to the method that it replaces, since `__torch_function__` looks methods up in tables made earlier."""

    def __init__(self, wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, wrapper)
        self._wrapper, self._original = wrapper, original

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        return self if tensor is None else types.MethodType(self._wrapper, tensor)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (torch.Tensor, self._original.__name__)


def stop() -> None:
    global tracker
    if tracker:
        tracker.checksums.uploads.clear()
    tracker = None
    while _undo:
        owner, name, original, replacement = _undo.pop()
        # Whatever has replaced a wrapper stays. Should it call the wrapper, that now passes straight through.
        if vars(owner).get(name) is replacement:
            _private.set_attribute(owner, name, original)
    _private.refresh_compiler()
