"""One rank's side of an NCCL group: on which stream a call goes, and when the host waits for it."""

import contextlib
import functools
import itertools
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from devsafe.sim.model.timeline import Stream
from devsafe.sim.nccl import stalls
from devsafe.sim.nccl.calls import Call, Calls
from devsafe.sim.nccl.lane import Lane
from devsafe.sim.nccl.transfers import Transfer
from devsafe.sim.runtime.copies import buffer, on_host
from devsafe.sim.runtime.driver import Driver

Ticket = list[int]  # for native/collectives.h: the GPU, the stream and the serial number of a call

# On a GPU the host does not wait for a collective. Here it lingers, so that a mismatch raises at its own line.
_LINGER_SECONDS = 0.5
_STALL_SECONDS = 2.0
_stream_ids = itertools.count(1000)  # beyond the pools that programs draw on
_numbers = itertools.count(-1, -1)  # for buffers that are not on the GPU


class Group:
    """`live` holds the groups of this process, by the address of their native backends."""

    def __init__(
        self, driver: Driver, store: Any, rank: int, size: int, options: Any, live: dict[int, "Group"]
    ) -> None:
        self.driver, self.store, self.rank, self.size, self.options = driver, store, rank, size, options
        self.lanes: dict[tuple[str, int], Lane] = {}
        self._live = live
        self._calls = Calls(rank, size, driver.backend)
        self._streams: dict[tuple[int, int | None], Stream] = {}  # by GPU and peer
        self._unfinished: dict[int, Pending] = {}  # by serial number
        self._unlanded: list[tuple[Stream, int, range]] = []  # stream, buffer and bytes of outputs
        self._serial = 0
        self._bound: int | None = None
        self._cards_used: set[int] = set()
        self._coalescing = False
        stalls.introduce(self)

    def launch(self, method: str, asynchronous: bool, *arguments: Any) -> Ticket:
        call = getattr(self._calls, method)(*arguments)
        index = self._card_of(
            [value for value in arguments if isinstance(value, torch.Tensor)] + call.inputs + call.outputs
        )
        if method not in ("send", "recv"):
            return self._collective(call, index, asynchronous)
        peer = arguments[1]
        pair = (self.rank, peer) if method == "send" else (peer, self.rank)
        lane = self._lane(f"rank {pair[0]} to {pair[1]}", pair, place=int(method == "recv"))
        return self._enqueue(call, lane, self._own_stream(index, None if self._coalescing else peer))

    def barrier(self, device_ids: list[int]) -> Ticket:
        if device_ids:
            index = device_ids[0]
        elif self._bound is not None:
            index = self._bound
        elif self._cards_used:
            index = min(self._cards_used)
        else:
            ranks = self.options.global_ranks_in_group
            index = (ranks[self.rank] if ranks else self.rank) % self.driver.count()
        return self._collective(Call("barrier"), self.driver.index(index), asynchronous=True)

    def connect(self, index: int) -> None:
        self.bind(index)
        self._connect(self.driver.index(index), "the making of the group")

    def bind(self, index: int) -> None:
        self._bound = index

    def wait(self, serial: int, milliseconds: int) -> list[int]:
        """The current stream has been ordered after the call. Says whether the host must wait as well."""
        pending = self._unfinished.get(serial)
        if pending and milliseconds > 0 and not pending.arrives_within(milliseconds / 1000):
            raise dist.DistBackendError(
                f"Watchdog caught collective operation timeout: {pending.transfer.header.text} "
                f"ran for {milliseconds} milliseconds before timing out."
            )
        if pending:
            pending.linger()
        return [milliseconds > 0 or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"]

    def start_coalescing(self) -> None:
        self._coalescing = True

    def end_coalescing(self) -> Ticket:
        self._coalescing = False
        index = min(self._cards_used, default=self.driver.index())
        return [*self._own_stream(index, None), self._serial]

    def sequence_number(self) -> list[int]:
        return [self._serial]

    def set_timeout(self, milliseconds: int) -> None:
        self.options._timeout = timedelta(milliseconds=milliseconds)
        for lane in self.lanes.values():
            lane.timeout = self.options._timeout

    def has_failed(self) -> list[int]:
        return [any(lane.failure for lane in self.lanes.values())]

    def finish(self, seconds: float | None = None) -> None:
        """Let the other ranks have what this one has launched. Raises a failure that has not been raised yet."""
        for pending in list(self._unfinished.values()):
            if not pending.lane.failure_raised and not pending.arrives_within(seconds):
                return

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.close()

    def read_inputs(self) -> None:
        for pending in list(self._unfinished.values()):
            pending.transfer.read_inputs()

    def stall(self, lane: Lane) -> stalls.Stall:
        return stalls.Stall(self, lane, self._live.values())

    def before_blocking(self) -> None:
        """The other ranks may need any of this process's calls before they can make the one that it waits for."""
        for group in list(self._live.values()):
            group.read_inputs()

    def _card_of(self, tensors: list[torch.Tensor]) -> int:
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1:
            raise ValueError(f"Expected tensors on the same device, but found {sorted(map(str, devices))}")
        device = devices.pop()
        if self._bound not in (None, device.index):
            raise dist.DistBackendError(
                f"Tensor found on device {device} but backend constrained to {device.type}:{self._bound}"
            )
        return device.index

    def _lane(self, name: str, members: tuple[int, ...], place: int) -> Lane:
        if (name, place) not in self.lanes:
            timeout, changed = self.options._timeout, self.driver.timeline.lock
            # A pair connects while the program goes on, and a client that is waiting serves no other thread.
            store = self.store if name == "all" else self.store.clone()
            self.lanes[name, place] = Lane(name, members, place, store, timeout, changed)
        return self.lanes[name, place]

    def _own_stream(self, index: int, peer: int | None) -> Stream:
        if (index, peer) not in self._streams:
            self._streams[index, peer] = index, next(_stream_ids)
        return self._streams[index, peer]

    def _connect(self, index: int, purpose: str) -> Lane:
        """The first call makes the communicator, for which the host waits until every rank has come."""
        lane = self._lane("all", tuple(range(self.size)), self.rank)
        if not lane.launched:
            self._cards_used.add(index)
            transfer = self._transfer(Call("connect"), lane, self.driver.stream(index))
            transfer.header.text = transfer.header.text.replace("connect", purpose, 1)
            lane.launch(transfer)
            Pending(self, lane, transfer).wait()
        return lane

    def _collective(self, call: Call, index: int, asynchronous: bool) -> Ticket:
        lane, own = self._connect(index, call.name), self._own_stream(index, None)
        if asynchronous or self._coalescing:
            return self._enqueue(call, lane, own)
        # A communicator runs its calls in order, whichever streams they are on.
        self.driver.order(self.driver.stream(index), after=self.driver.timeline.now(own))
        ticket = self._enqueue(call, lane, self.driver.stream(index))
        self.wait(self._serial, 0)
        return ticket

    def _transfer(self, call: Call, lane: Lane, stream: Stream) -> Transfer:
        driver = self.driver
        driver.make_context(stream[0])
        # Under a launcher each node has GPUs of its own, though they are simulated with the same UUIDs.
        node = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or "0"
        card = f"GPU-{driver.spec.uuid(driver.cards[stream[0]])} of node {node}"
        return Transfer(call, stream, driver.timeline.tick(), card, len(lane.members))

    def _enqueue(self, call: Call, lane: Lane, stream: Stream) -> Ticket:
        driver, timeline = self.driver, self.driver.timeline
        if lane.failure:
            raise dist.DistBackendError(lane.failure)
        with timeline.lock:
            self._cards_used.add(stream[0])
            current = driver.stream(stream[0])
            driver.order(stream, after=timeline.now(current))
            driver.reveal(timeline.now(stream))
            for tensor in call.inputs:
                # Two calls may well use parts of one buffer, and then the second need not wait for the first.
                timeline.touch(stream if self._awaits(stream, tensor) else current, buffer(on_host(tensor)))
            transfer = self._transfer(call, lane, stream)
            pending = self._keep(Pending(self, lane, transfer))
            for tensor in [*call.inputs, *call.outputs]:
                driver.await_copy(tensor)
            for source in set(map(buffer, transfer.call.inputs)):
                timeline.hold(stream, source, next(_numbers), transfer.read_inputs)
            for place, output in enumerate(transfer.call.outputs):
                self._unlanded.append(entry := (stream, buffer(output), _bytes_of(output)))
                land = functools.partial(self._land, transfer, place, entry)
                timeline.hold(stream, next(_numbers), buffer(output), land, pending)
            timeline.hold(stream, next(_numbers), next(_numbers), lambda: None, pending)
            if stream == current:
                transfer.read_inputs()
            lane.launch(transfer)
            return [*stream, self._serial]

    def _keep(self, pending: "Pending") -> "Pending":
        self._serial += 1
        self._unfinished = {
            serial: kept for serial, kept in self._unfinished.items() if not kept.transfer.done
        }
        self._unfinished[self._serial] = pending
        return pending

    def _awaits(self, stream: Stream, tensor: torch.Tensor) -> bool:
        """Whether an earlier call on `stream` has yet to write to the tensor."""
        host = on_host(tensor)
        mine = _bytes_of(host)
        return any(
            (on, target) == (stream, buffer(host)) and mine.start < theirs.stop and theirs.start < mine.stop
            for on, target, theirs in self._unlanded
        )

    def _land(self, transfer: Transfer, output: int, entry: tuple[Stream, int, range]) -> None:
        self._unlanded.remove(entry)
        if transfer.done:
            transfer.land(output)


@dataclass
class Pending:
    """The host's wait for one call."""

    group: Group
    lane: Lane
    transfer: Transfer

    def has_arrived(self) -> bool:
        self.transfer.read_inputs()
        return self.transfer.done or self.lane.failure is not None

    def linger(self) -> None:
        self.group.read_inputs()
        if not self.lane.is_behind:
            self.lane.is_behind = not self.arrives_within(_LINGER_SECONDS)

    def wait(self) -> None:
        """A failure is raised once here, so that the GPU stays usable. The group itself refuses further calls."""
        if not self.lane.failure_raised:
            self.arrives_within(None)

    def arrives_within(self, seconds: float | None) -> bool:
        changed = self.group.driver.timeline.lock
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        with changed, contextlib.ExitStack() as notes:
            if not self.has_arrived():
                self.group.before_blocking()
            stall = None
            while not changed.wait_for(self.has_arrived, min(_STALL_SECONDS, deadline - time.monotonic())):
                if time.monotonic() >= deadline:
                    return False
                if stall is None or stall.transfer.done:
                    stall = self.group.stall(self.lane)
                    notes.callback(stall.end)
                if verdict := stall.verdict():
                    self.lane.fail(verdict)
        if not self.transfer.done:
            self.lane.failure_raised = True
            raise dist.DistBackendError(self.lane.failure)
        return True


def _bytes_of(host: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
    start = host.storage_offset() * host.itemsize
    return range(start, start + (last + 1) * host.itemsize)
