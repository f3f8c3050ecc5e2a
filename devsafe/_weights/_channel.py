"""Hands whole versions from one writer to any number of readers, none of which it ever waits for."""

# The head region holds the manifest, the latest version and the number of its slot. The writer's lock on
# the head says that it lives. A slot is a region that holds one version, in one of these states:
#
#   free      not the latest, and unlocked. Its old version can still be read until it is reused.
#   writing   locked exclusively. Its version reads 0 from before the first write until the last has landed.
#   latest    whole, and named by the head.
#   pinned    whole, and under a shared lock from each reader that is copying it or pointing at it.
#
# The writer locks a free slot, or makes one if all are pinned; fills it; unlocks it; names it in the head;
# and wakes the readers. It reuses the latest only if that is unpinned and no memory is left for another.
# A reader pins the slot that the head names, and then trusts the slot's own version, not the head's. If it
# is too late for the lock, the head has moved or is about to. The lock calls also order the memory accesses.
#
# A generator shows its layout only as it is read. Its first version goes into a slot that grows, and the manifest
# and the second slot follow. Readers cannot join until then.
#
# No lock is ever waited for, and the kernel releases those of the dead. So a stopped reader costs one slot,
# a killed reader nothing, and a killed writer leaves at worst a slot that reads 0. A head's name is never
# reused, so a reader cannot mistake a restarted writer's versions for those of its own.
#
# When the writer ends, the files lose their names, and a reader has only what it has open: the head and the
# first two slots. If one still needs a last version that is anywhere else, a copy is appended to the head's file first.

import ast
import contextlib
import hashlib
import math
import operator
import re
import time
from array import array
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from devsafe._core._errors import DevsafeError, PeerGoneError, SharedMemoryError
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import memory_of
from devsafe._core.tensors._layout import Extent, aligned
from devsafe._ipc import _handles, _regions
from devsafe._ipc._cards import SendersCard
from devsafe._ipc._regions import Region
from devsafe._weights import _roster
from devsafe._weights._manifest import Manifest
from devsafe._weights._registration import Registration

THIS_FORMAT = 3
FIRST_SLOTS = (1, 2)
# Every region begins with 64-bit words. LENGTH bytes follow: a head's manifest, or a slot's body.
HEADER = 64
VERSION, LENGTH = 0, 1
# A head's other words: the latest slot, the format once readers may join, where in the file the last version has
# been appended, whether the writer has ended by close(), and when and how quickly the latest version was written.
SLOT, FORMAT, APPENDED, CLOSED, PUBLISHED_AT, DURATION = 2, 3, 4, 5, 6, 7
# A slot's: the length of the extra state after its body, and whether it is gone.
EXTRA, RETIRED = 2, 3
# On a GPU, a version's bytes follow a stamp, which shows whether a dead writer's memory can still be read.
STAMP, STAMP_BYTES = 0xA5, 256


class Head:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.words = memoryview(region.memory)[:HEADER].cast("Q")
        self.slots: dict[int, Slot] = {}  # those that this process has open, by their numbers

    @cached_property
    def manifest(self) -> Manifest:
        """The writer sets its own, since a first generator has yet to fill it in."""
        return Manifest.decode(self.region.read(HEADER, self.words[LENGTH]))

    def attach_slots(self) -> None:
        """Open the slots that have been made since."""
        for number in set(map(int, self.region.parts())) - self.slots.keys():
            with contextlib.suppress(PeerGoneError):
                self.slots[number] = Slot(Region(f"{self.region.name}.{number}"), self.manifest.card)


