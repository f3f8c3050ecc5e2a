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
from typing import Any

import torch

from devsafe._core.batches import _tensordicts

SCALARS = frozenset({int, float, bool, complex, str, bytes, object, type(None), torch.device, torch.dtype})
MAPPINGS = (OrderedDict, defaultdict, dict)
_CONTAINERS = (*MAPPINGS, tuple, frozenset, MappingProxyType, list, deque, set, SimpleNamespace)
# These belong to the program and not to a batch. Through them, every tensor in the process is reachable.
_PROGRAM = (type, ModuleType, CodeType, FrameType, logging.Logger, io.IOBase, threading.Thread)
_C_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE
# The `to` of PackedSequence, BatchEncoding and DataProto only moves tensors. Not calling it saves a deep copy.
_REDUNDANT_TO = ("torch.nn.utils.rnn", "transformers.tokenization_utils_base", "verl.protocol")

_UNCOPYABLE = (
    "Cannot move the tensor at {tensor}: {holder} is a {cls}, which cannot be copied. Move it yourself, or "
    "leave it there with skip=."
)
_MODULE = (
    "Cannot move the tensor at {tensor}: {holder} is a {cls}, which is moved in place, by its own .to(). Call "
    "that, or leave it there with skip=."
)
_OPTIMIZER = (
    "Cannot move the tensor at {tensor}: {holder} is a {cls}, which is tied to a model. Call model.to(device), "
    "optimizer.load_state_dict(optimizer.state_dict()), or leave it there with skip=."
)


@dataclass(frozen=True, slots=True)
class Kind:
    """What all instances of one class have in common."""

    base: Any  # the built-in class that stores the items; None if no copy can be assembled
    refusal: str = ""  # the error, if no tensor in it may be replaced
    slots: tuple[Any, ...] = ()  # the descriptors of its __slots__
    tensordict: bool = False
    to: inspect.Signature | None = None  # of its own `to`, if that could be given a device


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
    refusal = ""
    if issubclass(cls, torch.nn.Module):
        refusal = _MODULE
    # Wrappers such as Lookahead do not derive from Optimizer, so the methods decide.
    elif issubclass(cls, torch.optim.lr_scheduler.LRScheduler) or {"step", "zero_grad"} <= set(dir(cls)):
        refusal = _OPTIMIZER
    base = next((container for container in _CONTAINERS if issubclass(cls, container)), object)
    subclasses = [parent for parent in cls.__mro__ if parent not in base.__mro__]
    # Named tuples are the only classes written in C whose state is all in sight.
    hides_state = any(map(_hides_state, subclasses)) and not hasattr(cls, "n_sequence_fields")
    # A copy of an object with a finalizer would release the original's resource.
    if hides_state or hasattr(cls, "__del__") or issubclass(cls, enum.Enum):
        return Kind(None, refusal or _UNCOPYABLE)
    slots: list[Any] = []
    for parent in subclasses:
        if "__slots__" in vars(parent):
            slots += filter(inspect.ismemberdescriptor, vars(parent).values())
    if refusal:
        return Kind(base, refusal, tuple(slots))
    if _tensordicts.is_tensordict(cls):
        return Kind(base, slots=tuple(slots), tensordict=True)
    return Kind(base, slots=tuple(slots), to=_signature_of_to(cls))


def _hides_state(cls: Any) -> bool:
    """Whether the class is written in C, or is one of pandas', whose inner objects are."""
    is_written_in_c = cls.__flags__ & _C_FLAGS or inspect.isbuiltin(vars(cls).get("__new__"))
    return is_written_in_c or str(cls.__module__).partition(".")[0] == "pandas"


def _signature_of_to(cls: Any) -> inspect.Signature | None:
    """The signature decides how to call it, because an error from a trial call could be the user's own."""
    to = getattr(cls, "to", None)
    if not inspect.isfunction(to) or to.__module__ in _REDUNDANT_TO:
        return None
    return inspect.signature(to)
