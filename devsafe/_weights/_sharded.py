"""Writes the versions of a source that is sharded over several ranks.

A node is the ranks that share one shared-memory folder. Its first rank, the leader, owns the node's channel.
For each version the leader claims a slot, every rank writes its slices straight into that, the leaders pass
each other the slices that a node lacks, and only then do they announce it.
"""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from devsafe._core._backend import HOST
from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import copy_into
from devsafe._core.tensors._layout import Box, Extent, Layout, aligned
from devsafe._ipc import _regions, _system
from devsafe._ipc._regions import Region
from devsafe._weights._channel import RETIRED, Slot
from devsafe._weights._manifest import Manifest, refuse
from devsafe._weights._ranks import Ranks
from devsafe._weights._source import Source
from devsafe._weights._writer import Fill, Writer, next_version


class _Draft:
    """The version that is being written."""

    fill: Fill
    slot: Slot
    number: int  # the slot's, in a leader


class ShardedWriter:
    """Every rank of the source's mesh makes one, and calls `write` when the others do."""

    def __init__(self, name: str | None, source: Source) -> None:
        self._all = Ranks(_mesh_ranks(source))
        self._leaders: Ranks | None = None  # in a leader, if slices must cross between nodes
        self._writer: Writer | None = None  # in a leader
        self._slots: dict[str, Slot] = {}  # in the other ranks: the leader's, by name
        self._crossings: list[list[Extent]] = []  # for each node, what it sends to the others
        self._version = 0
        _system.after_fork(self._leave_to_parent)
        try:
            self._join(name, source)
        except BaseException:
            self.close()
            raise

    def _join(self, name: str | None, source: Source) -> None:
        ranks, own = self._all, source.manifest

        def introduce() -> tuple[str | None, str, bytes | None]:
            # The first rank's shards are never empty, so it sees every tie.
            return name, secrets.token_hex(8), own.encode() if ranks.index == 0 else None

        introductions = ranks.together(introduce)
        first_name, token, text = introductions[0]
        if len(names := {name for name, _, _ in introductions}) > 1:
            raise DevsafeError(f"The ranks call their publisher {names}. Give all one name, or none.")
        self.name = token if first_name is None else first_name
        source.manifest = manifest = Manifest.decode(text)
        leaders = self._find_leaders(token)
        self._leader = leaders[ranks.index]

        def own_boxes() -> dict[str, Box | None]:
            _require_same_layout(own, manifest)
            boxes = dict.fromkeys(manifest.homes.values())
            return boxes | {n: sharding.box(n) for n, sharding in source.shardings.items() if n in boxes}

        source.duties = self._divide(manifest, ranks.together(own_boxes), leaders)
        if self._leader == ranks.index and any(self._crossings):
            self._leaders = Ranks([ranks.ranks[index] for index in sorted(set(leaders))])

        def open_channel() -> None:
            if self._leader == ranks.index:
                self._writer = Writer(self.name, manifest)

        ranks.together(open_channel)

    def _find_leaders(self, token: str) -> list[int]:
        """Each rank's leader. Ranks are on one node if they see each other's files, whatever their host names."""
        with contextlib.ExitStack() as stack:

            def leave_mark() -> None:
                stack.callback(Region.create(token, 1).close)

            self._all.together(leave_mark)
            nodes = self._all.together(lambda: min(_regions.find(token)))
        return [nodes.index(node) for node in nodes]

    def _divide(
        self, manifest: Manifest, boxes: list[dict[str, Box | None]], leaders: list[int]
    ) -> dict[str, Box | None]:
        """This rank's duties, given the part of each tensor that each rank holds. Also plans the crossings."""
        nodes, duties = sorted(set(leaders)), {}
        self._crossings = [[] for _ in nodes]
        for name in boxes[0]:
            extent = manifest.extents[name]
            holders = defaultdict(list)
            for index, held in enumerate(boxes):
                holders[held[name]].append(index)
            if sum(extent.part(box).nbytes for box in holders) != extent.nbytes:
                raise DevsafeError(f"The ranks' shards of {name} do not make up one tensor. Shard it alike.")
            for box, indices in holders.items():
                writers = {leaders[index]: index for index in reversed(indices)}
                # Plain tensors, such as running statistics, may differ between ranks. The first rank's count.
                if box is None or len(writers) < len(nodes):
                    writers = {leaders[indices[0]]: indices[0]}
                    if len(nodes) > 1 and extent.part(box).nbytes:
                        self._crossings[nodes.index(leaders[indices[0]])].append(extent.part(box))
                if self._all.index in writers.values():
                    duties[name] = box
        return duties

    def write(self, prepare: Callable[[], Fill], version: int | None = None) -> int:
        draft = _Draft()
        try:
            claims = self._all.together(partial(self._claim, draft, prepare, version))
            versions = [number for number, _ in claims]
            if len(set(versions)) > 1:
                raise DevsafeError(f"The ranks asked for versions {versions}. Pass the same version= on all.")
            _, slot_name = claims[self._leader]
            extras = self._all.together(partial(self._fill, draft, slot_name))
            if any(self._crossings):
                self._all.together(partial(self._exchange, draft))
            # From here on some node may show this version, so its number is used.
            self._version = versions[0]
            self._all.together(partial(self._commit, draft, extras[0]))
        except BaseException:
            if self._writer:
                self._writer.recover()
            raise
        return self._version

    def _claim(
        self, draft: _Draft, prepare: Callable[[], Fill], version: int | None
    ) -> tuple[int, str | None]:
        """The version that this rank asks for and, in a leader, the name of the node's slot for it."""
        draft.fill = prepare()
        version = next_version(self._version, version)
        if self._writer is None:
            return version, None
        draft.number, draft.slot = self._writer.begin()
        # Its version reads 0, so readers leave it alone, and every rank can hold it while it writes.
        draft.slot.region.unlock()
        return version, draft.slot.region.name

    def _fill(self, draft: _Draft, slot_name: str) -> bytes | None:
        """Write this rank's slices. The first rank returns the extra state."""
        if self._writer is None:
            draft.slot = self._attach(slot_name)
        try:
            if not draft.slot.region.try_lock(exclusive=False) or draft.slot.words[RETIRED]:
                raise PeerGoneError("The first rank on this node has closed the publisher or died.")
            extra = draft.fill(draft.slot)
        finally:
            draft.slot.region.unlock()
        if self._all.index == 0:
            return extra
        return None

    def _commit(self, draft: _Draft, extra: bytes) -> None:
        if self._writer:
            self._writer.commit(draft.number, self._version, extra)

    def _attach(self, name: str) -> Slot:
        for retired in [known for known, slot in self._slots.items() if slot.words[RETIRED]]:
            self._slots.pop(retired).release_memory()
        if name not in self._slots:
            self._slots[name] = Slot(Region(name))
        return self._slots[name]

    def _exchange(self, draft: _Draft) -> None:
        """Pass slices between the nodes, through one bucket of host memory."""
        if self._leaders is None:
            return
        leaders, buffer = self._leaders, draft.slot.buffer
        try:
            bucket = torch.empty(_pump.CHUNK_BYTES, dtype=torch.uint8, device=HOST)
            for sender, extents in enumerate(self._crossings):
                pieces = [
                    piece
                    for extent in extents
                    for piece in _pump.pieces(extent.view(buffer), len(bucket) // extent.dtype.itemsize)
                ]
                start = total = 0
                for position, piece in enumerate(pieces):
                    total += aligned(piece.nbytes)
                    if total > len(bucket):
                        _broadcast(leaders, pieces[start:position], sender, bucket)
                        start, total = position, aligned(piece.nbytes)
                _broadcast(leaders, pieces[start:], sender, bucket)
        except BaseException:
            leaders.close()  # The other leaders must not wait for this one.
            raise

    def close(self) -> None:
        for ranks in filter(None, (self._all, self._leaders)):
            ranks.close()
        while self._slots:
            self._slots.popitem()[1].release_memory()
        if self._writer:
            self._writer.close()

    def _leave_to_parent(self) -> None:
        self._slots.clear()


def _broadcast(leaders: Ranks, pieces: list[Tensor], sender: int, bucket: Tensor) -> None:
    layout = Layout()
    places = [layout.add(piece.dtype, piece.shape).view(bucket) for piece in pieces]
    if leaders.index == sender:
        for place, piece in zip(places, pieces, strict=True):
            copy_into(place, piece)
    leaders.broadcast(bucket[: layout.nbytes], sender)
    if leaders.index != sender:
        for place, piece in zip(places, pieces, strict=True):
            copy_into(piece, place)


def _mesh_ranks(source: Source) -> list[int]:
    meshes = {sharding.mesh for sharding in source.shardings.values()}
    groups = [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    largest = max(groups, key=len)
    if torch.distributed.get_rank() not in largest or not all(group <= largest for group in groups):
        raise DevsafeError(
            f"The source's DTensors are on the ranks {groups}, and no one mesh holds all of those and this rank. "
            "Make a publisher for each mesh, on that mesh's ranks."
        )
    return sorted(largest)


def _require_same_layout(own: Manifest, first: Manifest) -> None:
    def outline(manifest: Manifest) -> set[tuple[object, ...]]:
        tensors = {(name, extent.dtype, extent.shape) for name, extent in manifest.extents.items()}
        return tensors | {(name,) for name in manifest.extras}

    refuse(
        "This rank's source and the first rank's differ in:",
        sorted({str(row[0]) for row in outline(own) ^ outline(first)}),
        "Every rank of the mesh must pass the same model and dtype=.",
    )
