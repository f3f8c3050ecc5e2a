"""The state of one process: its storages and streams, as the plain values that the rules take."""

import copy
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._arrays import Arrays
from devsafe.sanitizer.hooks._groups import Groups
from devsafe.sanitizer.hooks._operators import tensors_in
from devsafe.sanitizer.hooks._ranks import Ranks
from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._findings import REFUSALS, Finding, Site
from devsafe.sanitizer.report._journal import Journal
from devsafe.sanitizer.report._sites import Place, here
from devsafe.sanitizer.rules._backward import Backward
from devsafe.sanitizer.rules._order import Buffer, Clock, Order, Stream
from devsafe.sanitizer.rules._regions import EVERYTHING, Region
from devsafe.sanitizer.rules._shared import Shared

# A storage's Python object lives as long as the storage does, so what is known of it is kept there, by these names.
_MEMORY = "_devsafe_memory"
# (its only stream, where it was created, where its ancestor was, {access: work}), as _usual.py keeps them.
# An access is (is a write, region), or just the first of these for the whole storage.
JOTTINGS = "_devsafe_jottings"


@dataclass(frozen=True, eq=False)
class Card:
    name: str
    number: int
    # By torch's id: those that have been current since the journal was last changed.
    streams: dict[int, Stream]


HOST = Card("cpu", -1, {})


class Memory(Buffer):
    """The buffer behind a storage. It is replaced when the storage is resized."""

    card: Card
    check: object  # tells this check's from one that an earlier check has left on the storage
    shared_in: Path | None = None  # where the processes that map it list their unfinished work
    remains: "Memory | None" = None  # what is judged once it has been freed
    emptied: Place | None = None  # by resize_(0)


def region(tensor: torch.Tensor) -> Region:
    return (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)  # type: ignore[return-value]


