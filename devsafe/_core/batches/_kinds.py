"""Decides for each class whether its instances are searched, can be copied, and have a `to` to call."""

import enum
import functools
import inspect
import io
import logging
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from numbers import Number
from types import CodeType, FrameType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from devsafe._core.batches import _tensordicts

SCALARS = frozenset({int, float, bool, complex, str, bytes, object, type(None), torch.device, torch.dtype})
MAPPINGS = (OrderedDict, defaultdict, dict)
_CONTAINERS = (*MAPPINGS, tuple, frozenset, MappingProxyType, list, deque, set, SimpleNamespace)
# These belong to the program and not to a batch. Through them, every tensor in the process is reachable.
_PROGRAM = (type, ModuleType, CodeType, FrameType, logging.Logger, io.IOBase, threading.Thread)
_C_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE
# The `to` of PackedSequence, BatchEncoding and DataProto only moves tensors. Not calling it saves a deep copy.
_REDUNDANT_TO = ("torch.nn.utils.rnn", "transformers.tokenization_utils_base", "verl.protocol")

# Each takes the tensor's path, then the path and the class of the object that holds it.
_UNCOPYABLE = (
    "Cannot move the tensor at {}: {} is a {}, which cannot be copied. Move it yourself, or "
    "leave it there with skip=."
)
_MODULE = (
    "Cannot move the tensor at {}: {} is a {}, which is moved in place, by its own .to(). Call "
    "that, or leave it there with skip=."
)
_OPTIMIZER = (
    "Cannot move the tensor at {}: {} is a {}, which is tied to a model. Call model.to(device), "
    "optimizer.load_state_dict(optimizer.state_dict()), or leave it there with skip=."
)


class Kind(NamedTuple):
    """What all instances of one class have in common."""

    base: Any  # the built-in class that stores the items; None if no copy can be assembled
    refusal: str = ""  # the error, if no tensor in it may be replaced
    has_to: bool = False  # one that may have to be called
    tensordict: bool = False
    slots: Any = ()  # the descriptors of its __slots__


def ndarray() -> Any:
    """NumPy's array class, for isinstance. If the program has not imported NumPy, nothing matches."""
    return getattr(sys.modules.get("numpy"), "ndarray", ())


@functools.lru_cache(maxsize=1024)
def kind_of(cls: Any) -> Kind | None:
    """None for a class whose instances are never looked into."""
    # A plain number has no attributes that could hold a tensor.
    if cls in SCALARS or issubclass(cls, _PROGRAM) or (issubclass(cls, Number) and not cls.__dictoffset__):
        return None
    if cls is ndarray():
        return Kind(cls)
    refusal = ""
    if issubclass(cls, torch.nn.Module):
        refusal = _MODULE
    # Wrappers such as Lookahead do not derive from Optimizer, so the methods decide.
    elif issubclass(cls, LRScheduler) or {"step", "zero_grad"} <= set(dir(cls)):
        refusal = _OPTIMIZER
    tensordict = not refusal and _tensordicts.is_tensordict(cls)
    to = getattr(cls, "to", None)
    # Every NumPy array has a `.device`, and the `to` of astropy's converts units.
    is_exempt = refusal or tensordict or issubclass(cls, ndarray())
    has_to = not is_exempt and inspect.isfunction(to) and to.__module__ not in _REDUNDANT_TO
    base = next((container for container in _CONTAINERS if issubclass(cls, container)), object)
    slots: list[Any] = []
    for parent in cls.__mro__:
        if parent not in base.__mro__ and _forbids_assembly(parent):
            return Kind(None, refusal or _UNCOPYABLE, has_to)
        if "__slots__" in vars(parent):
            slots += filter(inspect.ismemberdescriptor, vars(parent).values())
    return Kind(base, refusal, has_to, tensordict, slots)


def _forbids_assembly(cls: Any) -> bool:
    # A copy of an object with a finalizer would release the original's resource.
    if cls is enum.Enum or hasattr(cls, "__del__") or str(cls.__module__).startswith("pandas."):
        return True
    # A class that is written in C has state that Python cannot see, unless it is a named tuple.
    is_written_in_c = cls.__flags__ & _C_FLAGS or inspect.isbuiltin(vars(cls).get("__new__"))
    return is_written_in_c and not hasattr(cls, "n_sequence_fields")
