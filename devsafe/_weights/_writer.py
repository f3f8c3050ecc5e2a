"""The end of a channel that makes versions. `_channel.py` states the protocol."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable

import torch

from devsafe._core import _backend
from devsafe._core._errors import DevsafeError, PeerGoneError, SharedMemoryError
from devsafe._ipc import _handles, _regions, _removal, _system
from devsafe._ipc._regions import Region
from devsafe._weights import _channel
from devsafe._weights._channel import FORMAT, HEADER, LENGTH, NAMED, PULLED, SLOT, VERSION, Head, Slot
from devsafe._weights._manifest import Manifest

# Writes a version's tensors into a slot, and returns its extra state.
Fill = Callable[[Slot], bytes]

# A spare slot is given back once this many versions in a row have not needed it.
_PATIENCE = 16
# How long a writer that is starting under the same name may take to win or withdraw.
_RIVAL_SECONDS = 5.0


def next_version(last: int, asked: int | None) -> int:
    if asked is None:
        return last + 1
    if not last < asked < 2**63:
        raise ValueError(f"version is {asked}, but must be above the last one, {last}, and fit in 63 bits.")
    return asked


class Writer:
    """Owns a channel's memory until it is closed or collected, or the process ends."""

    def __init__(self, name: str, manifest: Manifest) -> None:
        self._manifest = manifest
        self._slots: dict[int, Slot] = {}
        self._made = 0  # the number of the newest slot
        self._calm = 0  # how many versions in a row have not needed that slot
        self._interrupted = False  # a write was cut short, and may have left locks and files
        _channel.bury_the_dead()
        text = manifest.encode()
        self._head = Head(Region.create(name, HEADER + len(text)))
        self._finalizer = weakref.finalize(self, _close, self._head, self._slots, os.getpid())
        _system.after_fork(self._leave_to_parent)
        try:
            _win_name(name, self._head)
            if manifest.card is None:
                _regions.require(2 * (HEADER + manifest.nbytes))
            for _ in _channel.FIRST_SLOTS:
                self._add_slot()
        except BaseException:
            self.close()
            raise
        self._head.region.memory[HEADER:] = text
        self._head.words[LENGTH] = len(text)
        self._head.words[FORMAT] = _channel.THIS_FORMAT  # Last, since it lets readers in.

    def write(self, prepare: Callable[[], Fill], version: int | None = None) -> int:
        """Make a version. `prepare` does all that can be checked before a slot is touched."""
        # For a small model, waking up costs more than the copy, so a reader gets ready meanwhile.
        # More than one could take the writer's core.
        self._head.region.wake(sleepers=1)
        if self._interrupted:
            self.recover()
        version = next_version(self._head.words[VERSION], version)
        fill = prepare()
        try:
            number, slot = self.begin()
            self.commit(number, version, fill(slot))
        except BaseException:
            self.recover()
            raise
        return version

    def begin(self) -> tuple[int, Slot]:
        """A locked slot that holds no version. `commit` or `recover` must follow."""
        self._interrupted = True
        number = self._claim()
        slot = self._slots[number]
        slot.words[VERSION], slot.words[PULLED] = 0, False
        return number, slot

    def commit(self, number: int, version: int, extra: bytes) -> None:
        slot = self._slots[number]
        slot.write_extra(extra)
        slot.words[VERSION] = version
        self._announce(number)
        newest = next(reversed(self._slots))
        is_spare = len(self._slots) > 2 and self._calm > _PATIENCE and newest != number
        if is_spare and self._slots[newest].region.try_lock(exclusive=True):
            self._slots.pop(newest).retire()
        self._interrupted = False

    def recover(self) -> None:
        """Put things in order after an error or Ctrl-C at any point of a write."""
        for number, slot in self._slots.items():
            slot.region.unlock()
            # A reader may have seen this version already, so its number must not be used again.
            if slot.version > self._head.words[VERSION]:
                self._announce(number)
        strays: dict[int, Slot] = dict(self._slots)
        self._head.attach_slots(strays, self._manifest.card)
        for number in strays.keys() - self._slots.keys():
            strays[number].retire()
        for suffix in set(self._head.region.parts()) - set(map(str, self._slots)):
            _removal.remove(f"{self._head.region.name}.{suffix}")  # It was never given a size.
        self._interrupted = False

    def _announce(self, number: int) -> None:
        slot = self._slots[number]
        slot.region.unlock()
        self._head.words[SLOT] = number
        self._head.words[VERSION] = slot.version
        self._head.region.wake()

    def _claim(self) -> int:
        latest, newest = self._head.words[SLOT], next(reversed(self._slots))
        self._calm += 1
        for number, slot in self._slots.items():
            if number != latest and slot.region.try_lock(exclusive=True):
                if number == newest:
                    self._calm = 0
                return number
        self._calm = 0
        try:
            number = self._add_slot()
        except SharedMemoryError as error:
            if latest and self._slots[latest].region.try_lock(exclusive=True):
                return latest
            raise SharedMemoryError(f"Subscribers keep or are copying every version. {error}") from None
        # Readers lock only slots that the head has named, so this succeeds.
        self._slots[number].region.try_lock(exclusive=True)
        return number

    def _add_slot(self) -> int:
        card, length = self._manifest.card, self._manifest.nbytes
        on_card, handle = None, b""
        if card is not None:
            on_card, handle = _export(length, card.device)
            length = len(handle)
        self._made += 1
        slot = Slot(self._head.region.create_part(str(self._made), HEADER + length), card)
        slot.words[LENGTH], slot.on_card = length, on_card
        slot.region.memory[HEADER : HEADER + len(handle)] = handle
        self._slots[self._made] = slot
        return self._made

    def close(self) -> None:
        self._finalizer()
        vars(self).pop("_head", None)
        _removal.retry()  # Windows has refused while this process had the files mapped.

    def _leave_to_parent(self) -> None:
        # A long-lived child, such as a DataLoader's worker, would keep these in memory after the parent's close.
        self._finalizer.detach()
        self._slots.clear()
        vars(self).pop("_head", None)


