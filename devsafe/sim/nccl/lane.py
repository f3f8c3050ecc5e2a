"""A communicator: the calls of a group, or those from one rank to another, carried in order by a thread."""

import ctypes
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from devsafe.sim.nccl.transfers import Header, Transfer

_TEXT_LENGTH = 600


class Lane:
    """`members` are ranks of the group, and this process is the one at `place`."""

    def __init__(
        self,
        name: str,
        members: Sequence[int],
        place: int,
        store: Any,
        timeout: timedelta,
        changed: threading.Condition,
    ) -> None:
        self.name, self.members, self.place, self.timeout = name, members, place, timeout
        self.launched = 0
        self.queue: deque[Transfer] = deque()  # the first is being carried
        self.failure: str | None = None
        self.failure_raised = False
        self.is_behind = False  # the other ranks were slow to make a call, and have not caught up
        self._store, self._changed = store, changed
        self._gloo: Any = None
        self._thread = threading.Thread(target=self._run, name=f"devsafe {name}", daemon=True)
        self._thread.start()

    @property
    def is_connected(self) -> bool:
        return self._gloo is not None

    def launch(self, transfer: Transfer) -> None:
        with self._changed:
            self.launched += 1
            transfer.serial = self.launched
            self.queue.append(transfer)
            self._changed.notify_all()

    def fail(self, failure: str) -> None:
        with self._changed:
            self.failure = self.failure or failure
            self._changed.notify_all()

    def close(self) -> None:
        self.fail("NCCL communicator was aborted: its process group has been destroyed.")
        self._thread.join()

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while transfer := self._next():
                    self._carry(transfer)
        except RuntimeError as error:
            self.fail(f"NCCL error: {self._stuck_on()} failed, as a rank has exited or timed out.\n{error}")
        except Exception as error:
            self.fail(f"{self._stuck_on()} could not be simulated: {error!r}")
        self._gloo = None  # the other ranks see the connection close

    def _stuck_on(self) -> str:
        return self.queue[0].header.text

    def _next(self) -> Transfer | None:
        with self._changed:
            self._changed.wait_for(lambda: self.queue or self.failure)
            return None if self.failure else self.queue[0]

    def _carry(self, transfer: Transfer) -> None:
        if self._gloo is None and not self._connect():
            return
        transfer.await_inputs()
        headers = self._gather(transfer.header)
        if headers is None:
            return
        if fault := self._duplicate(headers) or self._mismatch(headers):
            return self.fail(fault)
        transfer.carry(self._gloo)
        with self._changed:
            transfer.done = True
            self.queue.popleft()
            self.is_behind = self.is_behind and bool(self.queue)
            self._changed.notify_all()

    def _poll(self, is_done: Callable[[], bool]) -> bool:
        """Never blocks in native code, where nothing could end the wait. False if the lane has failed."""
        started = time.monotonic()
        while not is_done():
            waited = time.monotonic() - started
            if waited > self.timeout.total_seconds():
                self.fail(
                    f"Watchdog caught collective operation timeout: {self._stuck_on()} ran for {self.timeout}."
                )
            if self.failure:
                return False
            time.sleep(min(waited / 8, 0.01))
        return True

    def _connect(self) -> bool:
        store = dist.PrefixStore(self.name, self._store)
        # A group may be made again under the same name, in a store that remembers the old one.
        store = dist.PrefixStore(str(store.add(f"made by {self.place}", 1)), store)
        store.set(f"ready {self.place}", "")
        if not self._poll(lambda: store.check([f"ready {place}" for place in range(len(self.members))])):
            return False
        self._gloo = dist.ProcessGroupGloo(store, self.place, len(self.members), self.timeout)
        return True

    def _gather(self, header: Header) -> list[Header] | None:
        message = json.dumps({**asdict(header), "text": header.text[:_TEXT_LENGTH]}, ensure_ascii=False)
        padded = message.encode(errors="replace").ljust(5 * _TEXT_LENGTH + 48 * len(self.members))
        mine = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in self.members]
        work = self._gloo.allgather([everyone], [mine])
        if not self._poll(work.is_completed):
            # Destroying it would wait for the call, which will never end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
            return None
        work.wait()
        return [Header(**json.loads(ctypes.string_at(row.data_ptr(), len(row)))) for row in everyone]

    def _duplicate(self, headers: list[Header]) -> str | None:
        first_on: dict[str, int] = {}
        for rank, header in zip(self.members, headers, strict=True):
            if (first := first_on.setdefault(header.card, rank)) != rank:
                return (
                    "NCCL error: invalid usage.\n"
                    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
                    f"Duplicate GPU detected : rank {first} and rank {rank} both on CUDA device {header.card}"
                )
        return None

    def _mismatch(self, headers: list[Header]) -> str | None:
        for one, first in enumerate(headers):
            for other, second in enumerate(headers):
                if first.name != second.name or first.sends[other] != second.receives[one]:
                    lines = [
                        f"  rank {self.members[place]}: {headers[place].text}"
                        for place in sorted({one, other})
                    ]
                    return "\n".join(
                        [
                            "Mismatched collectives: the ranks of a group made different calls. "
                            "On real GPUs NCCL would hang, or deliver wrong data.",
                            *lines,
                            "Every rank must make the same collectives, in the same order and with the same sizes.",
                        ]
                    )
        return None
