"""The rules on ordering: which accesses to a buffer are known to come before which.

Each stream counts its work and keeps a vector clock of what it has waited for. Nothing here looks at a device
or at the time, so the same program gets the same verdict on every run. Sites are opaque values.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from devsafe.sanitizer.rules._regions import Region, overlap

Place = Any
Clock = dict["Stream", int]
Work = tuple["Stream", int, Place]  # a kernel or a copy: its stream, its tick there, and its site
Part = Region | None  # None is all of a buffer, which is the usual case
# Bounds the memory that a long-lived buffer costs when it is written row by row.
REGIONS_KEPT = 4096


class Stream:
    __slots__ = ("collective", "device", "done", "freed", "name", "seen", "tick", "waits")

    def __init__(self, device: str = "", name: str = "", collective: bool = False) -> None:
        self.device, self.name = device, name
        self.collective = collective  # a process group's own, which keeps its tensors alive
        self.tick = 0  # work issued
        self.done = 0  # work that the host has waited for
        self.seen: Clock = {}  # other streams' work that this one has waited for
        self.waits: dict[
            Stream, tuple[int, Place]
        ] = {}  # the program's latest wait of this stream for each other
        self.freed: list[Buffer] = []  # back in this stream's pool, perhaps still in use

    def issue(self, site: Place) -> Work:
        self.tick += 1
        return self, self.tick, site

    def clock(self) -> Clock:
        """What an event recorded now would stand for."""
        return {**self.seen, self: self.tick}

    def wait(self, clock: Clock) -> None:
        for stream, tick in clock.items():
            if tick > self.seen.get(stream, 0):
                self.seen[stream] = tick


class Buffer:
    """One allocation. Nearly every operator makes one, so all begins as a default of the class."""

    created: Place = None
    home: Stream | None = None  # whose pool it returns to; None for host, borrowed and graphs' memory
    recorded: frozenset[Stream] = frozenset()  # by record_stream
    freed: Place = None  # known only of a buffer that someone has asked to be told of
    # The first stream to use it, and that one's latest read and write of all of it.
    user: Stream | None = None
    read: Work | None = None
    written: Work | None = None
    # The other accesses: for each stream, oldest first, by (is a write, part).
    others: dict[Stream, dict[tuple[bool, Part], Work]] | None = None
    has_rivals = False  # More than one stream has used it.

    def record(self, work: Work, part: Part, write: bool) -> None:
        stream = work[0]
        if self.user is None:
            self.user = stream
        elif self.user is not stream:
            self.has_rivals = True
        if part or self.user is not stream:
            if self.others is None:
                self.others = {}
            own = self.others.setdefault(stream, {})
            if own.pop((write, part), None) is None and len(own) >= REGIONS_KEPT:
                del own[next(iter(own))]
            own[write, part] = work
        elif write:
            self.written = work
        else:
            self.read = work


class Access(NamedTuple):
    stream: Stream
    write: bool
    tick: int
    site: Place


class Wait(NamedTuple):
    """A wait of the program's own that did not help. `flaw` completes "this wait"."""

    flaw: str
    site: Place


class Race(NamedTuple):
    """`site` needed `earlier` to be over. `stream` is None when the host acted."""

    rule: str
    earlier: Access
    site: Place
    stream: Stream | None = None
    write: bool = False
    wrong_wait: Wait | None = None
    reused: Place = None