def _export(nbytes: int, card: torch.device) -> tuple[torch.Tensor, bytes]:
    try:
        buffer, handle = _handles.export(_channel.STAMP_BYTES + nbytes, card)
    except torch.OutOfMemoryError:
        raise SharedMemoryError(
            f'{card} has no room for another version of {nbytes:,} bytes. Use transport="host".'
        ) from None
    buffer[: _channel.STAMP_BYTES] = _channel.STAMP
    _backend.mark(card)()
    return buffer, repr(handle).encode()


def _win_name(name: str, head: Head) -> None:
    """Of the writers that start under one name at once, all but one withdraw."""
    deadline = time.monotonic() + _RIVAL_SECONDS
    while rivals := set(_regions.find(name)) - {head.region.name}:
        # The first in alphabetical order waits, since a rival that looked before it came has won.
        if min(rivals) < head.region.name or any(map(_has_won, rivals)) or time.monotonic() > deadline:
            raise DevsafeError(
                f"A running publisher is already called {name!r}. Close it or pick another name."
            )
        time.sleep(0.001)
    head.words[NAMED] = True


def _has_won(rival: str) -> bool:
    with contextlib.suppress(PeerGoneError):
        return bool(Head(Region(rival)).words[NAMED])
    return False


def _close(head: Head, slots: dict[int, Slot], pid: int) -> None:
    if pid != os.getpid():
        return
    try:
        _channel.wind_up(head, slots)
    finally:
        head.region.close()
        head.region.wake()
        pinned = [slot for slot in slots.values() if slot.on_card is not None]
        for slot in slots.values():
            if slot not in pinned:
                slot.release_memory()
                slot.region.close()
        slots.clear()
    if pinned:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            threading.Thread(target=_free_when_unpinned, args=(pinned,), daemon=True).start()


def _free_when_unpinned(slots: list[Slot]) -> None:
    """Card memory that is freed goes to the trainer's next tensor, so it must outlast its readers."""
    while slots:
        time.sleep(0.05)
        slots[:] = [slot for slot in slots if not slot.region.try_lock(exclusive=True)]
