"""Sends a batch to another process, as a snapshot that neither side can damage."""

import os
import secrets
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import torch

from devsafe._core._backend import HOST, DeviceLike, existing
from devsafe._core._errors import DevsafeError, StagingWarning, warn
from devsafe._core.batches._move import move
from devsafe._core.batches._walk import Walk
from devsafe._sharing import _payloads
from devsafe._sharing._cards import Card
from devsafe._sharing._payloads import Bytes, Handles, Label, Lost, Mapped, Payload
from devsafe._sharing._snapshot import Snapshot, read

Batch = TypeVar("Batch")

_FORMAT = 1
_TRANSPORTS = ("auto", "ipc", "host", "copy")
_TOKEN = secrets.token_hex(8)

# Ray may give one pickle to any number of receivers, so no ticket can count them.
_broadcast: "Parcel[Any] | None" = None


class Parcel(Generic[Batch]):
    """A snapshot that can be pickled and opened in any number of processes. `share` makes one."""

    # Pickles then name the package, whose first use a fork waits for.
    __module__ = "devsafe"

    _label: Label
    _payload: Payload

    @property
    def transport(self) -> str:
        """Where the tensors are: "copy", "host" or "ipc"."""
        return self._payload.transport

    def open(self, device: DeviceLike | None = None) -> Batch:
        """A new copy of what was shared, with every tensor on `device`.

        Args:
            device: by default each tensor goes to the physical GPU that it was on, whatever its index is here.

        Raises:
            PeerGoneError: the parcel was closed, or the memory of a "host" or "ipc" parcel is gone.
        """
        label = self._label
        if device is not None:
            device = existing(device)
        with self._payload.opened(label) as buffers:
            homes = {card.device: device or self._home_of(card) for card in label["cards"]}
            batch = read(buffers, label["tail_bytes"], homes, label["code"], hidden_on_host=bool(device))
        # An object that serialises its own tensors has hidden them from the snapshot.
        if device and any(x.device != device and not x.is_meta for x in Walk(batch).found):
            return move(batch, device)
        return batch

    def close(self) -> None:
        """Let go of the memory now. In the sender, this also cancels copies that have not arrived yet."""
        self._payload.close()
        self._payload = Lost(self._payload.transport, "This parcel has been closed.")

    def _home_of(self, card: Card) -> torch.device:
        if self._label["sender"] == _this_process():
            return card.device
        if device := card.find():
            return device
        advice = "Its tensors stay on the host. Call open(device) to choose their place."
        warn(f"{card.why_not_found()} {advice}", StagingWarning)
        return HOST

    def __reduce__(self) -> tuple[Any, ...]:
        global _broadcast
        if self._payload.is_original:
            _broadcast = self
        return self._reduce_for_one()

    def _reduce_for_one(self) -> tuple[Any, ...]:
        """What multiprocessing pickles arrives once."""
        return Parcel, (), (_FORMAT, self._label, self._payload.depart())

    def __setstate__(self, state: tuple[int, Label, Any]) -> None:
        """Never raises, because an error while unpickling hangs a Pool. `open` raises it instead."""
        version, label, wire = state
        if version == _FORMAT:
            self._label, self._payload = label, _payloads.arrive(wire, label)
        else:
            reason = (
                f"This parcel has format {version}, not {_FORMAT}. Install the same devsafe on both sides."
            )
            self._label, self._payload = {"sizes": []}, Lost("copy", reason, DevsafeError)

    def __repr__(self) -> str:
        return f"Parcel(transport={self.transport!r}, bytes={sum(self._label['sizes']):,})"


ForkingPickler.register(Parcel, Parcel._reduce_for_one)


def _arrive(version: int, label: Label, wire: Any) -> Parcel[Any]:
    """Stored parcels name this function."""
    parcel: Parcel[Any] = Parcel()
    parcel.__setstate__((version, label, wire))
    return parcel


def share(obj: Batch, *, transport: str = "auto") -> Parcel[Batch]:
    """A picklable snapshot of `obj`, complete on return. Its own tensors are never exported or changed.

    Args:
        obj: anything that pickle can send.
        transport: "copy" puts the bytes inside the pickle, so the parcel opens whatever becomes of its sender.
            "host" puts them in shared memory, and "ipc" on their GPUs. "auto" is "copy", unless
            DEVSAFE_TRANSPORT names another.

    Returns:
        A parcel, whose `open()` gives a new copy of `obj` in any process.

    Raises:
        DevsafeError: pickle refuses `obj`, a tensor's memory was freed, or the transport cannot be used here.
    """
    global _broadcast
    transport = _chosen(transport)
    _broadcast = None
    snapshot = Snapshot(obj)
    parcel: Parcel[Batch] = Parcel()
    parcel._label = {
        "sender": _this_process(),
        "cards": list(map(Card.of, snapshot.devices)),
        "sizes": snapshot.sizes,
        "tail_bytes": snapshot.tail_bytes,
        "code": snapshot.code,
    }
    if transport in ("auto", "copy"):
        parcel._payload = Bytes.pack(parcel._label, snapshot.write)
    elif transport == "ipc" and any(snapshot.sizes[1:]):
        parcel._payload = Handles.pack(parcel._label, snapshot.write)
    else:
        parcel._payload = Mapped.pack(parcel._label, snapshot.write)
    return parcel


def _this_process() -> str:
    return f"{_TOKEN}-{os.getpid()}"


def _chosen(transport: str) -> str:
    source = "transport"
    if transport == "auto" and os.environ.get("DEVSAFE_TRANSPORT"):
        source, transport = "DEVSAFE_TRANSPORT", os.environ["DEVSAFE_TRANSPORT"]
    if transport not in _TRANSPORTS:
        raise ValueError(f"{source} is {transport!r}. It must be one of {', '.join(map(repr, _TRANSPORTS))}.")
    return transport
