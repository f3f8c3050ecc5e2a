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
    """A snapshot that `share` has made. Pickle it, and call `open` in any number of processes.

    A parcel is a pickle, so open only those from a sender that you trust.

    Example:
        >>> import pickle, torch, devsafe
        >>> message = pickle.dumps(devsafe.share(torch.ones(2, device="cuda:1")))
        >>> pickle.loads(message).open()
        tensor([1., 1.], device='cuda:1')
    """

    # Pickles then name the package, whose first use a fork waits for.
    __module__ = "devsafe"

    _label: Label
    _payload: Payload

    @property
    def transport(self) -> str:
        """Where the tensors are: `"copy"` (in the pickle), `"host"` (in shared memory) or `"ipc"` (on their GPUs)."""
        return self._payload.transport

    def open(self, device: DeviceLike | None = None) -> Batch:
        """Make a new copy of what was shared.

        Args:
            device: Where every tensor goes. A Ray actor usually wants `resolve_device()`. By default each tensor goes
                to the physical GPU that it came from, whatever its index is here. If this process cannot see that
                GPU, the tensor stays on the host, with a `StagingWarning`.

        Returns:
            The copy, with every transfer complete.

        Raises:
            PeerGoneError: The parcel was closed, or the memory of a `"host"` or `"ipc"` parcel is gone.
            DeviceResolutionError: This process does not see `device`, or the GPU of an `"ipc"` parcel.

        Example:
            >>> import torch, devsafe
            >>> parcel = devsafe.share({"rewards": torch.ones(2, device="cuda:1")})
            >>> parcel.open("cpu")
            {'rewards': tensor([1., 1.])}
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
        """Free the parcel's memory now. In the sender, this also cancels pickled copies that have not arrived.

        It is needed only for a `"host"` or `"ipc"` parcel whose pickle may never be loaded.

        Example:
            >>> import torch, devsafe
            >>> parcel = devsafe.share(torch.ones(2), transport="host")
            >>> parcel.close()
            >>> parcel.open()
            Traceback (most recent call last):
            devsafe...PeerGoneError: This parcel has been closed.
        """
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
    """Take a snapshot of `obj` that can be sent to another process, through a queue, a pipe, a pool or Ray.

    The snapshot is complete on return, and your own tensors are never exported or changed. Tied tensors stay tied,
    a view sends only its own elements, and autograd history is left behind. It waits for all work on the process's
    GPUs or, once there is a `torch.distributed` group, for their current streams.

    Args:
        obj: Anything that pickle can send, with tensors on any devices.
        transport: `"copy"` puts the bytes in the pickle, which opens anywhere, whatever has become of the sender.
            `"host"` puts them in shared memory, for this user's processes on this machine. `"ipc"` keeps them in a
            buffer on each GPU, and the sender must stay alive. Its first use tests IPC in two throwaway processes,
            which takes seconds. `"auto"` is `"copy"`, unless `DEVSAFE_TRANSPORT` names another.

    Returns:
        A picklable `Parcel`, whose `open()` gives a new copy of `obj`.

    Raises:
        SharedMemoryError: There is no room for a `"host"` parcel, or `"ipc"` does not work here.
        DevsafeError: pickle refuses `obj`, or a tensor's memory has been freed.
        ValueError: The transport is unknown.

    Example:
        >>> import torch, devsafe
        >>> batch = {"rewards": torch.tensor([1.0, 2.0], device="cuda:1")}
        >>> parcel = devsafe.share(batch)
        >>> _ = batch["rewards"].zero_()
        >>> parcel.open()  # usually in another process
        {'rewards': tensor([1., 2.], device='cuda:1')}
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
