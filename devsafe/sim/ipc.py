"""CUDA IPC, underneath torch's own reducers.

An exported storage moves into its process's arena, an anonymous file that receivers map. The arena begins with
one byte per export, which the receiver clears when it lets go; until then the sender keeps the memory.
"""

import itertools
import json
import mmap
import os
import uuid
import weakref
from typing import Any

import torch

from devsafe.sim.copies import buffer, on_host
from devsafe.sim.driver import Driver, unobserved
from devsafe.sim.machine import memory_file, open_anonymous

_PRIVATE, _FOREIGN = -1, -2  # as in native/memory.h
_COUNTERS = 2**24


class Ipc:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._token = ""
        self._arena = -1
        self._end = _COUNTERS
        self._serials = itertools.count()
        self._lent: dict[int, torch.UntypedStorage] = {}

    def install(self) -> None:
        storage: Any = torch.UntypedStorage
        storage._share_cuda_ = lambda storage: self.export(storage)
        storage._new_shared_cuda = staticmethod(self.open)
        storage._release_ipc_counter_cuda = staticmethod(self.release)
        self.driver.reclaim = self.collect

    def export(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        driver, index = self.driver, self.driver.index(storage.device)
        offset = driver.native.sim_export_offset(storage._cdata)
        if offset == _FOREIGN:
            raise RuntimeError(
                "Attempted to send CUDA tensor received from another process; "
                "this is not currently supported. Consider cloning before sending."
            )
        if not storage.nbytes():
            return index, None, 0, 0, None, 0, None, False
        with unobserved(), driver.timeline.lock:
            self.collect()
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            driver.timeline.touch(driver.stream(index), buffer(on_host(whole)))
            if offset == _PRIVATE:
                offset = self._reserve(storage.nbytes())
                if driver.spec.platform == "wsl2":
                    driver.native.sim_zero_segment(storage._cdata)  # and the receiver maps blank pages
                else:
                    torch.ops.devsafe_sim.export_to(whole, self._arena, offset)
            counter = next(self._serials) % _COUNTERS
            os.pwrite(self._arena, b"\1", counter)
            self._lent[counter] = storage
        arena = [f"/proc/{os.getpid()}/fd/{self._arena}", self._token]
        handle = json.dumps([*arena, offset, driver.cards[index]]).encode()
        return index, handle, storage.nbytes(), 0, " ".join(arena).encode(), counter, None, False

    def _reserve(self, nbytes: int) -> int:
        if not self._token:
            self._token = f"devsafe-ipc-{uuid.uuid4().hex}"
            self._arena = memory_file(self._token)
        # The file is sparse and freed ranges are punched out, so offsets need not be reused.
        offset, self._end = self._end, self._end + nbytes + -nbytes % mmap.PAGESIZE
        os.ftruncate(self._arena, self._end)
        return offset

    def open(
        self,
        index: int,
        handle: bytes,
        nbytes: int,
        _offset: int,
        arena: bytes,
        counter: int,
        *_event: object,
    ) -> torch.UntypedStorage:
        driver = self.driver
        path, token, offset, card = json.loads(handle)
        index = driver.index(index)
        if token == self._token:
            raise driver.error("invalid device context")
        if driver.spec.platform == "container":
            raise RuntimeError("pidfd_getfd: Operation not permitted")
        if driver.cards[index] != card and not driver.spec.peer_access:
            raise driver.error("peer access is not supported between these two devices")
        if (fd := open_anonymous(path, token)) is None:
            raise driver.error("invalid resource handle")
        try:
            with unobserved():
                storage = torch.ops.devsafe_sim.import_from(fd, offset, nbytes, index, card).untyped_storage()
        finally:
            os.close(fd)
        weakref.finalize(storage, self._release_from, os.getpid(), arena, counter)
        return storage

    def _release_from(self, importer: int, arena: bytes, counter: int) -> None:
        if importer == os.getpid():  # not in a forked child
            self.release(arena, counter)

    def release(self, arena: bytes, counter: int) -> None:
        path, _, token = os.fsdecode(arena).partition(" ")
        if (
            token and (fd := open_anonymous(path, token)) is not None
        ):  # torch too ignores a counter that is gone
            os.pwrite(fd, b"\0", counter)
            os.close(fd)

    def collect(self) -> None:
        for counter in list(self._lent):
            if os.pread(self._arena, 1, counter) == b"\0":
                self._lent.pop(counter, None)
