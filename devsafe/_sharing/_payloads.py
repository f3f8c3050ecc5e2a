"""Where a parcel's buffers are: in its pickle, in shared memory, or on the sender's cards."""

import contextlib
import os
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from devsafe import _streams, _torch_private
from devsafe._errors import DeviceResolutionError, DevsafeError, PeerGoneError
from devsafe._sharing import _cards, _tickets
from devsafe._sharing._ipc_probe import allocator_settings
from devsafe._sharing._snapshot import HOST, Snapshot

Label = dict[str, Any]

_TOKEN = secrets.token_hex(8)
_GONE = (
    "The parcel's memory is gone: its sender has exited, has let go of the parcel, or is on another machine. "
    'Keep the sender and its parcel until every receiver has opened it, or share with transport="copy".'
)


def this_process() -> str:
    return f"{_TOKEN}-{os.getpid()}"


class Payload:
    transport: str
    is_original = False  # made here, and holding memory that others refer to

    def opened(self, label: Label) -> contextlib.AbstractContextManager[list[Tensor]]:
        """The buffers, for the length of a `with` block."""
        raise NotImplementedError

    def depart(self, label: Label) -> tuple[Any, ...]:
        """What `arrive` needs in another process on this machine."""
        return self.inline(label)

    def inline(self, label: Label) -> tuple[Any, ...]:
        """What `arrive` needs on any machine, at any time."""
        data = bytearray(sum(label["sizes"]))
        with self.opened(label) as buffers:
            for part, buffer in zip(_split(data, label["sizes"]), buffers, strict=True):
                part.copy_(buffer)
        return "copy", data

    def close(self) -> None:
        pass


class Lost(Payload):
    """Keeps an error until `open`."""

    def __init__(self, transport: str, reason: str, error: type[DevsafeError] = PeerGoneError) -> None:
        self.transport, self._reason, self._error = transport, reason, error

    def opened(self, label: Label) -> Any:
        raise self._error(self._reason)

    def inline(self, label: Label) -> tuple[Any, ...]:
        return "lost", self.transport, self._reason, self._error


class Bytes(Payload):
    transport = "copy"

    def __init__(self, data: bytearray) -> None:
        self._data = data

    @classmethod
    def pack(cls, snapshot: Snapshot) -> "Bytes":
        data = bytearray(sum(snapshot.sizes))
        snapshot.write(_split(data, snapshot.sizes))
        return cls(data)

    def opened(self, label: Label) -> Any:
        return contextlib.nullcontext(_split(self._data, label["sizes"]))

    def inline(self, label: Label) -> tuple[Any, ...]:
        return "copy", self._data


class Mapped(Payload):
    transport = "host"

    def __init__(self, memory: Tensor, name: str | None = None) -> None:
        self._memory, self._name, self.is_original = memory, name, name is not None
        if name is not None:
            self._release = weakref.finalize(self, _tickets.release, name, os.getpid())

    @classmethod
    def pack(cls, snapshot: Snapshot) -> "Mapped":
        with _new_file(sum(snapshot.sizes)) as (name, memory):
            snapshot.write(list(memory.split(snapshot.sizes)))
            return cls(_tickets.attach(name, len(memory)), name)

    def opened(self, label: Label) -> Any:
        return contextlib.nullcontext(list(self._memory.split(label["sizes"])))

    def depart(self, label: Label) -> tuple[Any, ...]:
        if self._name is not None:
            with contextlib.suppress(OSError):
                return "host", self._name, _tickets.ticket(self._name)
        # A receiver that passes the parcel on has the bytes, but the file may have no name any more.
        return self.inline(label)

    def close(self) -> None:
        if self._name is not None:
            _tickets.cancel_tickets(self._name)
            self._release()


