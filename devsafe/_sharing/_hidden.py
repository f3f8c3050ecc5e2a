"""Follows the GPU tensors that an object serialises by itself, with `torch.save`, as verl's DataProto does.

Left to torch, they would be loaded at the sender's index, which may be another GPU or none in the receiver.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from devsafe._core._backend import is_card

_on_save: ContextVar[Callable[[torch.device], object] | None] = ContextVar("on_save", default=None)
_homes: ContextVar[dict[torch.device, torch.device] | None] = ContextVar("homes", default=None)


def noting(note: Callable[[torch.device], object]) -> contextlib.AbstractContextManager[None]:
    """Call `note` with the GPU of each storage that torch saves in this block."""
    return _set(_on_save, note)


def placing(homes: dict[torch.device, torch.device]) -> contextlib.AbstractContextManager[None]:
    """Load what torch saved from each of these GPUs onto its home instead, in this block."""
    return _set(_homes, homes)


@contextlib.contextmanager
def _set(variable: ContextVar, value: object) -> Iterator[None]:
    _register()
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.cache
def _register() -> None:
    # torch asks these before its own, and goes on when they give None, as they do outside the two blocks.
    torch.serialization.register_package(-1000, _tag, _restore)


def _tag(storage: Any) -> None:
    if (note := _on_save.get()) and is_card(storage.device):
        note(storage.device)


def _restore(storage: Any, location: str) -> Any:
    for card, home in (_homes.get() or {}).items():
        if is_card(card) and location == str(card):
            with _set(_homes, None):
                return torch.serialization.default_restore_location(storage, str(home))
    return None
