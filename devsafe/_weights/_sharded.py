"""Writes the versions of a source that is sharded over several ranks.

A node is the ranks that share one shared-memory folder. Its first rank, the leader, owns the node's channel.
For each version the leader claims a slot, every rank writes its slices straight into that, the leaders pass
each other the slices that a node lacks, and only then do they announce it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import copy_into
from devsafe._core.tensors._layout import Box, Extent
from devsafe._ipc import _regions, _system
from devsafe._ipc._regions import Region
from devsafe._weights._channel import RETIRED, Slot
from devsafe._weights._manifest import Manifest, refuse
from devsafe._weights._ranks import Ranks, mesh_ranks
from devsafe._weights._source import Source
from devsafe._weights._writer import Fill, Writer, next_version


class ShardedWriter:
    """Every rank of the source's mesh makes one, and calls `write` when the others do."""

    def __init__(self, name: str | None, source: Source) -> None:
        self._all = Ranks(mesh_ranks(source.shardings.values()))
        self._leaders: Ranks | None = None  # in a leader, if slices must cross between nodes
        self._writer: Writer | None = None  # in a leader
        self._slots: dict[str, Slot] = {}  # in the other ranks: the leader's, by name
        self._crossings: list[tuple[int, Extent]] = []  # what must cross, and from which node
        self.version = 0
        _system.after_fork(self._forget_slots)
        try:
            self._join(name, source)
        except BaseException:
            self.close()
            raise

    def _join(self, name: str | None, source: Source) -> None:
        ranks, own = self._all, source.manifest
        names = set(ranks.together(lambda: name))
        if len(names) > 1:
            raise DevsafeError(f"The ranks call their publisher {names}. Give all one name, or none.")
        # The first rank's shards are never empty, so it sees every tie.
        source.manifest = ranks.from_first(own)
        self.name = source.manifest.run_id if name is None else name
        leaders = self._find_leaders(f"@node-{source.manifest.run_id}-")
        self._leader = leaders[ranks.index]
        boxes = ranks.together(partial(_own_boxes, source, own))
        source.own_parts = self._divide(source.manifest, boxes, leaders)
        if self._leader == ranks.index and self._crossings:
            self._leaders = Ranks([ranks.ranks[index] for index in sorted(set(leaders))])

        def open_channel() -> None:
            if self._leader == ranks.index:
                self._writer = Writer(self.name, source.manifest)

        ranks.together(open_channel)

    def _find_leaders(self, stem: str) -> list[int]:
        """Each rank's leader. Ranks are on one node if they see each other's files, whatever their host names."""
        with contextlib.ExitStack() as stack:

            def leave_mark() -> None:
                stack.callback(Region.create(stem, 1).close)

            self._all.together(leave_mark)
            nodes = self._all.together(lambda: min(_regions.find(stem)))
        return [nodes.index(node) for node in nodes]

    def _divide(
        self, manifest: Manifest, boxes: list[dict[str, Box | None]], leaders: list[int]
    ) -> dict[str, Box | None]:
        """What this rank writes, given the part of each tensor that each rank holds. Also plans the crossings."""
        nodes, own_parts = sorted(set(leaders)), {}
        for name in boxes[0]:
            extent = manifest.extents[name]
            holders = defaultdict(list)
            for index, held in enumerate(boxes):
                holders[held[name]].append(index)
            if sum(extent.part(box).nbytes for box in holders) != extent.nbytes:
                raise DevsafeError(f"The ranks' shards of {name} do not make up one tensor. Shard it alike.")
            for box, indices in holders.items():
                writers = list({leaders[index]: index for index in reversed(indices)}.values())
                # Plain tensors, such as running statistics, may differ between ranks. The first rank's count.
                if box is None or len(writers) < len(nodes):
                    writers = indices[:1]
                    if len(nodes) > 1 and extent.part(box).nbytes:
                        self._crossings.append((nodes.index(leaders[indices[0]]), extent.part(box)))
                if self._all.index in writers:
                    own_parts[name] = box
        return own_parts

    def write(self, prepare: Callable[[], Fill], version: int | None = None) -> int:
        fills: list[Fill] = []

        def get_ready() -> int:
            fills.append(prepare())
            return next_version(self.version, version)

        versions = set(self._all.together(get_ready))
        if len(versions) > 1:
            raise DevsafeError(f"The ranks asked for versions {versions}. Pass the same version= on all.")
        try:
            slot_names = self._all.together(self._begin)
            extras = self._all.together(partial(self._fill, fills[0], slot_names[self._leader]))
            if self._crossings:
                self._all.together(self._exchange)
            # From here on some node may show this version, so its number is used.
            self.version = versions.pop()
            self._all.together(partial(self._commit, extras[0]))
        except BaseException:
            if self._leaders and self._all.is_closed:
                self._leaders.close()  # One that has not heard of the loss yet may be waiting in the exchange.
            if self._writer:
                self._writer.recover()
            raise
        return self.version

    def _begin(self) -> str | None:
        """In a leader, the name of the node's slot for the next version."""
        if self._writer is None:
            return None
        region = self._writer.begin().region
        # Its version reads 0, so readers leave it alone, and every rank can hold it while it writes.
        region.unlock()
        return region.name

    def _fill(self, fill: Fill, slot_name: str) -> bytes | None:
        """Write this rank's slices. The first rank returns the extra state."""
        slot = self._writer.draft if self._writer else self._attach(slot_name)
        try:
            if not slot.region.try_lock(exclusive=False) or slot.words[RETIRED]:
                raise PeerGoneError("The first rank on this node has closed the publisher or died.")
            extra = fill(slot)
        finally:
            slot.region.unlock()
        return extra if self._all.index == 0 else None

    def _commit(self, extra: bytes) -> None:
        if self._writer:
            self._writer.commit(self.version, extra)

    def _attach(self, name: str) -> Slot:
        self._slots = {known: slot for known, slot in self._slots.items() if not slot.words[RETIRED]}
        if name not in self._slots:
            self._slots[name] = Slot(Region(name))
        return self._slots[name]

    def _exchange(self) -> None:
        """Pass slices between the nodes, from one's slot straight into the others'."""
        if self._leaders is None or self._writer is None:
            return
        try:
            for sender, extent in self._crossings:
                limit = _pump.CHUNK_BYTES // extent.dtype.itemsize
                for piece in _pump.pieces(extent.view(self._writer.draft.buffer), limit):
                    dense = piece.contiguous()
                    self._leaders.broadcast(dense.view(-1).view(torch.uint8), sender)
                    if dense is not piece:
                        copy_into(piece, dense)
        except BaseException:
            self._leaders.close()  # The other leaders must not wait for this one.
            raise

    def close(self, *, finished: bool = False) -> None:
        finished = finished and not self._all.is_closed  # Losing a rank is a death, however the others end.
        for ranks in filter(None, (self._all, self._leaders)):
            ranks.close()
        self._forget_slots()
        if self._writer:
            self._writer.close(finished=finished)

    def _forget_slots(self) -> None:
        self._slots.clear()


def _own_boxes(source: Source, own: Manifest) -> dict[str, Box | None]:
    """The part of each tensor that this rank holds, given how it would have laid out the source itself."""
    refuse(
        "This rank's source and the first rank's differ in:",
        sorted({row[0] for row in _outline(own) ^ _outline(source.manifest)}),
        "Every rank of the mesh must pass the same model and dtype=.",
    )
    boxes = dict.fromkeys(source.manifest.homes.values())
    return boxes | {name: sharding.box(name) for name, sharding in source.shardings.items() if name in boxes}


def _outline(manifest: Manifest) -> set[tuple]:
    tensors = {(name, extent.dtype, extent.shape) for name, extent in manifest.extents.items()}
    return tensors | set(zip(manifest.extras))
