"""Takes an object apart, and assembles a copy of it with other contents.

Copies are assembled from an object's storage (items, `__dict__`, slots) and never by its constructor, so no
`__init__`, `__post_init__` or validator runs twice and no library has to be imported.
"""

import contextlib
import gc
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from torch.nn import Module

from devsafe._core._torch_private import module_tables
from devsafe._core.batches import _tensordicts
from devsafe._core.batches._kinds import MAPPINGS, Kind, ndarray
from devsafe._core.batches._patterns import Hidden, Index

IMMUTABLE = (tuple, frozenset, MappingProxyType, MethodType)
MAPPING_KEY = "<key>"  # what a path calls a key, which may hold tensors too


class Parts(NamedTuple):
    """An object's contents."""

    values: list[Any]  # its attributes, then its items, and for a mapping then their keys
    keys: list[Any]  # what a path calls the first values; the others go by position
    attributes: int  # how many there are

    def key(self, position: int) -> Any:
        if position < len(self.keys):
            return self.keys[position]
        return Index(position - self.attributes)


def take_apart(obj: Any, kind: Kind) -> Parts:
    items, keys = _items(obj, kind.base)
    if type(obj) in (dict, list, tuple):  # They have no attributes.
        return Parts(list(items), list(keys), 0)
    attributes = _tensordicts.state(obj) if kind.tensordict else dict(_instance_dict(obj))
    for slot in kind.slots:
        with contextlib.suppress(AttributeError):  # The slot is empty.
            attributes[slot.__name__] = slot.__get__(obj)
    names = [
        Hidden(name) if _is_storage(obj, kind, name, value) else name for name, value in attributes.items()
    ]
    return Parts([*attributes.values(), *items], [*names, *keys], len(names))


def _items(obj: Any, base: Any) -> tuple[Any, Any]:
    """The items and their keys. With no base, all that `obj` refers to, so that a tensor is reported."""
    if base in MAPPINGS:
        keys = list(base.keys(obj))
        return [*base.values(obj), *keys], keys + [MAPPING_KEY] * len(keys)
    if base in (list, tuple, deque, set, frozenset):
        # A named tuple's items go by name.
        return base.__iter__(obj), getattr(type(obj), "__match_args__", ()) if base is tuple else ()
    if isinstance(obj, ndarray()) and obj.dtype.hasobject:
        if obj.dtype.names:
            return map(obj.__getitem__, obj.dtype.names), obj.dtype.names
        return obj.flat, ()
    found = []
    if type(obj) is FunctionType:
        found = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
    elif base in (None, MappingProxyType, MethodType):
        found = gc.get_referents(obj)
    return found, [Hidden()] * len(found)


def _instance_dict(obj: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def _is_storage(obj: Any, kind: Kind, name: str, value: Any) -> bool:
    """Whether this attribute only stores what the user knows as the object's own entries."""
    if kind.tensordict:
        return name in _tensordicts.STORAGE
    if isinstance(obj, Module):
        return id(value) in map(id, module_tables(obj))
    if (
        kind.base is object
        and isinstance(value, (dict, list, tuple))
        and isinstance(obj, (Mapping, Sequence))
    ):
        return name in ("data", "maps") or name.startswith("_")  # UserDict and ChainMap use those two.
    return name == "__pydantic_extra__"


def create(obj: Any, base: Any, items: list[Any]) -> Any:
    """A copy that can be referred to before `fill` completes it. Only an immutable one takes its `items` now."""
    if base in (MappingProxyType, MethodType):
        return base(*items)
    # Named tuples that are written in C, such as the result of torch.max, refuse tuple.__new__.
    if hasattr(type(obj), "n_sequence_fields"):
        return type(obj)(items)
    if base in IMMUTABLE:
        return base.__new__(type(obj), items)
    if base is ndarray():
        return obj.copy(order="K")
    return base.__new__(type(obj))


def fill(copy: Any, obj: Any, kind: Kind, parts: Parts, values: list[Any]) -> None:
    """Put `values`, which stand for `parts.values`, into what `create` made."""
    base = kind.base
    items = values[parts.attributes :]
    if base is defaultdict:
        base.__init__(copy, obj.default_factory)
    if base in MAPPINGS:
        for item, key in zip(items, items[len(items) // 2 :], strict=False):
            base.__setitem__(copy, key, item)
    elif base in (list, set):
        base.__init__(copy, items)
    elif base is deque:
        base.__init__(copy, items, obj.maxlen)
    elif base is ndarray():
        places = copy if parts.keys else copy.flat
        for position, item in enumerate(items):
            places[parts.key(position)] = item
    if not parts.attributes:
        return

    attributes = dict(zip(map(str, parts.keys[: parts.attributes]), values, strict=False))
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
