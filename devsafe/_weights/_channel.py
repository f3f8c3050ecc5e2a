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
# No lock is ever waited for, and the kernel releases those of the dead. So a stopped reader costs one slot,
# a killed reader nothing, and a killed writer leaves at worst a slot that reads 0. A head's name is never
# reused, so a reader cannot mistake a restarted writer's versions for those of its own.
#
# When the writer ends, the files lose their names, and a reader has only what it has open: the head and the
# first two slots. If the last version is anywhere else, a copy of it is appended to the head's file first.

import ast
import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core._errors import DevsafeError, PeerGoneError, SharedMemoryError, warn
from devsafe._core.tensors import _pump
from devsafe._core.tensors._bytes import memory_of
from devsafe._core.tensors._layout import aligned
from devsafe._ipc import _handles, _regions
from devsafe._ipc._cards import SendersCard
from devsafe._ipc._regions import Region
from devsafe._weights._manifest import Manifest

THIS_FORMAT = 2
FIRST_SLOTS = (1, 2)
# Every region begins with 64-bit words. LENGTH bytes follow: a head's manifest, or a slot's body.
HEADER = 64
VERSION, LENGTH = 0, 1
# A head's other words: the latest slot, the format once readers may join, whether the writer has won its name,
# and where in the file the last version has been appended.
SLOT, FORMAT, NAMED, APPENDED = 2, 3, 4, 5
# A slot's: the length of the extra state after its body, and whether it is gone or has ever been pulled.
EXTRA, RETIRED, PULLED = 2, 3, 4
# On a card, a version's bytes follow a stamp, which shows whether a dead writer's memory can still be read.
STAMP, STAMP_BYTES = 0xA5, 256


class Head:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.words = memoryview(region.memory)[:HEADER].cast("Q")

    def attach_slots(self, known: dict[int, "Slot"], card: SendersCard | None) -> None:
        """Add to `known` the slots that have been made since."""
        for number in set(map(int, self.region.parts())) - known.keys():
            with contextlib.suppress(PeerGoneError):
                known[number] = Slot(Region(f"{self.region.name}.{number}"), card)


class Slot:
    """One version, `start` bytes into `region`. Its body is the tensors' bytes, or a handle to them on `card`."""

    def __init__(self, region: Region, card: SendersCard | None = None, start: int = 0) -> None:
        self.region, self.card, self.body = region, card, start + HEADER
        self.words = memoryview(region.memory)[start : self.body].cast("Q")
        self.on_card: Tensor | None = None  # the stamp and the bytes, once opened
        self._buffer: Tensor | None = None
        self._unregister: Callable[[], object] | None = None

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

    def read_extra(self) -> bytes:
        if not self.words[EXTRA]:
            return b""
        return self.region.read(self.body + self.words[LENGTH], self.words[EXTRA])

    def write_extra(self, extra: bytes) -> None:
        if extra:
            self.region.write(self.body + self.words[LENGTH], extra)
        self.words[EXTRA] = len(extra)

    def register(self, card: torch.device | None) -> None:
        """Let `card` reach the slot directly, if the driver will. That is slow, so it is tried once."""
        if card is not None and self._unregister is None:
            self._unregister = weakref.finalize(self, _backend.register(self.region.bytes, card) or bool)
            self._unregister.atexit = False

    def retire(self) -> None:
        """Free the slot's memory in every process. It must be locked exclusively."""
        self.words[VERSION], self.words[RETIRED] = 0, True
        self.release_memory()
        self.region.discard()
        self.region.close()

    def release_memory(self) -> None:
        if self._unregister:
            self._unregister()
        self.on_card = self._buffer = None


def wind_up(head: Head, slots: dict[int, Slot]) -> None:
    """Free what an ended writer's readers cannot need, and put its last version where they all reach it.

    Several processes may do this at once, since they write the same bytes.
    """
    number = head.words[SLOT]
    latest = slots.get(number)
    for slot in slots.values():
        if slot is not latest and not _may_be_verified(slot, latest):
            _retire_if_unpinned(slot)
    if latest is None or (number in FIRST_SLOTS and latest.card is None):
        return
    # Only a living writer's card can be read.
    readable = latest.card is None or head.region.owner_alive()
    if readable and not head.words[APPENDED] and latest.region.try_lock(exclusive=False):
        try:
            if latest.version:
                _append(head, latest)
        except SharedMemoryError as error:
            warn(f"Subscribers that have yet to pull version {latest.version} may not get it. {error}")
            return
        finally:
            latest.region.unlock()
    _retire_if_unpinned(latest)


def _may_be_verified(slot: Slot, latest: Slot | None) -> bool:
    """Whether the readers still hold this slot's version, and a new writer has room to spare beside it."""
    behind = latest is not None and slot.words[PULLED] and not latest.words[PULLED]
    return bool(behind) and slot.card is None and _regions.free_bytes() >= 3 * len(slot.region.memory)


def _retire_if_unpinned(slot: Slot) -> None:
    if slot.region.try_lock(exclusive=True):
        slot.retire()


def _append(head: Head, slot: Slot) -> None:
    start, extra = aligned(HEADER + head.words[LENGTH]), slot.read_extra()
    header = memoryview(bytearray(HEADER)).cast("Q")
    header[VERSION], header[LENGTH], header[EXTRA] = slot.version, len(slot.buffer), len(extra)
    head.region.write(start, header.tobytes())
    end = start + HEADER
    for piece in slot.buffer.split(_pump.CHUNK_BYTES):
        on_host = piece.cpu()
        head.region.write(end, memory_of(on_host))
        end += len(piece)
    head.region.write(end, extra)
    head.words[APPENDED] = start


def bury_the_dead() -> None:
    """Wind up for the writers that were killed, and remove their files."""
    for name in _regions.orphans():
        with contextlib.suppress(DevsafeError), contextlib.closing(Region(name)) as region:
            if len(region.memory) < HEADER or Head(region).words[FORMAT] != THIS_FORMAT:
                continue
            head, slots = Head(region), dict[int, Slot]()
            head.attach_slots(slots, read_manifest(head).card)
            wind_up(head, slots)
    _regions.sweep()


def read_manifest(head: Head) -> Manifest:
    return Manifest.decode(head.region.memory[HEADER : HEADER + head.words[LENGTH]])


def whole_number(version: Any, argument: str) -> int | None:
    """A version that a user has given, perhaps as a NumPy integer or a tensor."""
    if version is None:
        return None
    if isinstance(version, bool) or not hasattr(version, "__index__"):
        raise TypeError(f"{argument} must be a whole number, not {version!r}.")
    return operator.index(version)
