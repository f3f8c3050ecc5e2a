"""Sends a batch to another process, as a snapshot that neither side can damage."""

import os
import secrets
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import torch

from devsafe._core._backend import HOST, DeviceLike, existing
from devsafe._core._errors import Caller, DevsafeError, SharedMemoryError, StagingWarning, warn
from devsafe._core.batches._move import move
from devsafe._core.batches._walk import Walk
from devsafe._ipc._probe import probe_ipc
from devsafe._ipc._tickets import prepare_for_exit
from devsafe._sharing import _payloads
from devsafe._sharing._cards import Card
from devsafe._sharing._payloads import Bytes, Handles, Label, Lost, Mapped, Payload, Write
from devsafe._sharing._snapshot import Snapshot, read

Batch = TypeVar("Batch")

_FORMAT = 1
_TRANSPORTS = ("auto", "ipc", "host", "copy")
# Below this size a file costs more than it saves, and the bytes still fit in a pipe's buffer.
_INLINE_BYTES = 8 * 2**10
_TOKEN = secrets.token_hex(8)

_warned = False
# Whether the latest "auto" parcel left through multiprocessing, as the next one then probably will.
_sending_nearby = False
# Ray may give one pickle to any number of receivers, so no ticket can count them.
_broadcast: "Parcel[Any] | None" = None


class Parcel(Generic[Batch]):
    """A snapshot that can be pickled and opened in any number of processes. `share` makes one."""

    def __init__(self, label: Label, payload: Payload) -> None:
        self._label, self._payload = label, payload
        self._automatic = False  # shared here with "auto"
        # Who shared it, for as long as its card tensors wait in plain bytes until it is known where they go.
        self._undecided: Caller | None = None

    @property
    def transport(self) -> str:
        """How the tensors travel to a process on this machine: "ipc", "host" or "copy"."""
        self._decide()
        return self._payload.transport

    def open(self, device: DeviceLike | None = None) -> Batch:
        """A new copy of what was shared, with every tensor on `device`.

        With no `device`, each tensor goes to the physical card that it was on, whatever its index is here.
        """
        label = self._label
        if device is not None:
            device = existing(device)
        with self._payload.opened(label) as buffers:
            homes = {card.device: device or self._home_of(card) for card in label["cards"]}
            batch = read(buffers, label["tail_bytes"], homes, label["code"], hidden_on_host=bool(device))
        # An object that serialises its own tensors has hidden them from the snapshot.
        if device and any(x.device != device and not x.is_meta for x in Walk(batch).tensors.values()):
            return move(batch, device)
        return batch

    def close(self) -> None:
        """Let go of the memory now. In the sender, this also cancels copies that have not arrived yet."""
        self._undecided = None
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

    def _decide(self) -> None:
        if caller := self._undecided:
            self._undecided = None
            write = partial(self._payload.copy_to, label=self._label)
            self._payload = _pack_nearby(self._label, write, caller)

    def __reduce__(self) -> tuple[Any, ...]:
        """This pickle may go to a disk or to another machine, so "auto" puts the bytes inside it."""
        global _broadcast, _sending_nearby
        if self._automatic:
            _sending_nearby = False
            return _arrive, (_FORMAT, self._label, self._payload.inline(self._label))
        if self._payload.is_original:
            _broadcast = self
        return _arrive, (_FORMAT, self._label, self._payload.depart(self._label))

    def _reduce_nearby(self) -> tuple[Any, ...]:
        """What multiprocessing pickles stays on this machine and arrives once."""
        global _sending_nearby
        _sending_nearby |= self._automatic
        self._decide()
        return _arrive, (_FORMAT, self._label, self._payload.depart(self._label))

    def __repr__(self) -> str:
        transport = "auto" if self._undecided else self.transport
        return f"Parcel(transport={transport!r}, bytes={sum(self._label['sizes']):,})"


ForkingPickler.register(Parcel, Parcel._reduce_nearby)


def _arrive(version: int, label: Label, wire: Any) -> Parcel[Any]:
    """Never raises, because an error while unpickling hangs a Pool. `open` raises it instead."""
    if version != _FORMAT:
        reason = f"This parcel has format {version}, not {_FORMAT}. Install the same devsafe on both sides."
        return Parcel({"sizes": []}, Lost("copy", reason, DevsafeError))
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
        "sender": _this_process(),
        "cards": list(map(Card.of, snapshot.devices)),
        "sizes": snapshot.sizes,
        "tail_bytes": snapshot.tail_bytes,
        "code": snapshot.code,
    }
    cards = _cards_of(label)
    # Through Ray or plain pickle, the probe and a snapshot on the card would both be for nothing.
    undecided = transport == "auto" and bool(cards) and not _sending_nearby
    payload: Payload
    if transport == "copy" or undecided:
        payload = Bytes.pack(label, snapshot.write)
    elif transport == "auto":
        payload = _pack_nearby(label, snapshot.write, Caller())
    elif transport == "host" or not cards:
        payload = Mapped.pack(label, snapshot.write)
    elif obstacle := _obstacle_to_ipc(cards):
        raise DevsafeError(f'Device handles are not safe here: {obstacle}. Use transport="host" or "auto".')
    else:
        payload = Handles.pack(label, snapshot.write)
    parcel: Parcel[Batch] = Parcel(label, payload)
    parcel._automatic = transport == "auto"
    if undecided:
        parcel._undecided = Caller()
        prepare_for_exit(os.getpid())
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


def _cards_of(label: Label) -> list[torch.device]:
    return [card.device for card, size in zip(label["cards"][1:], label["sizes"][1:], strict=True) if size]


def _pack_nearby(label: Label, write: Write, caller: Caller) -> Payload:
    """The quickest payload that is safe for a receiver on this machine."""
    if cards := _cards_of(label):
        try:
            obstacle = _obstacle_to_ipc(cards)
            if not obstacle:
                return Handles.pack(label, write)
        except (RuntimeError, OSError) as error:  # No room on the card for the snapshot, say.
            obstacle = str(error).partition("\n")[0].rstrip(".")
        _warn_once(obstacle, caller)
    elif sum(label["sizes"]) <= _INLINE_BYTES:
        return Bytes.pack(label, write)
    try:
        return Mapped.pack(label, write)
    except SharedMemoryError:
        return Bytes.pack(label, write)


def _obstacle_to_ipc(cards: list[torch.device]) -> str:
    return next((verdict.reason for verdict in map(probe_ipc, cards) if not verdict.works), "")


def _warn_once(obstacle: str, caller: Caller) -> None:
    global _warned
    if not _warned:
        _warned = True
        caller.warn(
            f"Device tensors travel through host memory, which costs two more copies: {obstacle}. "
            'Pass transport="host" or set DEVSAFE_TRANSPORT=host to silence this.',
            StagingWarning,
        )
