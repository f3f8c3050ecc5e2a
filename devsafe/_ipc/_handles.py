"""Buffers on a card that other processes can open. A user's own tensors are never exported."""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from devsafe._core import _backend, _torch_private
from devsafe._core._errors import DeviceResolutionError, DevsafeError
from devsafe._ipc import _system
from devsafe._ipc._cards import SendersCard
from devsafe._ipc._probe import allocator_settings

# A token of our own, and what torch needs to open the memory.
Handle = tuple[str, Any]

# A process cannot open its own handles, so it finds the buffers here by their tokens.
_exported: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
_inherited: list[Tensor] = []


def export(nbytes: int, card: torch.device) -> tuple[Tensor, Handle]:
    """A new uint8 buffer, and a handle that opens it for as long as the caller keeps it."""
    # A handle exposes a whole allocator segment. Streams share none, so this one holds only such buffers.
    stream = _backend.private_stream(card)
    with _backend.on_stream(card, stream):
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=card)
    # Where no stream is private, the block's last user may still be at work on this one.
    stream.synchronize()
    token = secrets.token_hex(8)
    _exported[token] = buffer
    return buffer, (token, _torch_private.export_handle(buffer))


def locate(card: SendersCard) -> torch.device:
    """This process's name for the card that a handle belongs to."""
    device = card.find()
    if device is None:
        raise DeviceResolutionError(
            f"Cannot open a device handle. {card.why_not_found()} Make that card visible here, or give the "
            'sender transport="host".'
        )
    return device


def open_buffer(handle: Handle, card: SendersCard) -> Tensor:
    """The exporter's buffer. The exporter must be alive and keep it."""
    token, memory = handle
    own = _exported.get(token)
    if own is not None:
        return own
    device = locate(card)
    try:
        return _torch_private.open_handle(memory, device)
    except RuntimeError as error:
        raise DevsafeError(
            f"Cannot open a handle to {device}, though handles work beside the sender. This process may be "
            "in another container, or lack the rights that expandable_segments needs (allocator settings: "
            f'{allocator_settings() or "none"}). Give the sender transport="host". torch says: {error}'
        ) from error


def _after_fork() -> None:
    # A child must neither use nor free its parent's device memory.
    _inherited.extend(_exported.values())
    _exported.clear()


_system.after_fork(_after_fork)
