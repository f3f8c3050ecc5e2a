"""The state of one process: its storages and streams, as the plain values that the rules take."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._checksums import Checksums
from devsafe.sanitizer.hooks._groups import Groups
from devsafe.sanitizer.hooks._ranks import Ranks
from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._findings import REFUSALS, Finding, Site
from devsafe.sanitizer.report._journal import Journal
from devsafe.sanitizer.report._sites import Place, here, site
from devsafe.sanitizer.rules._backward import Backward
from devsafe.sanitizer.rules._graphs import Graph, Pool
from devsafe.sanitizer.rules._order import Buffer, Clock, Order, Part, Stream, Work
from devsafe.sanitizer.rules._regions import Region
from devsafe.sanitizer.rules._shared import Shared

# A storage's Python object lives as long as the storage does, so what is known of it is kept there, by these names.
MEMORY = "_devsafe_memory"
_FREE_WATCH = "_devsafe_free_watch"
UNSEEN_READS = "any read of a download by compiled code, through the array that was taken"


@dataclass(frozen=True, eq=False)
class Card:
    name: str
    number: int
    # By torch's id: those that have been current since the journal was last changed.
    streams: dict[int, Stream]


HOST = Card("cpu", -1, {})


class Array(NamedTuple):
    """A NumPy array or the like, over host memory."""

    alive: Callable[[], object]  # gives None once it is gone
    taken: Place


class Memory(Buffer):
    """The buffer behind a storage. It is replaced when the storage is resized."""

    card: Card
    order: Order  # tells this check's from one that an earlier check has left on the storage
    origin: Place | None = None  # where its first ancestor on this device was created
    shared_in: Path | None = None  # where the processes that map it list their unfinished work
    emptied: Place | None = None  # by resize_(0)
    pool: "weakref.ref[Pool] | None" = None  # if it was allocated in a capture
    # The stream whose accesses need only be recorded, since nothing else has a stake in this memory.
    sole_user: Stream | None = None
    is_gradient = False  # Autograd calls record_stream for these itself.
    plain_array: Array | None = None  # the latest whose reads cannot be seen
    # A view that can be followed, until a read of a download is seen through it.
    unread_view: Array | None = None


def region(tensor: torch.Tensor) -> Region:
    return (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)  # type: ignore[return-value]


class _FreeWatch:
    def __init__(self, tracker: "Tracker", memory: Memory) -> None:
        self.tracker, self.memory = tracker, memory

    def __del__(self) -> None:
        # Any thread may get here at any moment, so this takes no lock.
        self.tracker.order.free(self.memory, here())
        if self.memory.shared_in:
            self.tracker.shared.leave(self.memory.shared_in)


class Tracker:
    """Callers hold `lock`."""

    def __init__(self, journal: Journal, on_new_card: Callable[[], None]) -> None:
        self.journal = journal
        self.on_new_card = on_new_card
        self.lock = threading.RLock()
        self.order = Order(lambda race: self.report(_wording.race(race)))
        self.checksums = Checksums(self.report)
        self.shared = Shared(self.report)
        self.ranks = Ranks(self.report)
        self.groups = Groups(self.order, self.report)
        self.cards: dict[torch.device, Card | None] = {}
        self.events: dict[int, dict[str, Any]] = {}
        self.backward: Backward | None = None
        self.capturing: list[Graph] = []
        self.pools: weakref.WeakValueDictionary[object, Pool] = weakref.WeakValueDictionary()  # by torch's id
        self.started_runtime: Place | None = None
        self.pickled: Site | None = None  # where a tensor on a GPU last was
        self.unshown: tuple[int, str, Finding] | None = None  # the latest error that counts only once shown
        self.forked: Place | None = None  # the parent's line, in a forked child
        # For each open block that asserts an error, what it has held back.
        self.asserted: list[list[Finding]] = []
        self._unseen: set[tuple[str, Place]] = set()

    def report(self, finding: Finding) -> bool:
        """False if the finding does not count, or not yet."""
        if self.asserted and finding.rule in REFUSALS and not self.journal.settings.keeps_asserted:
            self.asserted[-1].append(finding)
            return False
        return self.journal.add(finding)

    def cannot_see(self, what: str, place: Place) -> None:
        """Work has run whose reads and writes are not known."""
        if (what, place) not in self._unseen:
            self._unseen.add((what, place))
            self.journal.add_unseen(site(what, place))

    def can_see(self, what: str, place: Place) -> bool:
        """Take that back. False if it was not listed."""
        if (what, place) not in self._unseen:
            return False
        self._unseen.remove((what, place))
        self.journal.remove_unseen(site(what, place))
        return True

    def report_to(self, journal: Journal) -> None:
        self.journal = journal
        self._unseen.clear()
        for card in self.known_cards():
            card.streams.clear()  # so that the journal hears of the next use of a GPU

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

    def stream(self, card: Card) -> Stream:
        """The calling thread's current stream on that GPU."""
        number = _private.current_stream(card.number).stream_id
        stream = card.streams.get(number)
        if stream is None:
            stream = card.streams[number] = self.order.stream(card.name, number)
            self.journal.enrol_on_card()
        if self.backward and _private.in_backward():
            self.backward.notice(stream)
        return stream

    def memory(self, tensor: torch.Tensor, created: Place | None = None) -> Memory | None:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse and other opaque layouts.
            return None
        return self.memory_of(storage, created)

    def memory_of(self, storage: torch.UntypedStorage, created: Place | None = None) -> Memory | None:
        memory = storage.__dict__.get(MEMORY)
        if memory is None or memory.order is not self.order:
            device = storage.device
            card = self.cards.get(device) or self.card(device)
            if card is None:
                return None
            memory = self.adopt(storage, card, created)
        return memory

    def adopt(self, storage: torch.UntypedStorage, card: Card, created: Place | None) -> Memory:
        memory = storage.__dict__[MEMORY] = Memory()
        memory.card, memory.order, memory.created = card, self.order, created
        return memory

    def forget(self, storage: torch.UntypedStorage) -> object:
        """The storage has given its memory back. That counts as freed once the result is dropped."""
        del storage.__dict__[MEMORY]
        return storage.__dict__.pop(_FREE_WATCH, None)

    def watch_for_free(self, storage: torch.UntypedStorage, memory: Memory) -> None:
        """Only a buffer that others use matters once it is gone, so only such a one pays for a finalizer."""
        watch = storage.__dict__.get(_FREE_WATCH)
        if watch is None or watch.memory is not memory:
            storage.__dict__[_FREE_WATCH] = _FreeWatch(self, memory)

    def allocate(self, memory: Memory, stream: Stream, place: Place) -> None:
        """The memory was handed out while `stream` was current."""
        if self.capturing and (graph := self.capture_on(stream)):
            memory.pool = weakref.ref(graph.pool)
            return
        memory.home = stream
        if stream.freed:
            self.order.reuse(stream, place)
        if self.backward:
            memory.is_gradient = self.backward.runs_on(stream)

    def capture_on(self, stream: Stream) -> Graph | None:
        return next((graph for graph in self.capturing if graph.captures(stream)), None)

    def access(
        self, work: Work, storage: torch.UntypedStorage | None, memory: Memory, part: Part, write: bool
    ) -> None:
        """Record that `work` reads or writes that part. A replay has no `storage` to give."""
        stream, _, place = work
        buffer: Buffer = memory
        graph = self.capture_on(stream) if self.capturing else None
        if graph:
            buffer = graph.stand_in(memory)
        elif memory.shared_in:
            self.shared.access(memory.shared_in, stream, part, write, place)
        buffer.record(work, part, write)
        if buffer.has_rivals:
            self.order.stream_check(stream, buffer, part, write, place)
        is_at_home = not graph and (memory.home is stream or memory.home is None)
        memory.sole_user = stream if is_at_home and not (memory.has_rivals or memory.shared_in) else None
        if is_at_home:
            return
        if memory.is_gradient and self.backward and self.backward.runs_on(stream):
            memory.recorded |= {stream}
        # A storage that cannot be resized has only borrowed a GPU's memory, as vLLM's weak references do.
        if storage is not None and (memory.home or (graph and (memory.card is HOST or storage.resizable()))):
            self.watch_for_free(storage, memory)

    def host_access(self, memory: Memory, part: Part, write: bool, place: Place) -> None:
        if memory.user:
            self.order.host_check(memory, part, write, place)
            if write:
                self.checksums.forget(memory)

    def host_wait(self, clock: Clock) -> None:
        self.order.host_wait(clock)
        self.checksums.check_finished()
        self.shared.drop_finished()
