"""The dispatch mode, through which every operator passes."""

import sys
import types
from typing import Any

from devsafe.sanitizer.hooks import _collectives, _effects, _errors, _patches, _private
from devsafe.sanitizer.hooks._operators import (
    Operator,
    describe,
    is_dense,
    numbers_as_tensors,
    tensors_in,
    uses_of,
)
from devsafe.sanitizer.hooks._patches import paused, this_thread
from devsafe.sanitizer.hooks._tracker import HOST, Tracker
from devsafe.sanitizer.report._sites import here

_NO_KEYWORDS: Any = types.MappingProxyType({})
_operators: dict[int, Operator] = {}  # by id, since hashing an operator runs Python


class _Watch(_private.Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        operator = _operators.get(id(func)) or _learn(func)
        if operator is None:
            return _run_higher_order(func, args, kwargs)
        tracker = _patches.tracker
        try:
            if (operator.is_view and not types) or tracker is None or this_thread.paused:
                return operator.run(*args, **kwargs)
            if types and _unwraps_first(types):
                return NotImplemented
            if not operator.is_kernel:
                if operator.composite and all(map(is_dense, tensors_in(args))):
                    return self.decompose(operator.function, args, kwargs)
                if operator.inert:
                    return operator.run(*args, **kwargs)
                if operator.collective:
                    return _run_collective(tracker, operator, args, kwargs)
                if operator.resizes:
                    return _run_resize(tracker, operator, args, kwargs)
            return _run(tracker, operator, types, args, kwargs)
        except Exception as error:
            if with_tensors := numbers_as_tensors(operator, args):
                return self.__torch_dispatch__(func, types, with_tensors, kwargs)
            if tracker and not this_thread.paused:
                with paused(), tracker.lock, _private.no_torch_function():
                    _effects.attempted(tracker, operator, args, kwargs, here())
                    _errors.raised(tracker, error, [*args, *kwargs.values()], operator)
            raise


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


def _run(tracker: Tracker, operator: Operator, types: Any, args: Any, kwargs: Any) -> Any:
    try:
        caller = sys._getframe(2)  # Python would have to make objects of our own two frames.
    except ValueError:  # one of autograd's threads
        caller = None
    # Other code may run inside it: a custom operator's own, which may well wait, or a subclass's, or another mode's.
    is_closed = operator.builtin and not (types or _private.modes_on())
    try:
        if not is_closed:
            this_thread.paused = operator.builtin
            result = operator.run(*args, **kwargs)
        this_thread.paused = True
        with _private.no_torch_function():  # The call has passed it already.
            if is_closed:
                result = operator.run(*args, **kwargs)
            with tracker.lock:
                if operator.is_kernel:
                    results = tensors_in(result) if operator.allocates else ()
                    _effects.kernel(tracker, uses_of(operator, args, kwargs), results, here(caller))
                else:
                    _effects.apply(tracker, operator, args, kwargs, result, here(caller))
    finally:
        this_thread.paused = False
    return result


def _run_higher_order(function: Any, args: Any, kwargs: Any) -> Any:
    """Such as flex_attention and cond, which have no schema and run their insides with the mode turned off."""
    tracker = _patches.tracker
    if tracker and not this_thread.paused:
        with paused(), tracker.lock, _private.no_torch_function():
            tensors = [tensor for tensor in tensors_in(args) if not _private.is_fake(tensor)]
            if any(tracker.card(tensor.device) not in (HOST, None) for tensor in tensors):
                tracker.cannot_see(f"the higher-order operator {function.name()}", here())
    return function(*args, **kwargs)


def _run_collective(tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    with paused():
        with tracker.lock, _private.no_torch_function():
            launch = _collectives.before(tracker, operator, args, kwargs)
        try:
            result = operator.run(*args, **kwargs)
        except Exception as error:
            if launch:
                _collectives.refused(launch, error)
            raise
        with tracker.lock, _private.no_torch_function():
            if launch:
                _collectives.after(tracker, launch, result)
            elif operator.collective == "wait_tensor":
                for tensor in tensors_in(args):
                    _collectives.wait_for_tensor(tracker, tensor)
    return result


def _run_resize(tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    with paused():
        if not is_dense(args[0]):
            return operator.run(*args, **kwargs)
        with _private.no_torch_function():
            storage = args[0].untyped_storage()
        before = storage.nbytes()
        result = operator.run(*args, **kwargs)
        if storage.device.type != "meta" and storage.nbytes() != before:
            with tracker.lock:
                _effects.resized(tracker, storage, before, here())
    return result
