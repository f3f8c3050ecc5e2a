"""What a CUDA graph holds: the addresses that its captured work uses, and a pool for what that work allocates."""

from collections.abc import Iterator

from devsafe.sanitizer.rules._order import Buffer, Part, Place, Stream, accesses


class Pool:
    """It lives as long as a graph that uses it. Until then, memory that is freed in it stays the graphs'."""

    def __init__(self) -> None:
        self.joined: list[Pool] = []  # those of later graphs, which torch has put in this one


class Graph:
    def __init__(self, stream: Stream, began: Place) -> None:
        stream.tick += 1
        self.stream, self.pool, self.began = stream, Pool(), began
        self._start = stream.tick
        # Captured work does not run, so it is recorded on a stand-in for each buffer.
        self.stand_ins: dict[Buffer, Buffer] = {}

    def share(self, pool: Pool) -> None:
        if pool is not self.pool:
            pool.joined.append(self.pool)
            self.pool = pool

    def captures(self, stream: Stream) -> bool:
        """Another stream joins a capture by waiting for it."""
        return stream is self.stream or stream.seen.get(self.stream, 0) >= self._start

    def stand_in(self, buffer: Buffer) -> Buffer:
        if buffer not in self.stand_ins:
            self.stand_ins[buffer] = Buffer()
        return self.stand_ins[buffer]

    def uses(self, buffer: Buffer) -> Iterator[tuple[Part, bool, Place]]:
        """Each part of the buffer that a replay touches, whether it is written, and the line that was captured."""
        for access, part in accesses(self.stand_ins[buffer]):
            yield part, access.write, access.site