class Tracker:
    """Callers hold `lock`."""

    def __init__(self, journal: Journal, on_new_card: Callable[[], None]) -> None:
        self.journal = journal
        self.on_new_card = on_new_card
        self.lock = threading.RLock()
        self.check = object()
        self.order = Order(lambda race: self.report(_wording.race(race)))
        self.arrays = Arrays(self.report)
        self.shared = Shared(self.report)
        self.ranks = Ranks(self.report)
        self.groups = Groups(self.order, self.report)
        self.cards: dict[torch.device, Card | None] = {}
        self.events: dict[int, dict[str, Any]] = {}
        self.backward: Backward | None = None
        self.started_runtime: Place | None = None
        self.pickled: Site | None = None  # where a tensor on a card last was
        self.unshown: tuple[int, str, Finding] | None = None  # the latest error that counts only once shown
        self.forked: Place | None = None  # the parent's line, in a forked child
        # For each open block that asserts an error, what it has held back.
        self.asserted: list[list[Finding]] = []
        # The card's index and torch's id, for the streams in `Card.streams`.
        self.numbers: dict[Stream, tuple[int, int]] = {}
        self._streams_used: set[Stream] = set()
        self._watches: set[weakref.ref[Memory]] = set()

    def report(self, finding: Finding) -> bool:
        """False if the finding does not count, or not yet."""
        if self.asserted and finding.rule in REFUSALS and not self.journal.keeps_asserted:
            self.asserted[-1].append(finding)
            return False
        return self.journal.add(finding)

    def report_to(self, journal: Journal) -> None:
        self.journal = journal
        self.numbers.clear()
        for card in self.known_cards():
            card.streams.clear()  # so that the journal hears of the next use of a card

    def card(self, device: torch.device) -> Card | None:
        """None for devices without memory or streams, such as meta."""
        if device not in self.cards:
            accelerator = torch.accelerator.current_accelerator()
            self.cards[device] = HOST if device.type == "cpu" else None
            if accelerator and accelerator.type == device.type:
                name, index = f"{device.type}:{device.index or 0}", device.index or 0
                known = (card for card in self.known_cards() if card.number == index)
                self.cards[device] = next(known, None) or Card(name, index, {})
                self.started_runtime = self.started_runtime or here()
                self.on_new_card()
        return self.cards[device]

    def known_cards(self) -> list[Card]:
        return [card for card in self.cards.values() if card and card is not HOST]

    def memory(self, tensor: torch.Tensor, created: Place | None = None) -> Memory | None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse and other opaque layouts.
            return None
        return self.memory_of(storage, created)

    def memory_of(self, storage: torch.UntypedStorage, created: Place | None = None) -> Memory | None:
        jottings = storage.__dict__.pop(JOTTINGS, None)
        if jottings and jottings[0] not in self._streams_used:
            jottings = None  # An earlier check has left them.
        memory = storage.__dict__.get(_MEMORY)
        if memory is None or memory.check is not self.check:
            card = self.card(storage.device)
            if card is None:
                return None
            memory = self.replace(storage, card, created)
            if jottings:
                memory.home, memory.created, memory.origin, _ = jottings
        if jottings:
            for key, work in sorted(jottings[3].items(), key=lambda entry: entry[1][0]):
                write, part = key if isinstance(key, tuple) else (key, EVERYTHING)
                memory.record(jottings[0], part, write, work)
        return memory

    def replace(self, storage: torch.UntypedStorage, card: Card, created: Place | None) -> Memory:
        """Give the storage a new Memory. Its old one, if any, is thereby freed."""
        memory = storage.__dict__[_MEMORY] = Memory(created)
        memory.card, memory.check = card, self.check
        return memory

    def adopt(self, result: object, place: Place) -> None:
        """Remember where an operator's further results, such as those on the host, were made."""
        for tensor in tensors_in(result):
            self.memory(tensor, place)

    def allow_jottings(self, tensor: torch.Tensor, memory: Memory, stream: Stream) -> None:
        """Let the stream's next kernels take the short way, if nothing else has a stake in this memory."""
        alone = memory.accesses.keys() <= {stream} and not stream.collective
        if alone and memory.card is not HOST and not memory.remains:
            tensor.untyped_storage().__dict__.setdefault(JOTTINGS, (stream, None, memory.origin, {}))

    def allocate(self, memory: Memory, place: Place) -> None:
        """The current stream's pool has handed out this memory."""
        if memory.card is not HOST:
            stream = memory.home = self.stream(memory.card)
            self.order.allocate(stream, place)

    def watch_for_free(self, memory: Memory) -> Memory:
        """Only a buffer that others use matters once it is gone, so only such a one pays for a callback."""
        if memory.remains:
            return memory.remains
        remains = memory.remains = copy.copy(memory)  # It shares the accesses and the recorded streams.

        def freed(watch: weakref.ref[Memory]) -> None:
            # Any thread may get here at any moment, so this takes no lock.
            self._watches.discard(watch)
            self.order.free(remains, here())
            if remains.shared_in:
                self.shared.leave(remains.shared_in)

        self._watches.add(weakref.ref(memory, freed))
        return remains

    def stream(self, card: Card) -> Stream:
        """The calling thread's current stream on that card."""
        number = _private.current_stream(card.number).stream_id
        stream = card.streams.get(number)
        if stream is None:
            stream = card.streams[number] = self.order.stream(card.name, number)
            self.numbers[stream] = card.number, number
            self._streams_used.add(stream)
            self.journal.enrol_on_card()
        if self.backward and _private.in_backward():
            self.backward.notice(stream)
        return stream

    def host_wait(self, clock: Clock) -> None:
        self.order.host_wait(clock)
        self.arrays.check_finished()
        self.shared.drop_finished()

    def host_access(self, tensor: torch.Tensor, memory: Memory, write: bool, place: Place) -> None:
        if memory.accesses:
            self.order.host_access(memory, region(tensor), write, place)
            if write:
                self.arrays.forget(memory)

    def stream_access(
        self, stream: Stream, tensor: torch.Tensor, memory: Memory, write: bool, place: Place
    ) -> None:
        if tensor.is_nested:
            return
        self.order.stream_access(stream, memory, region(tensor), write, place)
        if memory.home and memory.home is not stream:
            self.watch_for_free(memory)
            if self.backward and self.backward.runs_on(stream):
                memory.recorded.add(stream)  # Autograd calls it itself.
        if memory.shared_in:
            self.shared.access(memory.shared_in, stream, region(tensor), write, place)
        self.allow_jottings(tensor, memory, stream)

    def read(self, tensor: torch.Tensor, place: Place) -> None:
        """The host takes the tensor's values without an operator."""
        memory = self.memory(tensor)
        if memory and memory.card is HOST:
            self.host_access(tensor, memory, False, place)
        elif memory and tensor.numel():
            stream = self.stream(memory.card)
            stream.tick += 1
            self.stream_access(stream, tensor, memory, False, place)
            self.host_wait(stream.clock())
