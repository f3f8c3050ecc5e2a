"""Buffers on a GPU that other processes can open. A user's own tensors are never exported."""

import os
import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from devsafe._core import _backend, _torch_private
from devsafe._core._errors import DevsafeError
from devsafe._ipc._cards import SendersCard
from devsafe._ipc._probe import first_line, probe_ipc

# A token of our own, the exporter's torch release, and what torch needs to open the memory.
Handle = tuple[str, str, Any]

# A process cannot open its own handles, so it finds the buffers here by their tokens.
_exported: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
_held_over_fork: list[Tensor] = []


class ExportError(DevsafeError):
    """A buffer cannot be given to other processes. Going through the host still works."""


def export(nbytes: int, card: torch.device) -> tuple[Tensor, Handle]:
    """A new uint8 buffer, and a handle that opens it for as long as the caller keeps it."""
    _require_working_handles(card)
    # A handle exposes a whole allocator segment. Streams share none, so this one holds only such buffers.
    stream = _backend.private_stream(card)
    try:
        with _backend.on_stream(card, stream):
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=card)
        # Where no stream is private, the block's last user may still be at work on this one.
        stream.synchronize()
        memory = _torch_private.export_handle(buffer)
    except RuntimeError as error:
        raise ExportError(
            f'{card} cannot export a buffer of {nbytes:,} bytes: {first_line(error)}. Use transport="host".'
        ) from None
    # Frameworks switch these on by a call, after which torch cannot always say so. The handle can.
    if _torch_private.is_expandable(memory):
        _require_working_handles(card, "expandable_segments:True")
    token = secrets.token_hex(8)
    _exported[token] = buffer
    return buffer, (token, str(torch.__version__), memory)


def _require_working_handles(card: torch.device, allocator: str = "") -> None:
    verdict = probe_ipc(card, allocator)
    if not verdict.works:
        raise ExportError(f'Device handles are not safe here: {verdict.reason}. Use transport="host".')


def open_buffer(handle: Handle, card: SendersCard) -> Tensor:
    """The exporter's buffer. The exporter must be alive and keep it."""
    token, release, memory = handle
    own = _exported.get(token)
    if own is not None:
        return own
    device = card.locate()
    try:
        return _torch_private.open_handle(memory, device)
    except RuntimeError as error:
        raise DevsafeError(
            f"Cannot open a handle to {device}. It needs the same torch in both processes (here "
            f"{torch.__version__}, there {release}), the same container and, with expandable_segments, the "
            f'right to call pidfd_getfd. Or give the sender transport="host". torch says: {error}'
        ) from error


# A child must neither use nor free its parent's device memory, whatever else lets go of it there.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _held_over_fork.extend(_exported.values()),
        after_in_parent=_held_over_fork.clear,
        after_in_child=_exported.clear,
    )
