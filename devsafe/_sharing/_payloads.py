"""Where a parcel's buffers are: in its pickle, in shared memory, or on the sender's GPUs."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core.tensors._bytes import memory_of
from devsafe._ipc import _handles, _tickets

# What a parcel says about its buffers: their "sizes", and the "cards" that their tensors were on.
Label = dict[str, Any]
# Fills a parcel's new buffers.
Write = Callable[[list[Tensor]], None]
# What a pickle holds of a payload: the transport's name, and that transport's details.
Wire = tuple[Any, ...]

_GONE = (
    "The parcel's memory is gone: its sender has exited, has let go of the parcel, or is on another machine. "
    'Keep the sender and its parcel until every receiver has opened it, or share with transport="copy".'
)


class Payload:
    transport: str
    is_original = False  # made here, and holding memory that others refer to

    def opened(self, label: Label) -> contextlib.AbstractContextManager[list[Tensor]]:
        """The buffers, for the length of a `with` block."""
        raise NotImplementedError

    def depart(self) -> Wire:
        """What `arrive` needs in another process."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Lost(Payload):
    """Keeps an error until `open`."""

    def __init__(self, transport: str, reason: str, error: type[DevsafeError] = PeerGoneError) -> None:
        self.transport, self._reason, self._error = transport, reason, error

    def opened(self, label: Label) -> Any:
        raise self._error(self._reason)

    def depart(self) -> Wire:
        return "lost", self.transport, self._reason, self._error


class Bytes(Payload):
    transport = "copy"

    def __init__(self, data: bytearray) -> None:
        self._data = data

    @classmethod
    def pack(cls, label: Label, write: Write) -> "Bytes":
        nbytes = sum(label["sizes"])
        try:
            payload = cls(bytearray(nbytes))
        except (MemoryError, OverflowError):
            raise DevsafeError(
                f"The snapshot needs {nbytes:,} bytes of host memory, and cannot get them. Share less at a "
                "time. An expanded tensor counts in full, so share the tensor that it repeats."
            ) from None
        with payload.opened(label) as buffers:
            write(buffers)
        return payload

    def opened(self, label: Label) -> Any:
        memory = torch.frombuffer(self._data, dtype=torch.uint8)
        return contextlib.nullcontext(list(memory.split(label["sizes"])))

    def depart(self) -> Wire:
        return "copy", self._data


class Mapped(Payload):
    transport = "host"

    def __init__(self, memory: Tensor, name: str | None = None) -> None:
        """`name` is the file's, in the sender. A receiver has only the mapping."""
        self._memory, self._name = memory, name
        self._tickets: list[str] = []  # those that this process has issued
        if name is not None:
            self.is_original = True
            self._release = weakref.finalize(self, _tickets.release, name, os.getpid())
            self._release.atexit = False  # A queue may have yet to pickle the parcel.

    @classmethod
    def pack(cls, label: Label, write: Write) -> "Mapped":
        keep_mapping = _tickets.can_keep_mapping()
        with _tickets.new_file(sum(label["sizes"])) as (name, memory):
            write(list(memory.split(label["sizes"])))
            return cls(_tickets.attach(name, len(memory), keep_mapping), name)

    def opened(self, label: Label) -> Any:
        return contextlib.nullcontext(list(self._memory.split(label["sizes"])))

    def depart(self) -> Wire:
        if self._name is not None:
            with contextlib.suppress(OSError):
                self._tickets.append(ticket := _tickets.ticket(self._name))
                return "host", self._name, ticket, _tickets.can_keep_mapping()
        # A receiver that passes the parcel on has the bytes, but the file may have no name any more.
        return "copy", bytearray(memory_of(self._memory))

    def close(self) -> None:
        if self._name is not None:
            for ticket in self._tickets:
                _tickets.release(ticket)
            self._release()


class Handles(Payload):
    transport = "ipc"

    def __init__(self, name: str, handles: list[Any]) -> None:
        """The file `name` holds the host's buffer. A GPU with no bytes has None for its handle."""
        self._name, self._handles = name, handles
        self._tickets: list[str] = []  # those that this process has issued
        self._release = weakref.finalize(self, _let_go, name, _tickets.hold(name), os.getpid())

    @classmethod
    def pack(cls, label: Label, write: Write) -> "Handles":
        with _tickets.new_file(label["sizes"][0]) as (name, host):
            buffers, handles = [host], []
            for card, nbytes in zip(label["cards"][1:], label["sizes"][1:], strict=True):
                buffer, handle = _no_bytes(), None
                if nbytes:
                    buffer, handle = _handles.export(nbytes, card.device)
                buffers.append(buffer)
                handles.append(handle)
            write(buffers)
            payload = cls(name, handles)
            payload.is_original = True
            _tickets.keep(name, buffers[1:])
            return payload

    @contextlib.contextmanager
    def opened(self, label: Label) -> Iterator[list[Tensor]]:
        buffers = []
        try:
            self._require_sender()
            buffers.append(_tickets.attach(self._name, label["sizes"][0]))
            for card, handle in zip(label["cards"][1:], self._handles, strict=True):
                buffers.append(_handles.open_buffer(handle, card) if handle else _no_bytes())
            yield buffers
        finally:
            buffers.clear()
            # Whatever was read, or went wrong, while the sender was dying means nothing.
            self._require_sender()

    def _require_sender(self) -> None:
        if not _tickets.is_alive(self._name):
            raise PeerGoneError(_GONE)

    def depart(self) -> Wire:
        try:
            self._tickets.append(ticket := _tickets.ticket(self._name))
        except FileNotFoundError:
            return Lost(self.transport, _GONE).depart()
        return "ipc", self._name, ticket, self._handles

    def close(self) -> None:
        if self.is_original:
            for ticket in self._tickets:
                _tickets.release(ticket)
        self._release()


def arrive(wire: Wire, label: Label) -> Payload:
    transport, *details = wire
    if transport == "copy":
        return Bytes(*details)
    if transport == "lost":
        return Lost(*details)
    name, ticket, *rest = details
    claims = [ticket, _tickets.left_behind(ticket)]
    try:
        if transport == "ipc":
            return Handles(name, *rest)
        _tickets.prepare_for_exit()
        # The ticket has been used if another receiver got the same pickle first.
        for claim in claims:
            with contextlib.suppress(OSError, RuntimeError):
                return Mapped(_tickets.attach(claim, sum(label["sizes"]), *rest))
        return Mapped(_tickets.attach(name, sum(label["sizes"]), *rest))
    except (OSError, RuntimeError) as error:
        if any(map(os.path.exists, [name, *claims])):
            return Lost(transport, f"Cannot attach to the parcel's shared memory: {error}", DevsafeError)
        return Lost(transport, _GONE)
    finally:
        for claim in claims:
            _tickets.release(claim)


def _no_bytes() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=_backend.HOST)


def _let_go(name: str, hold: str, pid: int) -> None:
    _tickets.release(hold, pid)
    _tickets.collect(name)
