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

import contextlib
import os
import time
from collections.abc import Callable

from devsafe import _shared_memory
from devsafe._errors import DevsafeError, PeerGoneError, SharedMemoryError
from devsafe._shared_memory import Region
from devsafe._weights._manifest import Manifest
from devsafe._weights._packing import Block

HEADER = 64  # bytes before a region's contents, read as 64-bit words:
_VERSION, _LENGTH, _SLOT, _FORMAT, _RETIRED = range(5)
_THIS_FORMAT = 1
# A spare slot is given back once this many versions in a row have not needed it.
_PATIENCE = 16
_LIVENESS_SECONDS = 0.25


class Slot:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.words = memoryview(region.memory)[:HEADER].cast("Q")
        self.block = Block(memoryview(region.memory)[HEADER:], region.bytes[HEADER:])

    @property
    def version(self) -> int:
        return self.words[_VERSION]

    @property
    def contents(self) -> memoryview:
        return self.block.memory[: self.words[_LENGTH]]


class Writer:
    def __init__(self, name: str, manifest: Manifest, nbytes: int) -> None:
        _shared_memory.sweep()
        text = manifest.encode()
        self._fixed, self._pid, self.version = manifest.nbytes, os.getpid(), 0
        self._slots: dict[int, Slot] = {}
        self._made = self._crowded_at = 0
        self._head = Slot(Region.create(name, HEADER + len(text)))
        try:
            if len(_shared_memory.find(name)) > 1:
                raise DevsafeError(
                    f"A running publisher is already called {name!r}. Close it or pick another name."
                )
            _shared_memory.require(2 * self._capacity(nbytes))
            self._add_slot(nbytes)
            self._add_slot(nbytes)
        except BaseException:
            self.close()
            raise
        self._head.block.memory[:] = text
        self._head.words[_LENGTH] = len(text)
        self._head.words[_FORMAT] = _THIS_FORMAT  # Last, since it lets readers in.

    def write(self, nbytes: int, fill: Callable[[Block], None], version: int | None = None) -> int:
        if self._pid != os.getpid():
            raise DevsafeError("This publisher belongs to the parent process. Make a new one in the child.")
        try:
            number = self._claim(nbytes)
            slot = self._slots[number]
            slot.words[_VERSION], slot.words[_LENGTH] = 0, nbytes
            fill(slot.block)
            self.version = version or self.version + 1
            slot.words[_VERSION] = self.version
            slot.region.unlock()
        except BaseException:
            for slot in self._slots.values():
                slot.region.unlock()
            raise
        self._head.words[_SLOT] = number
        self._head.words[_VERSION] = self.version
        self._head.region.wake()
        if len(self._slots) > 2 and self.version - self._crowded_at > _PATIENCE:
            self._give_back()
        return self.version

    def _claim(self, nbytes: int) -> int:
        latest = self._head.words[_SLOT]
        for place, (number, slot) in enumerate(list(self._slots.items())):
            if number != latest and slot.region.try_lock(exclusive=True):
                if len(slot.block.memory) < nbytes:
                    self._retire(number)
                    continue
                if place == len(self._slots) - 1:
                    self._crowded_at = self.version
                return number
        self._crowded_at = self.version
        try:
            number = self._add_slot(nbytes)
        except SharedMemoryError as error:
            last = self._slots.get(latest)
            if last and len(last.block.memory) >= nbytes and last.region.try_lock(exclusive=True):
                return latest
            raise SharedMemoryError(f"Subscribers keep or are copying every version. {error}") from None
        # Readers lock only slots that the head has named, so this succeeds.
        self._slots[number].region.try_lock(exclusive=True)
        return number

    def _capacity(self, nbytes: int) -> int:
        # Extra state gets room to double.
        return HEADER + 2 * nbytes - self._fixed

    def _add_slot(self, nbytes: int) -> int:
        self._made += 1
        self._slots[self._made] = Slot(self._head.region.create_part(str(self._made), self._capacity(nbytes)))
        return self._made

    def _give_back(self) -> None:
        number = next(reversed(self._slots))
        if number != self._head.words[_SLOT] and self._slots[number].region.try_lock(exclusive=True):
            self._retire(number)

    def _retire(self, number: int) -> None:
        slot = self._slots.pop(number)
        slot.words[_VERSION], slot.words[_RETIRED] = 0, True
        slot.region.unlink(shrink=True)
        slot.region.close()

    def close(self) -> None:
        self._head.region.close()
        self._head.region.wake()
        while self._slots:
            self._slots.popitem()[1].region.close()


