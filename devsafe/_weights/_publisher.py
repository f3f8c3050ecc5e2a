"""The trainer's side of a weight sync."""

import operator
import os
import secrets
from dataclasses import replace
from typing import NoReturn, Self

import torch

from devsafe._core._errors import DevsafeError, SharedMemoryError, StagingWarning, warn
from devsafe._ipc._cards import SendersCard
from devsafe._ipc._probe import probe_ipc
from devsafe._weights._channel import whole_number
from devsafe._weights._sharded import ShardedWriter
from devsafe._weights._source import Producer, Source, Weights
from devsafe._weights._turns import Turns
from devsafe._weights._writer import Writer

_TRANSPORTS = ("host", "ipc", "auto")


class WeightPublisher:
    """Offers versions of `source` to every `WeightSubscriber` on this machine that knows `name`.

    source: an nn.Module, a mapping of tensors, a TensorDict, or a function that gives a mapping or
        (name, tensor) pairs. Its keys, shapes and dtypes are fixed now. If it holds DTensors, as an FSDP2
        model does, every rank of their mesh makes the publisher and calls `publish`.
    dtype: the type in which floating-point tensors travel.
    transport: "host" (shared memory), "ipc" (the source's card) or "auto" (the card, where that works).

    A module sends what its state_dict() holds, so not its non-persistent buffers.
    """

    def __init__(
        self,
        source: Weights | Producer,
        *,
        name: str | None = None,
        dtype: torch.dtype | None = None,
        transport: str = "host",
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}.")
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport is {transport!r}. It must be one of {str(_TRANSPORTS)[1:-1]}.")
        self._name = secrets.token_hex(8) if name is None else name
        self._source, self._pid = Source(source, dtype), os.getpid()
        writer: Writer | ShardedWriter | None = self._open_on_card(transport)
        self._transport = "ipc" if writer else "host"
        if self._source.shardings:
            writer = ShardedWriter(name, self._source)
            self._name = writer.name
        writer = writer or Writer(self._name, self._source.manifest)
        self._turns = Turns(writer, operator.methodcaller("close"), f"Publisher {self._name!r}")

    def _open_on_card(self, transport: str) -> Writer | None:
        """A writer whose versions are on the source's card, if that is wanted and possible."""
        if transport == "host" or not self._source.bytes_on_cards:
            return None
        ((card, _),) = self._source.bytes_on_cards.most_common(1)
        if self._source.shardings:
            obstacle = "the source is sharded, and no card should hold a whole version"
        elif not (verdict := probe_ipc(card)).works:
            obstacle = verdict.reason
        else:
            try:
                return Writer(self._name, replace(self._source.manifest, card=SendersCard.of(card)))
            except SharedMemoryError:
                if transport == "ipc":
                    raise
                obstacle = f"{card} has no room for two versions"
        if transport == "ipc":
            raise DevsafeError(
                f'Versions cannot stay on the card: {obstacle}. Use transport="host" or "auto".'
            )
        warn(
            f'Weights travel through the host: {obstacle}. Pass transport="host" to silence this.',
            StagingWarning,
        )
        return None

    @property
    def name(self) -> str:
        """What a subscriber needs in order to join."""
        return self._name

    @property
    def transport(self) -> str:
        """Where the versions are: "host" or "ipc"."""
        return self._transport

    def publish(self, version: int | None = None) -> int:
        """Make what the source holds now the latest version, and return its number. Waits for no subscriber.

        `version` is any number above the last. By default it is the next.
        """
        if self._pid != os.getpid():
            raise DevsafeError("This publisher belongs to the parent process. Make a new one in the child.")
        asked = whole_number(version, "version")
        return self._turns.take(lambda writer: writer.write(self._source.prepare, asked))

    def close(self) -> None:
        """Give up the name and the memory. Subscribers can still pull the last version, then get PeerGoneError."""
        self._turns.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WeightPublisher stays in its process. Send its .name, and subscribe with that.")
