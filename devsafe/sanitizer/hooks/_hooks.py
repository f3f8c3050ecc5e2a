"""Puts the sanitizer between a program and torch, and takes it out again."""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devsafe.sanitizer.hooks import _collectives, _effects, _errors, _private, _usual
from devsafe.sanitizer.hooks._operators import Operator, describe, is_dense, numbers_as_tensors, tensors_in
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import here

# hook(tracker, call, *args, **kwargs), where call() runs the original, call.func, with the same arguments.
Hook = Callable[..., Any]


class _Thread(threading.local):
    # Set while torch serves a call that has been seen already, so that its inner steps are not counted.
    paused = False


_NO_KEYWORDS: Any = types.MappingProxyType({})
_thread = _Thread()
_operators: dict[int, Operator] = {}  # by id, since hashing an operator runs Python
_patches: list[tuple[Any, str, object, object]] = []
tracker: Tracker | None = None


class _Watch(_private.Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        operator = _operators.get(id(func)) or _learn(func)
        if operator is None:
            return func(*args, **kwargs)
        try:
            if operator.is_view and not types:
                return operator.run(*args, **kwargs)
            active = tracker
            if active is None or _thread.paused:
                return operator.run(*args, **kwargs)
            if operator.is_kernel and not (types or _private.modes_on() or _private.function_modes_on()):
                _thread.paused = True
                try:
                    result = _usual.run(active, operator, args, kwargs, sys._getframe().f_back)
                finally:
                    _thread.paused = False
                if result is not _usual.UNUSUAL:
                    return result
            return self._serve(active, operator, types, args, kwargs)
        except Exception as error:
            if with_tensors := numbers_as_tensors(operator, args):
                return self.__torch_dispatch__(func, types, with_tensors, kwargs)
            if tracker and not _thread.paused:
                with paused():
                    _errors.raised(tracker, error, [*args, *kwargs.values()], operator)
            raise

    def _serve(self, active: Tracker, operator: Operator, types: Any, args: Any, kwargs: Any) -> Any:
        if types and _unwraps_first(types):
            return NotImplemented
        if operator.composite and all(map(is_dense, tensors_in(args))):
            return self.decompose(operator.function, args, kwargs)
        if operator.inert:
            return operator.run(*args, **kwargs)
        if operator.collective or operator.resizes:
            with paused():
                special = _run_collective if operator.collective else _run_resize
                return special(active, operator, args, kwargs)
        _thread.paused = operator.builtin  # A custom operator may well wait, in Python.
        try:
            if operator.builtin and not (types or _private.modes_on()):
                with _private.no_torch_function():  # The call has passed it already.
                    result = operator.run(*args, **kwargs)
            else:
                result = operator.run(*args, **kwargs)
            _thread.paused = True
            with active.lock, _private.no_torch_function():
                _effects.apply(active, operator, args, kwargs, result, here())
        finally:
            _thread.paused = False
        return result


mode = _Watch()
_private.hide_from_compiler(_Watch.__torch_dispatch__)


def _learn(function: object) -> Operator | None:
    if not _private.is_operator(function):
        return None
    _operators[id(function)] = describe(function)
    return _operators[id(function)]


def _unwraps_first(subclasses: tuple[type, ...]) -> bool:
    """DTensor and the like come back with their plain tensors. But standing aside also skips the modes beneath."""
    if not _private.modes_on():
        return any(map(_private.dispatches, subclasses))
    return any(hasattr(kind, "__tensor_flatten__") for kind in subclasses)


def _run_collective(active: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    with active.lock, _private.no_torch_function():
        launch = _collectives.before(active, operator, args, kwargs)
    try:
        result = operator.run(*args, **kwargs)
    except Exception as error:
        if launch:
            _collectives.refused(launch, error)
        raise
    with active.lock, _private.no_torch_function():
        if launch:
            _collectives.after(active, launch, result)
        elif operator.collective == "wait_tensor":
            for tensor in tensors_in(args):
                _collectives.wait_for_tensor(active, tensor)
    return result


def _run_resize(active: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if not is_dense(args[0]):
        return operator.run(*args, **kwargs)
    with _private.no_torch_function():
        storage = args[0].untyped_storage()
    before = storage.nbytes()
    result = operator.run(*args, **kwargs)
    if storage.device.type != "meta" and storage.nbytes() != before:
        with active.lock:
            _effects.resized(active, storage, before, here())
    return result


@contextlib.contextmanager
def paused() -> Iterator[None]:
    before, _thread.paused = _thread.paused, True
    try:
        yield
    finally:
        _thread.paused = before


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
        if active is None or _thread.paused:
            return original(*args, **kwargs)
        _thread.paused = pause
        try:
            return hook(active, functools.partial(original, *args, **kwargs), *args, **kwargs)
        except Exception as error:
            _thread.paused = True
            if pause:  # Otherwise the error may come from any depth of the program.
                _errors.raised(active, error, [*args, *kwargs.values()])
            raise
        finally:
            _thread.paused = False

    _private.hide_from_compiler(wrapper)
    vars(wrapper)["_devsafe_hook"] = hook
    replacement: object = wrapper
    if name == "__new__" or (isinstance(owner, type) and isinstance(found, staticmethod | classmethod)):
        replacement = staticmethod(wrapper)
    elif owner is torch.Tensor:
        replacement = _TensorMethod(wrapper, original)
    _patches.append((owner, name, vars(owner).get(name), replacement))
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
        tracker.arrays.uploads.clear()
    tracker = None
    while _patches:
        owner, name, original, replacement = _patches.pop()
        # Whatever has replaced a wrapper stays. Should it call the wrapper, that now passes straight through.
        if vars(owner).get(name) is replacement:
            _private.set_attribute(owner, name, original)
    _private.refresh_compiler()
