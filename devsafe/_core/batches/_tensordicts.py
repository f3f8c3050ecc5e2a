"""What the library knows about the inside of TensorDict and tensorclass, which it never imports.

Their own `to` leaves ragged entries behind and waits only for the current GPU, so it cannot be used.
"""

from typing import Any

import torch

# The attributes that hold the entries.
STORAGE = frozenset({"_tensordict", "_non_tensordict", "tensordicts", "_source"})
# Caches, and links to other TensorDicts.
_TRANSIENT = ("_last_op", "_cache", "__lock_parents_weakrefs", "_locked_schema", "_consolidated")
# These describe the memory that the entries had.
_RESIDENCE = ("_is_shared", "_is_memmap", "_memmap_prefix")


def is_tensordict(cls: type) -> bool:
    return hasattr(cls, "_is_tensorclass") or any(base.__name__ == "TensorDictBase" for base in cls.__mro__)


def state(tensordict: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(tensordict).items() if name not in _TRANSIENT}


def is_labelled_otherwise(tensordict: Any, device: torch.device) -> bool:
    return vars(tensordict).get("_device", device) != device


def relabel(copy: Any, device: torch.device | None) -> None:
    """Make a copy whose entries have been replaced say where they are now."""
    attributes = vars(copy)
    for name in _RESIDENCE:
        attributes.pop(name, None)
    if "_device" in attributes:
        attributes["_device"] = device


def relock(copy: Any) -> None:
    """A locked TensorDict is linked to its children, and only locking it makes those links."""
    if vars(copy).get("_is_locked"):
        vars(copy)["_is_locked"] = False
        copy.lock_()