class Handles(Payload):
    transport = "ipc"

    def __init__(self, name: str, host_bytes: int, handles: list[Any], *, is_original: bool = False) -> None:
        self._name, self._handles, self.is_original = name, handles, is_original
        self._release = weakref.finalize(self, _let_go, _tickets.hold(name), os.getpid())
        self._host = _tickets.attach(name, host_bytes)

    @classmethod
    def pack(cls, snapshot: Snapshot) -> "Handles":
        with _new_file(snapshot.sizes[0]) as (name, host):
            buffers = list(map(_private_buffer, snapshot.devices[1:], snapshot.sizes[1:]))
            snapshot.write([host, *buffers])
            handles = [_torch_private.export_handle(buffer) if len(buffer) else None for buffer in buffers]
            payload = cls(name, len(host), handles, is_original=True)
            _tickets.keep(name, buffers)
            return payload

    @contextlib.contextmanager
    def opened(self, label: Label) -> Iterator[list[Tensor]]:
        # A process cannot open its own handles.
        if (own := _tickets.kept(self._name)) is not None:
            yield [self._host, *own]
            return
        buffers = [self._host]
        try:
            for card, handle in zip(label["cards"][1:], self._handles, strict=True):
                buffers.append(self._import(card, handle))
            yield buffers
        finally:
            buffers.clear()
            # Whatever was read, or went wrong, while the sender was dying means nothing.
            self._require_sender()

    def _require_sender(self) -> None:
        if not _tickets.is_alive(self._name):
            raise PeerGoneError(_GONE)

    def _import(self, card: _cards.Card, handle: Any) -> Tensor:
        if handle is None:
            return _private_buffer(HOST, 0)
        device = _cards.find(card)
        if device is None:
            raise DeviceResolutionError(
                f"Cannot open the parcel's device handle. {_cards.why_not_found(card)} Make that card "
                'visible here, or share with transport="host".'
            )
        self._require_sender()
        try:
            return _torch_private.open_handle(handle, device)
        except RuntimeError as error:
            raise DevsafeError(
                f"Cannot open the parcel's handle to {device}, though handles work beside the sender. This "
                "process may be in another container, or lack the rights that expandable_segments needs "
                f"(allocator settings: {allocator_settings() or 'none'}). "
                f'Share with transport="host". torch says: {error}'
            ) from error

    def depart(self, label: Label) -> tuple[Any, ...]:
        try:
            return "ipc", self._name, _tickets.ticket(self._name), self._handles
        except FileNotFoundError:
            return Lost(self.transport, _GONE).inline(label)

    def close(self) -> None:
        if self.is_original:
            _tickets.cancel_tickets(self._name)
        self._release()


def arrive(wire: tuple[Any, ...], label: Label) -> Payload:
    transport, *details = wire
    if transport in ("copy", "lost"):
        return Bytes(*details) if transport == "copy" else Lost(*details)
    name, ticket, *handles = details
    try:
        if transport == "ipc":
            return Handles(name, label["sizes"][0], *handles)
        # The ticket has been used if another receiver got the same pickle first.
        with contextlib.suppress(RuntimeError):
            return Mapped(_tickets.attach(ticket, sum(label["sizes"])))
        return Mapped(_tickets.attach(name, sum(label["sizes"])))
    except (OSError, RuntimeError) as error:
        if os.path.exists(name) or os.path.exists(ticket):
            return Lost(transport, f"Cannot attach to the parcel's shared memory: {error}", DevsafeError)
        return Lost(transport, _GONE)
    finally:
        _tickets.release(ticket)


def _split(data: bytearray, sizes: list[int]) -> list[Tensor]:
    return list(torch.frombuffer(data, dtype=torch.uint8).split(sizes))


@contextlib.contextmanager
def _new_file(nbytes: int) -> Iterator[tuple[str, Tensor]]:
    name, memory = _tickets.create(nbytes)
    try:
        yield name, memory
    except BaseException:
        _tickets.release(name)
        raise


def _private_buffer(device: torch.device, nbytes: int) -> Tensor:
    """A handle exposes a whole allocator segment. Streams share none, so this one holds only parcels."""
    if not nbytes:
        return torch.empty(0, dtype=torch.uint8, device=HOST)
    with _streams.on_side_stream(device, "parcels"):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _let_go(hold: str, pid: int) -> None:
    _tickets.release(hold, pid)
    _tickets.collect()
