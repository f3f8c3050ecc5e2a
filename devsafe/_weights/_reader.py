"""The end of a channel that takes versions. `_channel.py` states the protocol."""

import contextlib
import time

from devsafe._core._errors import DevsafeError, PeerGoneError, SharedMemoryError
from devsafe._ipc import _regions
from devsafe._ipc._regions import Region
from devsafe._weights import _channel, _roster
from devsafe._weights._channel import APPENDED, CLOSED, FORMAT, RETIRED, SLOT, VERSION, Head, Slot

_LIVENESS_SECONDS = 0.25
# The number under which a reader knows the last version that has been appended to the head.
_APPENDED_SLOT = -1


class Reader:
    def __init__(self, name: str, timeout: float | None) -> None:
        self._name = name
        self._stopped = False
        deadline = _channel.deadline_after(timeout)
        while not (head := open_head(name)):
            if time.monotonic() >= deadline:
                raise PeerGoneError(
                    f"No publisher called {name!r} is running for this user in {_regions.folder()}. "
                    "Pass the publisher's .name, and timeout= to wait for it to start. One that is fed by generators "
                    "starts at its first publish()."
                )
            time.sleep(0.05)
        self._head, self._slots = head, head.slots
        if head.words[FORMAT] != _channel.THIS_FORMAT:
            raise DevsafeError(
                f"Publisher {name!r} runs another release of devsafe. Use one in both processes."
            )
        self.manifest = head.manifest
        if self.manifest.card:
            self.manifest.card.locate()
        self.entry = _roster.Entry(self.manifest.run_id)
        head.attach_slots()

    @property
    def latest(self) -> int:
        return self._head.words[VERSION]

    @property
    def has_died(self) -> bool:
        """Whether the writer has ended without being closed."""
        return not self._head.region.owner_alive() and not self._head.words[CLOSED]

    def pin_from(self, least: int, deadline: float) -> Slot | None:
        """Wait for version `least` or a later one, and pin it. The caller must call `unpin`, come what may."""
        head = self._head
        while not self._stopped:
            seen = head.words[VERSION]
            if seen >= least and (slot := self._pin_latest(least)):
                return slot
            if not head.region.owner_alive():
                # It may have published, or appended its last version, since the attempt above.
                if slot := self._pin_latest(least):
                    return slot
                raise self._ending(least)
            left = deadline - time.monotonic()
            if head.words[VERSION] == seen:
                if left <= 0:
                    break
                head.region.wait(seen, min(left, _LIVENESS_SECONDS))
        return None

    def _ending(self, least: int) -> DevsafeError:
        if self.has_died:
            return PeerGoneError(
                f"Publisher {self._name!r} has died. To outlive a restart, subscribe with follow=True."
            )
        if self.latest >= least:
            return SharedMemoryError(
                f"Publisher {self._name!r} has closed, and {_regions.folder()} had no room to keep its last "
                f"version, {self.latest}. Enlarge that, or call publisher.wait_for(publisher.version) before close()."
            )
        error = PeerGoneError(f"Publisher {self._name!r} has closed.")
        error.closed = True
        return error

    def _pin_latest(self, least: int) -> Slot | None:
        slot = self._latest()
        if slot is None or slot.version < least:
            return None
        # The appended version is never rewritten, and its file may still be under the writer's lock.
        if self._is_appended(slot) or slot.region.try_lock(exclusive=False):
            if slot.version >= least and self._opens(slot):
                return slot
            slot.region.unlock()
        return None

    def _opens(self, slot: Slot) -> bool:
        """Open a pinned slot now, so that a writer's death is not taken for another fault later."""
        try:
            return self.is_readable(slot) and slot.buffer is not None
        except DevsafeError:
            if self.is_readable(slot):
                raise
            return False

    def _latest(self) -> Slot | None:
        head = self._head
        if len(self._slots) > len(_channel.FIRST_SLOTS):
            self._drop([number for number, slot in self._slots.items() if slot.words[RETIRED]])
        if start := head.words[APPENDED]:
            if _APPENDED_SLOT not in self._slots:
                self._slots[_APPENDED_SLOT] = Slot(head.region.again(), None, start)
            return self._slots[_APPENDED_SLOT]
        number = head.words[SLOT]
        if number and number not in self._slots:
            head.attach_slots()
            missing = number not in self._slots and number == head.words[SLOT]
            if missing and not head.words[APPENDED] and head.region.owner_alive():
                raise SharedMemoryError(
                    f"Something removed the files of publisher {self._name!r} from {_regions.folder()}. "
                    "systemd does so at logout unless RemoveIPC=no. Restart the publisher."
                )
        return self._slots.get(number)

    def _is_appended(self, slot: Slot) -> bool:
        return slot is self._slots.get(_APPENDED_SLOT)

    def is_readable(self, slot: Slot) -> bool:
        """Whether a pinned slot's memory is sure to be there. That on a GPU ends with its writer."""
        return slot.card is None or self._head.region.owner_alive()

    def pin_again(self, version: int) -> Slot | None:
        """Pin `version` if its slot has not been reused. The caller must call `unpin`."""
        if not version:
            return None
        last = self._head.words[APPENDED] and self._latest()
        if last and last.version == version:
            return last
        if not any(slot.version == version for slot in self._slots.values()):
            self._head.attach_slots()
        for slot in self._slots.values():
            pinned = slot.version == version and slot.region.try_lock(exclusive=False)
            if pinned and slot.version == version and self._opens(slot):
                return slot
        return None

    def unpin(self, keeping: int = 0) -> None:
        """Let go of every version but `keeping`."""
        for slot in self._slots.values():
            if not keeping or slot.version != keeping:
                slot.region.unlock()

    def forget_before(self, version: int) -> None:
        """Let go of an ended writer's memory, so that its successor has room."""
        _channel.remove_dead_publishers()
        self._drop([n for n, slot in self._slots.items() if slot.card or slot.version < max(version, 1)])

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            slot = self._slots.pop(number)
            slot.release_memory()
            slot.region.close()

    def stop(self) -> None:
        """End a wait in another thread, and any later one."""
        self._stopped = True
        if head := vars(self).get("_head"):
            head.region.wake()

    def close(self) -> None:
        if "_head" not in vars(self):
            return
        self.entry.close()
        self._drop(list(self._slots))
        # On Windows, a writer that has ended could not remove the files that this reader had mapped.
        if not self._head.region.owner_alive():
            with contextlib.suppress(SharedMemoryError):
                _channel.remove_dead_publishers()
        self._head.region.close()
        del self._head, self.entry  # and so their mappings


def open_head(name: str) -> Head | None:
    for found in _regions.find(_channel.stem_of(name)):
        with contextlib.suppress(PeerGoneError):
            head = Head(Region(found))
            if head.words[FORMAT]:
                return head
    return None