class Reader:
    def __init__(self, name: str, timeout: float | None) -> None:
        self._name, self._slots = name, dict[int, Slot]()
        deadline = _deadline(timeout)
        while not (head := _open_head(name)):
            if time.monotonic() >= deadline:
                raise PeerGoneError(
                    f"No publisher called {name!r} is running for this user in {_shared_memory.folder()}. "
                    "Pass the publisher's .name, and timeout= to wait for it to start."
                )
            time.sleep(0.05)
        self._head = head
        if head.words[_FORMAT] != _THIS_FORMAT:
            raise DevsafeError(
                f"Publisher {name!r} runs another release of devsafe. Use one in both processes."
            )
        self.manifest = Manifest.decode(bytes(head.contents))
        self._attach_slots()

    def _attach_slots(self) -> None:
        """Map them early, so that a last version can be read after the writer has removed the names."""
        self._slots = {number: slot for number, slot in self._slots.items() if not slot.words[_RETIRED]}
        for number in set(map(int, self._head.region.parts())) - self._slots.keys():
            with contextlib.suppress(PeerGoneError):
                self._slots[number] = Slot(Region(f"{self._head.region.name}.{number}"))

    def pin_newer(self, version: int, timeout: float | None) -> Slot | None:
        """Wait for a version after `version` and pin it. The caller must call `unpin`, come what may."""
        head, deadline = self._head, _deadline(timeout)
        while True:
            seen = head.words[_VERSION]
            if seen > version and (slot := self._pin_latest(version)):
                return slot
            alive = head.region.owner_alive()
            if head.words[_VERSION] != seen:
                continue
            if not alive:
                _shared_memory.sweep()
                raise PeerGoneError(
                    f"Publisher {self._name!r} has closed or died. The target keeps version {version}. "
                    "To follow a restarted publisher, make a new WeightSubscriber."
                )
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            head.region.wait(seen, min(left, _LIVENESS_SECONDS))

    def _pin_latest(self, version: int) -> Slot | None:
        number = self._head.words[_SLOT]
        if number not in self._slots:
            self._attach_slots()
        slot = self._slots.get(number)
        if not slot and number == self._head.words[_SLOT] and self._head.region.owner_alive():
            raise SharedMemoryError(
                f"Something removed the files of publisher {self._name!r} from {_shared_memory.folder()}. "
                "systemd does so at logout unless RemoveIPC=no. Restart the publisher."
            )
        if slot and slot.region.try_lock(exclusive=False):
            if slot.version > version:
                return slot
            slot.region.unlock()
        return None

    def pin_again(self, version: int) -> Slot | None:
        """Pin `version` if its slot has not been reused. The caller must call `unpin`."""
        for slot in self._slots.values():
            if slot.version == version and slot.region.try_lock(exclusive=False) and slot.version == version:
                return slot
        return None

    def unpin(self) -> None:
        for slot in self._slots.values():
            slot.region.unlock()

    def close(self) -> None:
        self._head.region.close()
        self._slots = {}


def _open_head(name: str) -> Slot | None:
    for found in _shared_memory.find(name):
        with contextlib.suppress(PeerGoneError):
            head = Slot(Region(found))
            if head.words[_FORMAT]:
                return head
    return None


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}.")
    return float("inf") if timeout is None else time.monotonic() + timeout
