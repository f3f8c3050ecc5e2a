"""The end of a channel that makes versions. `_channel.py` states the protocol."""

import contextlib
import random
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch

from devsafe._core import _backend
from devsafe._core._errors import DevsafeError, SharedMemoryError
from devsafe._ipc import _handles, _regions, _removal, _system
from devsafe._ipc._regions import Region
from devsafe._weights import _channel
from devsafe._weights._channel import (
    CLOSED,
    DURATION,
    FORMAT,
    HEADER,
    LENGTH,
    PUBLISHED_AT,
    SLOT,
    VERSION,
    Head,
    Slot,
)
from devsafe._weights._manifest import Manifest

# Writes a version's tensors into a slot, and returns its extra state.
Fill = Callable[[Slot], bytes]

# A spare slot is given back once this many versions in a row have not needed it.
_IDLE_VERSIONS = 16


def next_version(last: int, asked: int | None) -> int:
    if asked is None:
        return last + 1
    if not last < asked < 2**63:
        raise ValueError(f"version is {asked}, but must be above the last one, {last}, and fit in 63 bits.")
    return asked


class Writer:
    """Owns a channel's memory until it is closed or collected, or the process ends.

    If `manifest` is empty, the first write must fill it in and grow its slot. If that fails, close the writer.
    """

    def __init__(self, name: str, manifest: Manifest) -> None:
        self._name, self._manifest = name, manifest
        self.version = 0  # the latest
        self._made = 0  # the number of the newest slot
        self._idle: dict[int, int] = {}  # for each spare slot, how many versions in a row have not needed it
        self._interrupted = False  # a write was cut short, and may have left locks and files
        _channel.remove_dead_publishers()
        self._head = Head(_claim_name(name))
        self._head.manifest, self._slots = manifest, self._head.slots
        self._finalizer = weakref.finalize(self, _close, self._head)
        _system.after_fork(self._leave_to_parent)
        try:
            if not manifest.is_empty:
                self._admit_readers()
        except BaseException:
            self.close()
            raise

    def _admit_readers(self) -> None:
        text = replace(self._manifest, name=self._name).encode()
        self._head.region.write(HEADER, text)
        self._head.words[LENGTH] = len(text)
        if self._manifest.card is None and not self._slots:
            _regions.require(2 * (HEADER + self._manifest.nbytes))
        while len(self._slots) < len(_channel.FIRST_SLOTS):
            self._add_slot()
        self._head.words[FORMAT] = _channel.THIS_FORMAT

    def write(self, prepare: Callable[[], Fill], version: int | None = None) -> int:
        """Make a version. `prepare` does all that can be checked before a slot is touched."""
        if self._interrupted:
            self.recover()
        version = next_version(self.version, version)
        fill = prepare()
        try:
            self.commit(version, fill(self.begin()))
        except BaseException:
            self.recover()
            raise
        return version

    def begin(self) -> Slot:
        """A locked slot that holds no version. `commit` or `recover` must follow."""
        self._interrupted = True
        self._begun_at = time.time_ns()
        self._drafted = self._claim()
        self.draft.words[VERSION] = 0
        return self.draft

    @property
    def draft(self) -> Slot:
        return self._slots[self._drafted]

    def commit(self, version: int, extra: bytes) -> None:
        self.draft.write_extra(extra)
        if not self._head.words[FORMAT]:
            self._admit_readers()
        self.draft.words[VERSION] = version
        self._announce(self._drafted)
        spares = self._slots.keys() - {*_channel.FIRST_SLOTS, self._drafted}
        self._idle = {spare: self._idle.get(spare, 0) + 1 for spare in spares}
        for spare, versions in self._idle.items():
            if versions > _IDLE_VERSIONS and self._slots[spare].region.try_lock(exclusive=True):
                self._slots.pop(spare).retire()
        self._interrupted = False

    def recover(self) -> None:
        """Put things in order after an error or Ctrl-C at any point of a write."""
        for number, slot in self._slots.items():
            slot.region.unlock()
            # A reader may have seen this version already, so its number must not be used again.
            if slot.version > self.version:
                self._announce(number)
        for suffix in set(self._head.region.parts()) - set(map(str, self._slots)):
            _removal.remove(f"{self._head.region.name}.{suffix}")
        self._interrupted = False

    def _announce(self, number: int) -> None:
        slot = self._slots[number]
        slot.region.unlock()
        self._head.words[SLOT] = number
        self._head.words[PUBLISHED_AT] = time.time_ns()
        self._head.words[DURATION] = max(time.time_ns() - self._begun_at, 0)
        self.version = self._head.words[VERSION] = slot.version
        self._head.region.wake()

    def _claim(self) -> int:
        latest = self._head.words[SLOT]
        for number, slot in self._slots.items():
            if number != latest and slot.region.try_lock(exclusive=True):
                return number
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

    def close(self, *, finished: bool = False) -> None:
        """`finished` tells readers that no restart will follow. After Ctrl-C, another call does the rest."""
        if self._finalizer.alive:
            self._head.words[CLOSED] |= finished
            _close(self._head)
            self._finalizer.detach()
        vars(self).pop("_head", None)

    def _leave_to_parent(self) -> None:
        # A long-lived child, such as a DataLoader's worker, would keep these in memory after the parent's close.
        self._finalizer.detach()
        self._slots.clear()
        vars(self).pop("_head", None)


def _export(nbytes: int, card: torch.device) -> tuple[torch.Tensor, bytes]:
    buffer, handle = _handles.export(_channel.STAMP_BYTES + nbytes, card)
    buffer[: _channel.STAMP_BYTES] = _channel.STAMP
    _backend.mark(card)()
    return buffer, repr(handle).encode()


def _claim_name(name: str) -> Region:
    """Writers that start under one name at once withdraw and look again, until one is alone."""
    stem = _channel.stem_of(name)
    while not _regions.find(stem):
        region = Region.create(stem, HEADER)
        if _regions.find(stem) == [region.name]:
            return region
        region.close()
        time.sleep(random.SystemRandom().uniform(0, 0.01))  # Not the seeded generator, which they may share.
    raise DevsafeError(f"A running publisher is already called {name!r}. Close it or pick another name.")


def _close(head: Head) -> None:
    try:
        _channel.finalize_channel(head)
    except Exception:
        _release(head)
        raise
    _release(head)


def _release(head: Head) -> None:
    head.region.close()
    head.region.wake()
    pinned = []
    for slot in head.slots.values():
        if slot.on_card is None:
            slot.release_memory()
            slot.region.close()
        else:
            pinned.append(slot)
    head.slots.clear()
    if pinned:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            threading.Thread(target=_free_when_unpinned, args=(pinned,), daemon=True).start()


def _free_when_unpinned(slots: list[Slot]) -> None:
    """GPU memory that is freed goes to the trainer's next tensor, so it must outlast its readers."""
    while slots:
        time.sleep(0.05)
        slots[:] = [slot for slot in slots if not slot.region.try_lock(exclusive=True)]
