"""CUDA IPC, underneath torch's own reducers.

An exported storage moves into its process's arena, an anonymous file that receivers map. The arena begins with
one byte per export, which the receiver clears when it lets go; until then the sender's allocator keeps the memory.
A kernel's write to such memory reaches the other processes late, as a copy does.
"""

import functools
import itertools
import json
import mmap
import os
import re
import threading
import uuid
import weakref
from typing import Any

import torch

from devsafe.sim.model.machine import memory_file, open_anonymous
from devsafe.sim.model.timeline import Clock
from devsafe.sim.runtime.copies import buffer, copy_on, on_host
from devsafe.sim.runtime.driver import Driver, unobserved

_PRIVATE, _FOREIGN = -1, -2  # as in native/memory.h
_COUNTERS = 2**24
# A GPU finishes a write that nobody waits for, and a receiver may be polling for it.
_LONGEST_DELAY_SECONDS = 2.0


class Ipc:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._token = ""
        self._arena = -1
        self._end = _COUNTERS
        self._serials = itertools.count()
        self._held_back: dict[int, Clock] = {}  # for each buffer, when its latest write was launched
        self._timer: threading.Timer | None = None
        self._expandable = False

    def _note_settings(self, settings: str) -> None:
        """Settings that do not name expandable segments leave them as they were."""
        for value in re.findall(r"expandable_segments\s*:\s*(True|False)", settings):
            self._expandable = value == "True"

    def install(self) -> None:
        for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            self._note_settings(os.environ.get(variable, ""))
        # Older releases of torch have no such call.
        if set_settings := getattr(torch._C, "_accelerator_setAllocatorSettings", None):

            def set_and_note(settings: str) -> None:
                set_settings(settings)
                self._note_settings(settings)

            vars(torch._C)["_accelerator_setAllocatorSettings"] = set_and_note
        storage: Any = torch.UntypedStorage
        storage._share_cuda_ = lambda storage: self.export(storage)
        storage._new_shared_cuda = staticmethod(self.open)
        storage._release_ipc_counter_cuda = staticmethod(self.release)
        self.driver.reveal = self.reveal
        self.driver.operators.define("hold_back(Tensor written, Tensor before) -> ()")
        self.driver.operators.impl("hold_back", self.hold_back, "CPU")
        # Unlike atexit, this also runs in multiprocessing's forked children.
        threading._register_atexit(self._exit)  # type: ignore[attr-defined]

    def hold_back(self, written: torch.Tensor, before: torch.Tensor) -> None:
        """Take back what a kernel has just written to shared memory, and queue it as a copy."""
        driver, stream = self.driver, self.driver.stream(written.device.index)
        with unobserved(), driver.timeline.lock:
            shared = on_host(written)
            after = shared.clone()
            shared.copy_(before)
            driver.await_copy(written)
            land = functools.partial(copy_on, stream, shared, after, tick=driver.timeline.tick(), final=True)
            driver.timeline.enqueue(stream, buffer(after), buffer(shared), land)
            self._held_back[buffer(shared)] = driver.timeline.now(stream)
            if self._timer is None:
                self._start_timer()

    def reveal(self, clock: Clock) -> None:
        """Another process is about to learn that the work up to `clock` is done."""
        with self.driver.timeline.lock:
            self.driver.native.sim_settle_shared()
            for shared in list(self._held_back):
                self.driver.timeline.land_into(shared, clock)

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_LONGEST_DELAY_SECONDS, self._land_all)
        self._timer.daemon = True
        self._timer.start()

    def _land_all(self) -> None:
        with self.driver.timeline.lock:
            held_back, self._held_back, self._timer = self._held_back, {}, None
            for shared, clock in held_back.items():
                self.driver.timeline.land_into(shared, clock)

    def _exit(self) -> None:
        if self.driver.started and (timer := self._timer):
            timer.cancel()
            timer.join()
            self._land_all()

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
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            # The receiver waits for an event that is recorded here.
            driver.timeline.touch(driver.stream(index), buffer(on_host(whole)))
            self.reveal(driver.timeline.now(driver.stream(index)))
            if offset == _PRIVATE:
                offset = self._reserve(storage.nbytes())
                if driver.spec.platform == "wsl2":
                    driver.native.sim_zero_segment(storage._cdata)  # and the receiver maps blank pages
                else:
                    torch.ops.devsafe_sim.export_to(whole, self._arena, offset)
            counter = next(self._serials) % _COUNTERS
            os.pwrite(self._arena, b"\1", counter)
            driver.native.sim_lend(storage._cdata, self._arena, counter)
        arena = [f"/proc/{os.getpid()}/fd/{self._arena}", self._token]
        # As in torch, a version and the kind of segment come first.
        kind = b"\2e" if self._expandable else b"\2c"
        handle = kind + json.dumps([*arena, offset, driver.cards[index]]).encode()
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
        path, token, offset, card = json.loads(handle[2:])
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
        weakref.finalize(storage, self._release_from, os.getpid(), index, arena, counter)
        return storage

    def _release_from(self, importer: int, index: int, arena: bytes, counter: int) -> None:
        if importer == os.getpid():  # not in a forked child
            # torch waits for the stream here.
            self.reveal(self.driver.timeline.now(self.driver.stream(index)))
            self.release(arena, counter)

    def release(self, arena: bytes, counter: int) -> None:
        path, _, token = os.fsdecode(arena).partition(" ")
        # torch too ignores a counter that is gone.
        if token and (fd := open_anonymous(path, token)) is not None:
            os.pwrite(fd, b"\0", counter)
            os.close(fd)
