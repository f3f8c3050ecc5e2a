"""When a non-blocking copy lands: only once something has waited for it.

Kernels run at once, so only copies are queued. Order is kept with vector clocks: a stream's clock says how far
into each stream's copies it is known to be.
"""

import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Stream = tuple[int, int]  # device index, stream id
Clock = dict[Stream, int]

# A real queue is finite too. Without a bound, a program that never waits would hold every buffer for ever.
QUEUE_DEPTH = 4096


@dataclass(eq=False)
class Copy:
    stream: Stream
    clock: Clock
    source: int
    target: int
    land: Callable[[], object]

    def within(self, clock: Clock) -> bool:
        return self.clock[self.stream] <= clock.get(self.stream, 0)


class Timeline:
    def __init__(self, late: float, seed: int) -> None:
        self.lock = threading.RLock()
        self._late, self._random = late, random.Random(seed)
        self._clocks: defaultdict[Stream, Clock] = defaultdict(dict)
        self._queue: list[Copy] = []
        self._polled: set[Copy] = set()

    def now(self, stream: Stream) -> Clock:
        with self.lock:
            return dict(self._clocks.get(stream, {}))

    def device_now(self, index: int) -> Clock:
        with self.lock:
            return _merged(clock for stream, clock in self._clocks.items() if stream[0] == index)

    def follow(self, stream: Stream, clock: Clock) -> None:
        """Order `stream`'s later work after `clock`. The host does not wait."""
        with self.lock:
            self._clocks[stream] = _merged([self._clocks[stream], clock])

    def enqueue(self, stream: Stream, source: int, target: int, land: Callable[[], object]) -> None:
        """Queue a copy between two buffers, which are known here only by number."""
        with self.lock:
            self._clocks[stream][stream] = self._clocks[stream].get(stream, 0) + 1
            self._queue.append(Copy(stream, self.now(stream), source, target, land))
            if self._random.random() >= self._late:
                self.touch(stream, target)
            if len(self._queue) > QUEUE_DEPTH:
                self._land(self._queue[: QUEUE_DEPTH // 4])

    def wait(self, clock: Clock) -> None:
        with self.lock:
            self._land([copy for copy in self._queue if copy.within(clock)])

    def poll(self, clock: Clock) -> bool:
        """Say no the first time that a copy is asked about, and finish it the second, so that polling ends."""
        with self.lock:
            unfinished = {copy for copy in self._queue if copy.within(clock)}
            if unfinished and not unfinished & self._polled:
                self._polled |= unfinished
                return False
            self.wait(clock)
            return True

    def touch(self, stream: Stream, buffer: int) -> bool:
        """Land what a kernel on `stream` must find in `buffer`, and no more. Say whether a copy into it remains."""
        with self.lock:
            clock, needed, due = self._clocks[stream], {buffer}, []
            for copy in reversed(self._queue):
                if copy.within(clock) and (copy.target in needed or copy.source in needed):
                    needed |= {copy.source, copy.target}
                    due.append(copy)
            self._land(due[::-1])
            return any(copy.target == buffer for copy in self._queue)

    def _land(self, copies: list[Copy]) -> None:
        for copy in copies:
            if copy in self._queue:  # landing frees buffers, and a finalizer may have waited meanwhile
                copy.land()
                self._queue.remove(copy)
                self._polled.discard(copy)


def _merged(clocks: Iterable[Clock]) -> Clock:
    merged: Clock = {}
    for clock in clocks:
        for stream, count in clock.items():
            merged[stream] = max(count, merged.get(stream, 0))
    return merged
