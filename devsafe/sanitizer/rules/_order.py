"""The rules on ordering: which accesses to a buffer are known to come before which.

Each stream counts its work and keeps a vector clock of what it has waited for. Nothing here looks at a device
or at the time, so the same program gets the same verdict on every run. Sites are opaque values.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from devsafe.sanitizer.rules._regions import Region, overlap

Place = Any
Clock = dict["Stream", int]
Work = tuple[int, Place]  # its tick on its stream, and its site
# Bounds the memory that a long-lived buffer costs when it is written row by row.
REGIONS_KEPT = 4096


class Stream:
    __slots__ = ("collective", "device", "done", "freed", "name", "seen", "tick")

    def __init__(self, device: str = "", name: str = "", collective: bool = False) -> None:
        self.device, self.name = device, name
        self.collective = collective  # a process group's own, which keeps its tensors alive
        self.tick = 0  # work issued
        self.done = 0  # work that the host has waited for
        self.seen: Clock = {}  # other streams' work that this one has waited for
        self.freed: list[tuple[Buffer, Place]] = []  # back in this stream's pool, perhaps still in use

    def clock(self) -> Clock:
        """What an event recorded now would stand for."""
        return {**self.seen, self: self.tick}

    def wait(self, clock: Clock) -> None:
        for stream, tick in clock.items():
            if tick > self.seen.get(stream, 0):
                self.seen[stream] = tick


class Buffer:
    """One allocation. `home` is the stream whose pool it returns to: None for host and borrowed memory."""

    def __init__(self, created: Place = None, home: Stream | None = None) -> None:
        self.created = self.origin = created
        self.home = home
        self.recorded: set[Stream] = set()  # by record_stream
        # For each stream, oldest first, by (is a write, region).
        self.accesses: dict[Stream, dict[tuple[bool, Region], Work]] = {}

    def record(self, stream: Stream, region: Region, write: bool, work: Work) -> None:
        own = self.accesses.setdefault(stream, {})
        if own.pop((write, region), None) is None and len(own) >= REGIONS_KEPT:
            del own[next(iter(own))]
        own[write, region] = work


class Access(NamedTuple):
    stream: Stream
    write: bool
    tick: int
    site: Place


class Wait(NamedTuple):
    covers: str
    site: Place
    issued: Clock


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
        self.last_wait: Wait | None = None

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

    def remember_wait(self, covers: str, site: Place) -> None:
        """Keep the program's latest explicit wait, to show why it did not help."""
        self.last_wait = Wait(covers, site, {stream: stream.tick for stream in self.streams.values()})

    def stream_access(self, stream: Stream, buffer: Buffer, region: Region, write: bool, site: Place) -> None:
        """The stream's latest piece of work reads or writes the region."""
        buffer.record(stream, region, write, (stream.tick, site))
        if len(buffer.accesses) > 1:
            self.stream_check(stream, buffer, region, write, site)

    def stream_check(self, stream: Stream, buffer: Buffer, region: Region, write: bool, site: Place) -> None:
        if earlier := next(_conflicts(buffer, region, write, stream), None):
            self.report(Race("stream-race", earlier, site, stream, write))

    def host_access(self, buffer: Buffer, region: Region, write: bool, site: Place) -> None:
        if earlier := next(_conflicts(buffer, region, write, None), None):
            wait = self.last_wait
            if wait and wait.issued.get(earlier.stream, 0) < earlier.tick:
                wait = None
            rule = "early-overwrite" if write else "unwaited-read"
            self.report(Race(rule, earlier, site, None, write, wait))

    def free(self, buffer: Buffer, site: Place) -> None:
        """Freeing does no harm by itself: the verdict falls when the pool next hands out memory."""
        if buffer.home:
            buffer.home.freed.append((buffer, site))

    def allocate(self, stream: Stream, site: Place) -> None:
        while stream.freed:
            buffer, freed_at = stream.freed.pop()
            for earlier, _ in unordered(buffer, stream):
                user = earlier.stream
                if user.device == stream.device and not user.collective and user not in buffer.recorded:
                    self.report(Race("early-free", earlier, freed_at, stream, reused=site))
                    break


def unordered(buffer: Buffer, actor: Stream | None) -> Iterator[tuple[Access, Region]]:
    """Accesses that may still be running when `actor`, a stream or the host, goes on. Newest first."""
    for stream, accesses in buffer.accesses.items():
        if stream is actor:
            continue
        over = max(stream.done, actor.seen.get(stream, 0) if actor else 0)
        for (write, region), (tick, site) in reversed(accesses.items()):
            if tick <= over:
                break
            yield Access(stream, write, tick, site), region


def _conflicts(buffer: Buffer, region: Region, write: bool, actor: Stream | None) -> Iterator[Access]:
    for earlier, other in unordered(buffer, actor):
        if (write or earlier.write) and overlap(region, other):
            yield earlier
