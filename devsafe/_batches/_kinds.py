"""How to take each kind of object apart, and how to make a copy of it with other contents.

Copies are assembled from an object's storage (items, `__dict__`, slots) and never by its constructor, so no
`__init__`, `__post_init__` or validator runs twice and no library has to be imported.
"""

import contextlib
import enum
import functools
import gc
import io
import itertools
import logging
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from devsafe._batches import _tensordicts

SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.device, torch.dtype})

# These belong to the program and not to a batch. Through them, every tensor in the process is reachable.
_PROGRAM = (
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    logging.Logger,
    io.IOBase,
    threading.Thread,
)
_C_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE
_MAPPINGS = (OrderedDict, defaultdict, dict, types.MappingProxyType)
_CONTAINERS = (OrderedDict, defaultdict, dict, list, tuple, deque, set, frozenset, types.SimpleNamespace)


class Index(int):
    """The key of an item in a sequence, as opposed to an integer key of a mapping."""


class Hidden(str):
    """The key of an entry that paths leave out, such as the `data` of a UserDict."""


@dataclass(frozen=True)
class Kind:
    """What all instances of one class have in common."""

    base: Any  # the built-in class that stores the items; None if instances cannot be copied
    slots: tuple[Any, ...] = ()
    wraps_items: bool = False  # a mapping or sequence that keeps its items in an attribute
    tensordict: bool = False
    has_to: bool = False
    refusal: str = "cannot be copied"


@dataclass(slots=True)
class Parts:
    """An object's contents: its items, then any mapping keys that could hold tensors, then its attributes."""

    values: list[Any]
    items: int
    keys: list[Any] | None = None
    names: Sequence[str] = ()

    def key(self, position: int) -> Any:
        if position < self.items:
            return Index(position) if self.keys is None else self.keys[position]
        name = position - len(self.values) + len(self.names)
        return self.names[name] if name >= 0 else "<key>"


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind | None:
    """None for a class whose instances are never looked into."""
    if cls in SCALARS or issubclass(cls, _PROGRAM) or (issubclass(cls, Number) and not cls.__dictoffset__):
        return None
    tensordict = _tensordicts.is_tensordict(cls)
    if issubclass(cls, torch.nn.Module):
        return Kind(None, refusal="is moved in place, by its own .to()")
    base = _base_of(cls)
    # A copy of an object with a finalizer would release the original's resource.
    if hasattr(cls, "__del__") or issubclass(cls, enum.Enum):
        return Kind(None)
    has_to = callable(getattr(cls, "to", None)) and not tensordict and not issubclass(cls, PackedSequence)
    if base is None:
        return Kind(None, has_to=has_to)
    slots = tuple(
        member
        for parent in cls.__mro__
        if "__slots__" in vars(parent)
        for member in vars(parent).values()
        if isinstance(member, types.MemberDescriptorType)
    )
    wraps_items = base is object and issubclass(cls, Mapping | Sequence)
    return Kind(base, slots, wraps_items, tensordict, has_to)


def _ndarray() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", ())


def _base_of(cls: type) -> Any:
    if cls is types.MappingProxyType or cls is _ndarray():
        return cls
    base = next((container for container in _CONTAINERS if issubclass(cls, container)), object)
    # Any other class that is written in C has state that Python cannot see.
    native = any(_is_written_in_c(parent) for parent in cls.__mro__ if parent not in base.__mro__)
    return None if native and not hasattr(cls, "n_sequence_fields") else base


def _is_written_in_c(cls: type) -> bool:
    return bool(cls.__flags__ & _C_FLAGS) or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def take_apart(obj: Any, kind: Kind) -> Parts:
    if kind.base is None:
        return _references(obj)
    parts = _items(obj, kind.base)
    if type(obj) is not kind.base or kind.base in (object, OrderedDict, types.SimpleNamespace):
        attributes = _attributes(obj, kind)
        parts.values += attributes.values()
        parts.names = [
            Hidden(name) if _is_storage(name, value, kind) else name for name, value in attributes.items()
        ]
    return parts


