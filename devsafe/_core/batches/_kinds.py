"""Decides for each class whether its instances are searched, can be copied, and have a `to` to call."""

import enum
import functools
import inspect
import io
import logging
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from numbers import Number
from types import CodeType, FrameType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import PackedSequence

from devsafe._core.batches import _tensordicts

DevicePassing = Literal["by position", "by keyword"]

SCALARS = frozenset({int, float, bool, complex, str, bytes, object, type(None), torch.device, torch.dtype})
MAPPINGS = (OrderedDict, defaultdict, dict)
_CONTAINERS = (*MAPPINGS, tuple, frozenset, MappingProxyType, list, deque, set, SimpleNamespace)
# These belong to the program and not to a batch. Through them, every tensor in the process is reachable.
_PROGRAM = (type, ModuleType, CodeType, FrameType, logging.Logger, io.IOBase, threading.Thread)
_C_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE
# A `to` whose parameter has one of these words in its name converts units or formats, as pint's does.
_NOT_DEVICES = ("unit", "other", "fmt", "format", "currency", "scale", "zone", "encoding", "type", "cls")

# Each completes "... is a Foo, which".
_UNCOPYABLE = "cannot be copied. Move it yourself"
_MODULE = "is moved in place, by its own .to(). Call that"
_OPTIMIZER = "is tied to a model. Call model.to(device), optimizer.load_state_dict(optimizer.state_dict())"


@dataclass(frozen=True, slots=True)
class Kind:
    """What all instances of one class have in common."""

    base: Any  # the built-in class that stores the items; None if no copy can be assembled
    refusal: str = ""  # if no tensor in it may be replaced: why, and what to do
    own_to: DevicePassing | None = None  # how its `to` takes a device; None if it has none to call
    slots: tuple[Any, ...] = ()  # the descriptors of its __slots__
    tensordict: bool = False
    plain_data: bool = False  # it has no base, but deepcopy is safe, as for a bytearray or a DataFrame


def ndarray() -> Any:
    """NumPy's array class, for isinstance. If the program has not imported NumPy, nothing matches."""
    return getattr(sys.modules.get("numpy"), "ndarray", ())


@functools.lru_cache(maxsize=1024)
def kind_of(cls: Any) -> Kind | None:
    """None for a class whose instances are never looked into."""
    if cls in SCALARS or issubclass(cls, _PROGRAM):
        return None
    if issubclass(cls, Number) and not cls.__dictoffset__:  # It has no attributes that could hold a tensor.
        return None
    if cls is ndarray():
        return Kind(cls)
    refusal = _why_moved_in_place(cls)
    # A copy of an object with a finalizer would release the original's resource.
    if hasattr(cls, "__del__") or issubclass(cls, enum.Enum):
        return Kind(None, refusal or _UNCOPYABLE)
    tensordict = not refusal and _tensordicts.is_tensordict(cls)
    own_to = None
    if not (refusal or tensordict or issubclass(cls, PackedSequence)):
        own_to = _how_to_takes_a_device(cls)
    if _is_bulk_data(cls):
        copies_itself = hasattr(cls, "__deepcopy__") or cls.__reduce__ is not object.__reduce__
        maps_a_file = cls.__name__ == "memmap"
        return Kind(None, _UNCOPYABLE, own_to, plain_data=copies_itself and not maps_a_file)
    base = next((container for container in _CONTAINERS if issubclass(cls, container)), object)
    subclasses = [parent for parent in cls.__mro__ if parent not in base.__mro__]
    # A class that is written in C has state that Python cannot see, unless it is a named tuple.
    if any(map(_is_written_in_c, subclasses)) and not hasattr(cls, "n_sequence_fields"):
        return Kind(None, refusal or _UNCOPYABLE, own_to)
    slots: list[Any] = []
    for parent in subclasses:
        if "__slots__" in vars(parent):
            slots += filter(inspect.ismemberdescriptor, vars(parent).values())
    return Kind(base, refusal, own_to, tuple(slots), tensordict)


def _why_moved_in_place(cls: Any) -> str:
    if issubclass(cls, torch.nn.Module):
        return _MODULE
    # Wrappers such as Lookahead do not derive from Optimizer, so the methods decide.
    if issubclass(cls, torch.optim.lr_scheduler.LRScheduler) or {"step", "zero_grad"} <= set(dir(cls)):
        return _OPTIMIZER
    return ""


def _is_bulk_data(cls: Any) -> bool:
    packages = {str(parent.__module__).partition(".")[0] for parent in cls.__mro__}
    return bool(packages & {"array", "numpy", "pandas"}) or issubclass(cls, bytearray | torch.Generator)


def _is_written_in_c(cls: Any) -> bool:
    return bool(cls.__flags__ & _C_FLAGS) or inspect.isbuiltin(vars(cls).get("__new__"))


def _how_to_takes_a_device(cls: Any) -> DevicePassing | None:
    """The signature decides, because an error from a trial call could be the user's own."""
    try:
        signature = inspect.signature(cls.to)
    except (AttributeError, TypeError):
        return None
    except ValueError:  # It is written in C, and has no signature.
        return "by position"
    positional = _last_parameter_given(signature, "self", "cpu")
    keyword = _last_parameter_given(signature, "self", device="cpu")
    if keyword == "device" and positional != "device":
        return "by keyword"
    if positional is not None:
        if "dev" in positional or not any(word in positional for word in _NOT_DEVICES):
            return "by position"
    elif list(signature.parameters) == ["self", keyword]:  # to(self, **kwargs)
        return "by keyword"
    return None


def _last_parameter_given(signature: inspect.Signature, *args: str, **kwargs: str) -> str | None:
    """The name of the last parameter that such a call fills. None if the call does not fit."""
    try:
        return list(signature.bind(*args, **kwargs).arguments)[-1]
    except TypeError:
        return None
