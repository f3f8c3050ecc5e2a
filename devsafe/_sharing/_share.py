"""Sends a batch to another process, as a snapshot that neither side can damage."""

import os
import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import torch

from devsafe._devices import DeviceLike, existing
from devsafe._errors import DevsafeError, SharedMemoryError, StagingWarning
from devsafe._sharing import _cards, _payloads
from devsafe._sharing._ipc_probe import probe_ipc
from devsafe._sharing._snapshot import HOST, Snapshot, read

Batch = TypeVar("Batch")

_FORMAT = 1
_TRANSPORTS = ("auto", "ipc", "host", "copy")
# Below this size a file costs more than it saves, and the bytes still fit in a pipe's buffer.
_INLINE_BYTES = 8 * 2**10

_warned = False
# Ray may give one pickle to any number of receivers, so no ticket can count them.
_broadcast: "Parcel[Any] | None" = None


class Parcel(Generic[Batch]):
    """A snapshot that can be pickled and opened in any number of processes. `share` makes one."""

    def __init__(self, label: dict[str, Any], payload: _payloads.Payload, *, automatic: bool = False) -> None:
        self._label, self._payload, self._automatic = label, payload, automatic

    @property
    def transport(self) -> str:
        """How the tensors travel: "ipc", "host" or "copy"."""
        return self._payload.transport

    def open(self, device: DeviceLike | None = None) -> Batch:
        """A new copy of what was shared, with every tensor on `device`.

        With no `device`, each tensor goes to the physical card that it was on, whatever its index is here.
        """
        target = None if device is None else existing(device)
        payload, label = self._payload, self._label
        with payload.opened(label) as buffers:
            devices = [target] * len(buffers) if target else list(map(self._home_of, label["cards"]))
            return read(buffers, label["tail_bytes"], devices, label["code"])

    def close(self) -> None:
        """Let go of the memory now. In the sender, this also cancels copies that have not arrived yet."""
        self._payload.close()
        self._payload = _payloads.Lost(self.transport, "This parcel has been closed.")

    def _home_of(self, card: _cards.Card) -> torch.device:
        device = card.device if self._label["sender"] == _payloads.this_process() else _cards.find(card)
        if device is None:
            advice = "Its tensors stay on the host. Call open(device) to choose their place."
            warnings.warn(f"{_cards.why_not_found(card)} {advice}", StagingWarning, stacklevel=3)
        return device or HOST

    def __reduce__(self) -> tuple[Any, ...]:
        """This pickle may go to a disk or to another machine, so "auto" puts the bytes inside it."""
        global _broadcast
        if self._automatic:
            return _arrive, (_FORMAT, self._label, self._payload.inline(self._label))
        if self._payload.is_original:
            _broadcast = self
        return self._reduce_locally()

    def _reduce_locally(self) -> tuple[Any, ...]:
        return _arrive, (_FORMAT, self._label, self._payload.depart(self._label))

    def __repr__(self) -> str:
        return f"Parcel(transport={self.transport!r}, bytes={sum(self._label['sizes']):,})"


# What multiprocessing pickles stays on this machine and arrives once.
ForkingPickler.register(Parcel, Parcel._reduce_locally)


def _arrive(version: int, label: dict[str, Any], wire: Any) -> Parcel[Any]:
    """Never raises, because an error while unpickling hangs a Pool. `open` raises it instead."""
    if version != _FORMAT:
        reason = f"This parcel has format {version}, not {_FORMAT}. Install the same devsafe on both sides."
        return Parcel({"sizes": []}, _payloads.Lost("copy", reason, DevsafeError))
    return Parcel(label, _payloads.arrive(wire, label))


def share(obj: Batch, *, transport: str = "auto") -> Parcel[Batch]:
    """A picklable snapshot of `obj`, complete on return. Its own tensors are never exported or changed.

    `transport` is "ipc" (device handles), "host" (shared memory), "copy" (bytes inside the pickle) or "auto",
    which uses handles only where they have been seen to work. DEVSAFE_TRANSPORT overrides "auto".
    """
    global _broadcast
    transport = _chosen(transport)
    _broadcast = None
    snapshot = Snapshot(obj)
    label = {
        "sender": _payloads.this_process(),
        "cards": list(map(_cards.describe, snapshot.devices)),
        "sizes": snapshot.sizes,
        "tail_bytes": snapshot.tail_bytes,
        "code": snapshot.code,
    }
    return Parcel(label, _pack(snapshot, transport), automatic=transport == "auto")


def _chosen(transport: str) -> str:
    source = "transport"
    if transport == "auto" and os.environ.get("DEVSAFE_TRANSPORT"):
        source, transport = "DEVSAFE_TRANSPORT", os.environ["DEVSAFE_TRANSPORT"]
    if transport not in _TRANSPORTS:
        raise ValueError(f"{source} is {transport!r}. It must be one of {', '.join(map(repr, _TRANSPORTS))}.")
    return transport


def _pack(snapshot: Snapshot, transport: str) -> _payloads.Payload:
    cards = [device for device, size in zip(snapshot.devices, snapshot.sizes, strict=True) if size][1:]
    if cards and transport == "ipc":
        if obstacle := _obstacle_to_ipc(cards):
            raise DevsafeError(
                f'Device handles are not safe here: {obstacle}. Use transport="host" or "auto".'
            )
        return _payloads.Handles.pack(snapshot)
    if cards and transport == "auto":
        try:
            if not (obstacle := _obstacle_to_ipc(cards)):
                return _payloads.Handles.pack(snapshot)
        except (RuntimeError, OSError) as error:  # No room on the card for the snapshot, say.
            obstacle = str(error).partition("\n")[0].rstrip(".")
        _warn_once(obstacle)
    if transport == "copy" or (transport == "auto" and not cards and sum(snapshot.sizes) <= _INLINE_BYTES):
        return _payloads.Bytes.pack(snapshot)
    try:
        return _payloads.Mapped.pack(snapshot)
    except SharedMemoryError:
        if transport != "auto":
            raise
        return _payloads.Bytes.pack(snapshot)


def _obstacle_to_ipc(cards: list[torch.device]) -> str:
    return next((verdict.reason for verdict in map(probe_ipc, cards) if not verdict.works), "")


def _warn_once(obstacle: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        message = (
            f"Device tensors travel through host memory, which costs two more copies: {obstacle}. "
            'Pass transport="host" or set DEVSAFE_TRANSPORT=host to silence this.'
        )
        warnings.warn(message, StagingWarning, stacklevel=4)
