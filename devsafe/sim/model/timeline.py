"""When a non-blocking copy or a collective lands: only once something has waited for it.

Order is kept with vector clocks: a stream's clock says how far into each stream's work it is known to be.
Kernels are not queued here. native/backlog.h reorders them, by the same clocks.
"""

import heapq
import itertools
import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

Stream = tuple[int, int]  # device index, stream id
Clock = dict[Stream, int]

EVERY_STREAM = 2**32 - 1  # an id that stands for all the streams of its device
# A real queue is finite too. Without a bound, a program that never waits would hold every buffer for ever.
QUEUE_DEPTH = 4096


class Arrival(Protocol):
    """Data that other processes have yet to send."""

    def has_arrived(self) -> bool: ...

    def wait(self) -> None: ...


@dataclass(eq=False)
class Copy:
    stream: Stream
    tick: int
    source: int
    target: int
    land: Callable[[], object]
    needs: Arrival | None = None

    def within(self, clock: Clock) -> bool:
        return self.tick <= clock.get(self.stream, 0)


class Timeline:
    def __init__(self, late: float, seed: int, tick: Callable[[], int] | None = None) -> None:
        """`tick` gives a number above that of all the work launched so far."""
        self.lock = threading.Condition(threading.RLock())  # whoever waits for an arrival lets go of it
        self.tick = tick or itertools.count(1).__next__
        self._late, self._random = late, random.Random(seed)
        self._followed: defaultdict[Stream, Clock] = defaultdict(dict)
        self._queue: dict[Copy, None] = {}  # oldest first
        self._by_buffer: dict[int, set[Copy]] = {}
        self._polled: set[Copy] = set()

    def now(self, stream: Stream) -> Clock:
        with self.lock:
            return {**self._followed[stream], stream: self.tick()}

    def device_now(self, index: int) -> Clock:
        with self.lock:
            streams = [stream for stream in self._followed if stream[0] == index]
            return _merged(self.now(stream) for stream in [*streams, (index, EVERY_STREAM)])

    def follow(self, stream: Stream, clock: Clock) -> None:
        """Order `stream`'s later work after `clock`. The host does not wait."""
        with self.lock:
            self._followed[stream] = _merged([self._followed[stream], clock])

    def enqueue(self, stream: Stream, source: int, target: int, land: Callable[[], object]) -> None:
        """Queue a copy between two buffers, which are known here only by number. A seeded share lands at once."""
        with self.lock:
            self.hold(stream, source, target, land)
            if self._random.random() >= self._late:
                self.touch(stream, target)

    def hold(
        self,
        stream: Stream,
        source: int,
        target: int,
        land: Callable[[], object],
        needs: Arrival | None = None,
    ) -> None:
        """Queue a copy that is always late."""
        with self.lock:
            copy = Copy(stream, self.now(stream)[stream], source, target, land, needs)
            self._queue[copy] = None
            for buffer in (source, target):
                self._by_buffer.setdefault(buffer, set()).add(copy)
            if len(self._queue) > QUEUE_DEPTH:
                self._land(list(self._queue)[: QUEUE_DEPTH // 4])

    def wait(self, clock: Clock) -> None:
        with self.lock:
            self._land(self._within(clock))

    def poll(self, clock: Clock) -> bool:
        """Say no the first time that a copy is asked about, and yes the second, so that polling ends."""
        with self.lock:
            unfinished = set(self._within(clock))
            if unfinished and not unfinished & self._polled:
                self._polled |= unfinished
                return False
            return all(copy.needs.has_arrived() for copy in unfinished if copy.needs)

    def touch(self, stream: Stream, buffer: int) -> bool:
        """Land what a kernel on `stream` must find in `buffer`, and no more. Say whether a copy still needs it."""
        with self.lock:
            self._land(self._leading_to(buffer, self.now(stream)))
            return buffer in self._by_buffer

    def land_into(self, buffer: int, clock: Clock) -> None:
        with self.lock:
            self._land(self._leading_to(buffer, clock))

    def _within(self, clock: Clock) -> list[Copy]:
        latest = max(clock.values(), default=0)
        early = itertools.takewhile(lambda copy: copy.tick <= latest, self._queue)
        return [copy for copy in early if copy.within(clock)]

    def _leading_to(self, buffer: int, clock: Clock) -> list[Copy]:
        """The copies that use the buffer, and before each of them those that use either of its buffers."""
        seen = {buffer}
        due = {copy for copy in self._by_buffer.get(buffer, ()) if copy.within(clock)}
        waiting = [(-copy.tick, copy) for copy in due]
        heapq.heapify(waiting)
        while waiting:  # latest first, so that each buffer is reached from the last copy that needs it
            _, copy = heapq.heappop(waiting)
            for other in {copy.source, copy.target} - seen:
                seen.add(other)
                for earlier in self._by_buffer[other] - due:
                    if earlier.tick < copy.tick and earlier.within(clock):
                        due.add(earlier)
                        heapq.heappush(waiting, (-earlier.tick, earlier))
        return sorted(due, key=lambda copy: copy.tick)

    def _land(self, copies: list[Copy]) -> None:
        for copy in copies:
            if copy.needs:
                copy.needs.wait()
            if copy in self._queue:  # another thread, or a finalizer, may have landed it meanwhile
                del self._queue[copy]
                self._polled.discard(copy)
                for buffer in {copy.source, copy.target}:
                    self._by_buffer[buffer].remove(copy)
                    if not self._by_buffer[buffer]:
                        del self._by_buffer[buffer]
                copy.land()


def _merged(clocks: Iterable[Clock]) -> Clock:
    merged: Clock = {}
    for clock in clocks:
        for stream, count in clock.items():
            merged[stream] = max(count, merged.get(stream, 0))
    return merged