class Order:
    def __init__(self, report: Callable[[Race], object]) -> None:
        self.report = report
        self.streams: dict[tuple[str, int], Stream] = {}
        self._last_wait: Wait | None = None
        self._issued_at_last_wait: Clock = {}

    def stream(self, device: str, number: int) -> Stream:
        if (device, number) not in self.streams:
            name = f"stream {number} of {device}" if number else f"the default stream of {device}"
            self.streams[device, number] = Stream(device, name)
        return self.streams[device, number]

    def collective_stream(self, device: str) -> Stream:
        stream = Stream(device, "a process group's own stream", collective=True)
        self.streams[device, -1 - len(self.streams)] = stream
        return stream

    def device_clock(self, device: str) -> Clock:
        """What a wait for the whole device stands for."""
        everything = Stream()
        for stream in self.streams.values():
            if stream.device == device:
                everything.wait(stream.clock())
        return everything.seen

    def host_wait(self, clock: Clock) -> None:
        for stream, tick in clock.items():
            if tick > stream.done:
                stream.done = tick

    def remember_wait(self, flaw: str, site: Place) -> None:
        """Keep the program's latest explicit wait, to show why it did not help the host."""
        self._last_wait = Wait(flaw, site)
        self._issued_at_last_wait = {stream: stream.tick for stream in self.streams.values()}

    def stream_check(self, stream: Stream, buffer: Buffer, part: Part, write: bool, site: Place) -> None:
        if earlier := conflict(buffer, part, write, stream):
            self.report(Race("stream-race", earlier, site, stream, write, _wrong_wait(stream, earlier)))

    def host_check(self, buffer: Buffer, part: Part, write: bool, site: Place) -> None:
        if earlier := conflict(buffer, part, write, None):
            self.host_race(earlier, write, site)

    def host_race(self, earlier: Access, write: bool, site: Place) -> None:
        has_waited_since = self._issued_at_last_wait.get(earlier.stream, 0) >= earlier.tick
        rule = "early-overwrite" if write else "unwaited-read"
        self.report(Race(rule, earlier, site, None, write, self._last_wait if has_waited_since else None))

    def free(self, buffer: Buffer, site: Place) -> None:
        """Freeing does no harm by itself: the verdict falls when the pool next hands out memory."""
        buffer.freed = site
        if buffer.home:
            buffer.home.freed.append(buffer)

    def reuse(self, stream: Stream, site: Place) -> None:
        """The stream's pool hands out memory, which may be any that was freed."""
        while stream.freed:
            buffer = stream.freed.pop()
            for earlier, _ in unordered(buffer, stream):
                user = earlier.stream
                if user.device == stream.device and not user.collective and user not in buffer.recorded:
                    self.report(Race("early-free", earlier, buffer.freed, stream, reused=site))
                    break


def _wrong_wait(stream: Stream, earlier: Access) -> Wait | None:
    tick, site = earlier.stream.waits.get(stream, (-1, None))
    if tick >= earlier.tick:
        return Wait(f"holds back {earlier.stream.name}, not {stream.name}", site)
    if earlier.stream in stream.waits:
        return Wait("covers only earlier work", stream.waits[earlier.stream][1])
    return None


def unordered(buffer: Buffer, actor: Stream | None) -> Iterator[tuple[Access, Part]]:
    """Accesses that may still be running when `actor`, a stream or the host, goes on."""

    def is_over(stream: Stream, tick: int) -> bool:
        return (
            stream is actor
            or tick <= stream.done
            or (actor is not None and tick <= actor.seen.get(stream, 0))
        )

    return accesses(buffer, is_over)


def accesses(
    buffer: Buffer, is_over: Callable[[Stream, int], bool] | None = None
) -> Iterator[tuple[Access, Part]]:
    of_all = [((write, None), work) for write, work in [(True, buffer.written), (False, buffer.read)] if work]
    groups: list[Iterable[tuple[tuple[bool, Part], Work]]] = [[entry] for entry in of_all]
    groups += [reversed(own.items()) for own in (buffer.others or {}).values()]
    for newest_first in groups:
        for (write, part), (stream, tick, site) in newest_first:
            if is_over and is_over(stream, tick):
                break
            yield Access(stream, write, tick, site), part


def conflict(buffer: Buffer, part: Part, write: bool, actor: Stream | None) -> Access | None:
    """The latest of them, since a wait must come after that one."""
    found = (
        earlier
        for earlier, other in unordered(buffer, actor)
        if (write or earlier.write) and overlap(part, other)
    )
    return max(found, key=lambda access: access.tick, default=None)