class Slot:
    """One version, `start` bytes into `region`. Its body is the tensors' bytes, or a handle to them on `card`."""

    def __init__(self, region: Region, card: SendersCard | None = None, start: int = 0) -> None:
        self.region, self.card, self.body = region, card, start + HEADER
        self.words = memoryview(region.memory)[start : self.body].cast("Q")
        self.on_card: Tensor | None = None  # the stamp and the bytes, once opened
        self._buffer: Tensor | None = None
        self._extra: bytes | None = b""  # what this process has written last
        self._registration = Registration(region, self.body)

    @property
    def version(self) -> int:
        return self.words[VERSION]

    @property
    def buffer(self) -> Tensor:
        """The tensors' bytes. The slot must be locked."""
        if self._buffer is None:
            self._buffer = self._open()
        return self._buffer

    def _open(self) -> Tensor:
        body = self.region.bytes[self.body : self.body + self.words[LENGTH]]
        if self.card is None:
            return body
        if self.on_card is None:
            handle = ast.literal_eval(bytes(memory_of(body)).decode())
            self.on_card = _handles.open_buffer(handle, self.card)
        return self.on_card[STAMP_BYTES:]

    def grow(self, nbytes: int) -> None:
        """Lengthen a body on the host that no reader has seen."""
        self.region.grow(self.body + nbytes)
        self.words[LENGTH], self._buffer = nbytes, None

    def read_extra(self) -> bytes:
        return self.region.read(self.body + self.words[LENGTH], self.words[EXTRA])

    def write_extra(self, extra: bytes) -> None:
        if extra != self._extra:  # A module's metadata seldom changes, and writing it costs a system call.
            self._extra = None
            self.region.write(self.body + self.words[LENGTH], extra)
            self._extra = extra
        self.words[EXTRA] = len(extra)

    def register(self, card: torch.device | None, extents: list[Extent]) -> None:
        """Let `card` reach these parts of the body directly, if the driver will."""
        if card is not None:
            self._registration.cover(card, extents)

    def retire(self) -> None:
        """Free the slot's memory in every process. It must be locked exclusively."""
        self.words[VERSION], self.words[RETIRED] = 0, True
        self.release_memory()
        self.region.discard()
        self.region.close()

    def release_memory(self) -> None:
        self._registration.release()
        self.on_card = self._buffer = None


def finalize_channel(head: Head) -> None:
    """Free what an ended writer's readers cannot need, and put its last version where they all reach it.

    Several processes may do this at once, since they write the same bytes.
    """
    held = {subscriber.version for subscriber in _roster.living(head.manifest.run_id)}
    number = head.words[SLOT]
    is_awaited = bool(held - {head.words[VERSION]})
    for other, slot in head.slots.items():
        if other == number:
            is_needed = is_awaited or slot.card is None
        else:
            # Its readers may still verify it, if a new writer has room to spare beside it.
            has_room = _regions.free_bytes() >= 3 * len(slot.region.memory)
            is_needed = slot.version in held and slot.card is None and has_room
        if not is_needed:
            _retire_if_unpinned(slot)
    latest = head.slots.get(number)
    if latest and not head.words[APPENDED]:
        if latest.card is None:
            must_move = is_awaited and number not in FIRST_SLOTS
        else:
            must_move = head.region.owner_alive()  # Only a living writer's GPU can be read.
        if must_move:
            _move_to_head(head, latest)
    _roster.remove(head.manifest.run_id)


def _move_to_head(head: Head, slot: Slot) -> None:
    # With no room for the copy, each reader that lacks the version raises.
    with contextlib.suppress(SharedMemoryError):
        if slot.region.try_lock(exclusive=False) and slot.version:
            _append(head, slot)
            slot.region.unlock()
            _retire_if_unpinned(slot)


def _retire_if_unpinned(slot: Slot) -> None:
    if slot.region.try_lock(exclusive=True):
        slot.retire()


def _append(head: Head, slot: Slot) -> None:
    start, extra = aligned(HEADER + head.words[LENGTH]), slot.read_extra()
    _regions.require(len(slot.buffer) + len(extra) + start)
    header = array("Q", slot.words)
    header[LENGTH] = len(slot.buffer)
    head.region.write(start, header.tobytes())
    end = start + HEADER
    for piece in slot.buffer.split(_pump.CHUNK_BYTES):
        on_host = piece.cpu()
        head.region.write(end, memory_of(on_host))
        end += len(piece)
    head.region.write(end, extra)
    head.words[APPENDED] = start


def remove_dead_publishers() -> None:
    """Finalize the channels of the writers that were killed, and remove their files."""
    for name in _regions.find("", alive=False):
        with contextlib.suppress(DevsafeError), contextlib.closing(Region(name)) as region:
            if head := head_in(region):
                head.attach_slots()
                finalize_channel(head)
    _regions.sweep()


def head_in(region: Region) -> Head | None:
    """None if the region is something else, or its writer has not finished starting."""
    if len(region.memory) >= HEADER and Head(region).words[FORMAT] == THIS_FORMAT:
        return Head(region)
    return None


def stem_of(name: str) -> str:
    """How the files of the publishers called `name` begin."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"A name must be a non-empty string, not {name!r}.")
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name)[:32]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:12]}-"


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}.")
    return time.monotonic() + timeout


def whole_number(version: Any, argument: str) -> int:
    """A version that a user has given, perhaps as a NumPy integer or a tensor."""
    if isinstance(version, bool) or not hasattr(version, "__index__"):
        raise TypeError(f"{argument} must be a whole number, not {version!r}.")
    return operator.index(version)
