"""Takes an object apart, and assembles a copy of it with other contents.

Copies are assembled from an object's storage (items, `__dict__`, slots) and never by its constructor, so no
`__init__`, `__post_init__` or validator runs twice and no library has to be imported.
"""

import contextlib
import gc
import inspect
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

import torch

from devsafe._core._torch_private import module_tables
from devsafe._core.batches import _tensordicts
from devsafe._core.batches._kinds import MAPPINGS, SCALARS, Kind, ndarray
from devsafe._core.batches._patterns import Hidden, Index

IMMUTABLE = frozenset({tuple, frozenset, MappingProxyType, MethodType})


@dataclass(slots=True)
class Parts:
    """An object's contents."""

    values: list[Any]  # its items, then any mapping keys that could hold tensors, then its attributes
    items: int  # how many of the values are items
    keys: list[Any]  # of the items; empty if they go by position
    names: list[str]  # of the attributes

    @property
    def first_attribute(self) -> int:
        return len(self.values) - len(self.names)

    def key(self, position: int) -> Any:
        """What a path calls `values[position]`."""
        if position < self.items:
            if self.keys:
                return self.keys[position]
            return Index(position)
        if position < self.first_attribute:
            return "<key>"
        return self.names[position - self.first_attribute]


def take_apart(obj: Any, kind: Kind) -> Parts:
    values, keys = _items(obj, kind.base)
    parts = Parts(values, len(values), keys, [])
    if kind.base in MAPPINGS and not SCALARS.issuperset(map(type, keys)):
        values += keys
    if type(obj) is kind.base and kind.base not in (OrderedDict, SimpleNamespace):
        return parts  # The other built-in containers have no attributes.
    for name, value in _attributes(obj, kind).items():
        if _is_storage(obj, kind, name, value):
            name = Hidden(name)
        values.append(value)
        parts.names.append(name)
    return parts


def _items(obj: Any, base: Any) -> tuple[list[Any], list[Any]]:
    """The items and their keys. With no base, all that `obj` refers to, so that a tensor is reported."""
    if base in MAPPINGS:
        return list(base.values(obj)), list(base.keys(obj))
    if base in (list, tuple, deque, set, frozenset):
        values = list(base.__iter__(obj))
        fields = getattr(type(obj), "__match_args__", ())  # A named tuple's items go by name.
        if base is tuple and len(fields) == len(values):
            return values, list(fields)
        return values, []
    if isinstance(obj, ndarray()) and obj.dtype.hasobject:
        if obj.dtype.names:
            return [obj[field] for field in obj.dtype.names], list(obj.dtype.names)
        return list(obj.flat), []
    found = []
    if inspect.isfunction(obj):
        found = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
    elif base in (None, MappingProxyType, MethodType):
        found = gc.get_referents(obj)
    return found, [Hidden()] * len(found)


def _attributes(obj: Any, kind: Kind) -> dict[str, Any]:
    if kind.tensordict:
        attributes = _tensordicts.state(obj)
    else:
        attributes = dict(_instance_dict(obj))
    for slot in kind.slots:
        with contextlib.suppress(AttributeError):  # The slot is empty.
            attributes[slot.__name__] = slot.__get__(obj)
    return attributes


def _instance_dict(obj: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _is_storage(obj: Any, kind: Kind, name: str, value: Any) -> bool:
    """Whether this attribute only stores what the user knows as the object's own entries."""
    if kind.tensordict:
        return name in _tensordicts.STORAGE
    if kind.refusal and isinstance(obj, torch.nn.Module):
        return any(value is table for table in module_tables(obj))
    if kind.base is object and isinstance(value, dict | list | tuple) and isinstance(obj, Mapping | Sequence):
        return name in ("data", "maps") or name.startswith("_")  # UserDict and ChainMap use those two.
    return name == "__pydantic_extra__"


def create(obj: Any, kind: Kind, items: Sequence[Any] = ()) -> Any:
    """A copy that can be referred to before `fill` completes it. An immutable one needs its `items` now."""
    if kind.base in (MappingProxyType, MethodType):
        return kind.base(*items)
    if kind.base in IMMUTABLE:
        # Named tuples that are written in C, such as the result of torch.max, refuse tuple.__new__.
        if hasattr(obj, "n_sequence_fields"):
            return type(obj)(items)
        return kind.base.__new__(type(obj), items)
    if kind.base is ndarray():
        return obj.copy(order="K")
    return kind.base.__new__(type(obj))


def fill(copy: Any, obj: Any, kind: Kind, parts: Parts, values: list[Any]) -> None:
    """Put `values`, which stand for `parts.values`, into what `create` made."""
    items = values[: parts.items]
    if kind.base in MAPPINGS:
        keys = values[parts.items : parts.first_attribute] or parts.keys
        for key, item in zip(keys, items, strict=True):
            kind.base.__setitem__(copy, key, item)
        if kind.base is defaultdict:
            defaultdict.__init__(copy, obj.default_factory)
    elif kind.base in (list, set):
        kind.base.__init__(copy, items)
    elif kind.base is deque:
        deque.__init__(copy, items, obj.maxlen)
    elif kind.base is ndarray():
        places = parts.keys or sys.modules["numpy"].ndindex(copy.shape)
        for place, item in zip(places, items, strict=False):  # An array of numbers has no items to put.
            copy[place] = item
    if parts.names:
        attributes = dict(zip(map(str, parts.names), values[parts.first_attribute :], strict=True))
        _set_attributes(copy, obj, kind, attributes)


def _set_attributes(copy: Any, obj: Any, kind: Kind, attributes: dict[str, Any]) -> None:
    for slot in kind.slots:
        if slot.__name__ in attributes:
            value = attributes.pop(slot.__name__)
            if slot.__name__ == "__pydantic_fields_set__":
                value = set(value)  # pydantic adds to this set on every assignment.
            slot.__set__(copy, value)
    if _instance_dict(obj) is obj:  # an "attribute dict", whose attributes are its items
        object.__setattr__(copy, "__dict__", copy)
    else:
        _instance_dict(copy).update(attributes)