def _items(obj: Any, base: Any) -> Parts:
    if base in _MAPPINGS:
        keys, values = list(base.keys(obj)), list(base.values(obj))
        return Parts(values if SCALARS.issuperset(map(type, keys)) else values + keys, len(keys), keys)
    if base is _ndarray() and obj.dtype.hasobject:
        names = list(obj.dtype.names or ())
        values = [obj[name] for name in names] or list(obj.flat)
        return Parts(values, len(values), names or None)
    values = list(base.__iter__(obj)) if base in (list, tuple, deque, set, frozenset) else []
    fields = getattr(type(obj), "__match_args__", ()) if base is tuple else ()
    return Parts(values, len(values), list(fields) if len(fields) == len(values) > 0 else None)


def _attributes(obj: Any, kind: Kind) -> dict[str, Any]:
    if kind.tensordict:
        return _tensordicts.state(obj)
    attributes = dict(_instance_dict(obj))
    for slot in kind.slots:
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(obj)
    return attributes


def _instance_dict(obj: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _is_storage(name: str, value: Any, kind: Kind) -> bool:
    if kind.tensordict:
        return name in _tensordicts.STORAGE
    if kind.wraps_items:
        return isinstance(value, dict | list | tuple) and (name in ("data", "maps") or name.startswith("_"))
    return name == "__pydantic_extra__"


def _references(obj: Any) -> Parts:
    """What an object that cannot be copied refers to, so that a tensor in it is at least reported."""
    named = dict(_instance_dict(obj))
    if isinstance(obj, torch.nn.Module):
        for registry in ("_parameters", "_buffers", "_modules"):
            named.update(named.pop(registry, {}))
        others = []
    elif isinstance(obj, types.FunctionType):
        others = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
    elif isinstance(obj, _ndarray()):
        others = [obj.tolist()] if obj.dtype.hasobject else []
    else:
        others = gc.get_referents(obj)
    names = [*named, *[Hidden()] * len(others)]
    return Parts([*named.values(), *others], 0, None, names)


def shell(obj: Any, kind: Kind) -> Any:
    """An empty copy that can be referred to before it is filled. None if the class is immutable."""
    if kind.base in (tuple, frozenset, types.MappingProxyType):
        return None
    if kind.base is _ndarray():
        return obj.copy()
    copy = kind.base.__new__(type(obj))
    if kind.base is deque:
        deque.__init__(copy, (), obj.maxlen)
    elif kind.base is defaultdict:
        defaultdict.__init__(copy, obj.default_factory)
    return copy


def assemble(copy: Any, obj: Any, kind: Kind, parts: Parts, values: list[Any]) -> Any:
    """Fill the shell `copy` with `values`, which stand for `parts.values`."""
    first_attribute = len(values) - len(parts.names)
    items = values[: parts.items]
    if kind.base in _MAPPINGS:
        pairs = zip(values[parts.items : first_attribute] or parts.keys or (), items, strict=True)
        copy = _fill_mapping(copy, kind.base, pairs)
    else:
        copy = _fill_sequence(copy, type(obj), kind.base, items)
    if parts.names:
        attributes = dict(zip(map(str, parts.names), values[first_attribute:], strict=True))
        _set_attributes(copy, obj, kind, attributes)
    return copy


def _fill_mapping(copy: Any, base: Any, pairs: Any) -> Any:
    if base is types.MappingProxyType:
        return base(dict(pairs))
    if base is OrderedDict:
        for key, value in pairs:
            OrderedDict.__setitem__(copy, key, value)
    else:
        dict.update(copy, pairs)
    return copy


def _fill_sequence(copy: Any, cls: type, base: Any, items: list[Any]) -> Any:
    if base in (tuple, frozenset):
        # Named tuples that are written in C, such as the result of torch.max, refuse tuple.__new__.
        return cls(items) if hasattr(cls, "n_sequence_fields") else base.__new__(cls, items)
    if base in (list, deque):
        base.extend(copy, items)
    elif base is set:
        set.update(copy, items)
    elif base is _ndarray():
        places = copy.dtype.names or itertools.product(*map(range, copy.shape))
        for place, item in zip(places, items, strict=False):
            copy[place] = item
    return copy


def _set_attributes(copy: Any, obj: Any, kind: Kind, attributes: dict[str, Any]) -> None:
    for slot in kind.slots:
        if slot.__name__ in attributes:
            value = attributes.pop(slot.__name__)
            # pydantic adds to this set on every assignment.
            slot.__set__(copy, set(value) if slot.__name__ == "__pydantic_fields_set__" else value)
    if _instance_dict(obj) is obj:
        # An "attribute dict", whose attributes are its items.
        object.__setattr__(copy, "__dict__", copy)
    else:
        _instance_dict(copy).update(attributes)
