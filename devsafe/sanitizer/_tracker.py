"""The state of one process: its storages and streams, as the plain values that the rules take."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from devsafe.sanitizer import _private, _wording
from devsafe.sanitizer._arrays import Arrays
from devsafe.sanitizer._journal import Journal
from devsafe.sanitizer._order import Buffer, Clock, Order, Stream
from devsafe.sanitizer._ranks import Ranks
from devsafe.sanitizer._regions import Region
from devsafe.sanitizer._sites import Place, here


class Card(NamedTuple):
    name: str
    number: int


HOST = Card("cpu", -1)


class Memory(weakref.ref):
    """A storage, held weakly. It is known by identity, since its address can change and is reused."""

    __slots__ = ("buffer", "card", "key")
    buffer: Buffer
    card: Card
    key: int


def region(tensor: torch.Tensor) -> Region:
    return (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)  # type: ignore[return-value]


class Tracker:
    """Callers hold `lock`."""

    def __init__(self, journal: Journal, on_new_card: Callable[[], None]) -> None:
        self.journal = journal
        self.on_new_card = on_new_card
        self.lock = threading.RLock()
        self.order = Order(lambda race: self.journal.add(_wording.race(race)))
        self.arrays = Arrays(lambda finding: self.journal.add(finding))
        self.ranks = Ranks()
        self.cards: dict[torch.device, Card | None] = {}
        self.memories: dict[int, Memory] = {}
        self.events: dict[int, dict[str, Any]] = {}
        self.collectives = Stream("", "")  # has waited for the streams of all collectives so far
        self.backward: Stream | None = None  # where the running backward pass last did something

    def card(self, device: torch.device) -> Card | None:
        """None for devices without memory or streams, such as meta."""
        if device not in self.cards:
            accelerator = torch.accelerator.current_accelerator()
            self.cards[device] = HOST if device.type == "cpu" else None
            if accelerator and accelerator.type == device.type:
                self.cards[device] = Card(f"{device.type}:{device.index or 0}", device.index or 0)
                self.on_new_card()
        return self.cards[device]

    def memory(self, tensor: torch.Tensor, created: Place | None = None) -> Memory | None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse and other opaque layouts.
            return None
        return self.memories.get(id(storage)) or self._add(storage, created)

    def memory_of(self, storage: torch.UntypedStorage, created: Place | None = None) -> Memory | None:
        return self.memories.get(id(storage)) or self._add(storage, created)

    def _add(self, storage: torch.UntypedStorage, created: Place | None) -> Memory | None:
        card = self.cards.get(storage.device) or self.card(storage.device)
        if card is None:
            return None
        memory = Memory(storage, self._freed)
        memory.key, memory.card, memory.buffer = id(storage), card, Buffer(created)
        self.memories[memory.key] = memory
        return memory

    def _freed(self, memory: Memory) -> None:
        # Any thread may get here at any moment, so this takes no lock and only pops and appends.
        self.memories.pop(memory.key, None)
        buffer = memory.buffer
        if buffer.home and len(buffer.accesses) > (buffer.home in buffer.accesses):
            self.order.free(buffer, here())

    def stream(self, card: Card) -> Stream:
        """The calling thread's current stream on that card."""
        key = (card.name, _private.current_stream(card.number).stream_id)
        stream = self.order.streams.get(key) or self.order.stream(*key)
        if self.backward and self.backward is not stream and _private.in_backward():
            # Autograd orders its nodes across streams, with events that Python cannot see.
            stream.wait(self.backward.clock())
            self.backward = stream
        return stream

    def host_wait(self, clock: Clock) -> None:
        self.order.host_wait(clock)
        self.arrays.check_finished()

    def host_access(self, tensor: torch.Tensor, buffer: Buffer, write: bool, place: Place) -> None:
        if buffer.accesses:
            self.order.host_access(buffer, region(tensor), write, place)
            if write:
                self.arrays.forget(buffer)

    def stream_access(
        self, stream: Stream, tensor: torch.Tensor, buffer: Buffer, write: bool, place: Place
    ) -> None:
        if buffer.home is not stream and self.backward and stream not in buffer.recorded:
            buffer.recorded += (stream,)  # Autograd calls record_stream itself.
        if not tensor.is_nested:
            self.order.stream_access(stream, buffer, region(tensor), write, place)

    def read(self, tensor: torch.Tensor, place: Place) -> None:
        """The host takes the tensor's values without an operator."""
        memory = self.memory(tensor)
        if memory and memory.card is HOST:
            self.host_access(tensor, memory.buffer, False, place)
        elif memory and tensor.numel():
            stream = self.stream(memory.card)
            stream.tick += 1
            self.stream_access(stream, tensor, memory.buffer, False, place)
            self.host_wait(stream.clock())
