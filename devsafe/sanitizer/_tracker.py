"""Turns tensors and operators into the plain values that the rules on ordering take."""

import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer import _private, _wording
from devsafe.sanitizer._arrays import Arrays
from devsafe.sanitizer._findings import Finding
from devsafe.sanitizer._journal import Journal
from devsafe.sanitizer._operators import Operator, indexing_waits, tensors_in
from devsafe.sanitizer._order import Access, Buffer, Clock, Order, Stream
from devsafe.sanitizer._ranks import Ranks
from devsafe.sanitizer._regions import Region, span
from devsafe.sanitizer._sites import Place, here

_MIXED = re.compile(r"same device|devices|device type|Input type|\bon (the )?(cpu|cuda|mps|npu|xpu)", re.I)


class Memory(weakref.ref):
    """A storage, held weakly. It is known by identity, since its address can change and is reused."""

    __slots__ = ("buffer", "device", "index", "key")
    buffer: Buffer
    device: str
    index: int | None  # None on the host
    key: int


def region(tensor: torch.Tensor) -> Region:
    return (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)  # type: ignore[return-value]


def _download_blocks(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whatever non_blocking says, the host scatters into gaps itself, and CUDA waits for pageable memory."""
    if source.is_cpu or not target.is_cpu:
        return False
    return span(region(target)) is None or (source.is_cuda and not target.is_pinned())


class Tracker:
    """The state of one process. Callers hold `lock`."""

    def __init__(self, journal: Journal, on_new_backend: Callable[[], None]) -> None:
        self.journal = journal
        self.on_new_backend = on_new_backend
        self.watched_types = {"cpu": True, "meta": False}
        self.events: dict[int, dict[str, Any]] = {}
        self.lock = threading.RLock()
        self.order = Order(lambda race: self.add(_wording.race(race)))
        self.ranks = Ranks()
        self.arrays = Arrays(self.add)
        self.memories: dict[int, Memory] = {}
        self.collectives = Stream("", "")  # has waited for the streams of all collectives so far
        self.backward: Stream | None = None  # where the running backward pass last did something

    def add(self, finding: Finding) -> None:
        self.journal.add(finding)

    def memory(self, tensor: torch.Tensor, created: Place | None = None) -> Memory | None:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):  # Sparse and other opaque layouts.
            return None
        return self.memories.get(id(storage)) or self.track(storage, created)

    def track(self, storage: torch.UntypedStorage, created: Place | None = None) -> Memory | None:
        if known := self.memories.get(id(storage)):
            return known
        device = storage.device
        if device.type not in self.watched_types:
            accelerator = torch.accelerator.current_accelerator()
            self.watched_types[device.type] = accelerator is not None and accelerator.type == device.type
            self.on_new_backend()
        if not self.watched_types[device.type]:
            return None
        memory = self.memories[id(storage)] = Memory(storage, self._freed)
        memory.key, memory.buffer = id(storage), Buffer(created)
        memory.device, memory.index = str(device), None if device.type == "cpu" else device.index or 0
        return memory

    def _freed(self, memory: Memory) -> None:
        # Any thread may get here at any moment, so this takes no lock and only pops and appends.
        self.memories.pop(memory.key, None)
        buffer = memory.buffer
        if buffer.home and len(buffer.accesses) > (buffer.home in buffer.accesses):
            self.order.free(buffer, here())

    def stream(self, device: str, index: int) -> Stream:
        """The calling thread's current stream on that device."""
        stream = self.order.stream(device, _private.current_stream(index).stream_id)
        if self.backward is not stream and self.backward and _private.in_backward():
            # Autograd orders its nodes across streams, with events that Python cannot see.
            stream.wait(self.backward.clock())
            self.backward = stream
        return stream

    def host_wait(self, clock: Clock) -> None:
        self.order.host_wait(clock)
        self.arrays.check_finished()

    def operator(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        place = here()
        if operator.copies:
            self._copies(operator, args, kwargs, result, place)
        elif operator.name == "record_stream":
            self._record_stream(*args)
        elif operator.name == "set_":
            self._adopt(args[0], place)
        else:
            self._compute(operator, args, kwargs, result, place)

    def _compute(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, place: Place
    ) -> None:
        inputs = [
            (tensor, memory, write)
            for position, keyword, write in operator.touched
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(keyword))
            if (memory := self.memory(tensor))
        ]
        uses = inputs
        if operator.allocates:
            uses = inputs.copy()
            for tensor in tensors_in(result):
                if (memory := self._allocated(tensor, inputs, place)) and operator.fills:
                    uses.append((tensor, memory, True))
        stream = None
        for tensor, memory, write in uses:
            if memory.index is None:
                self._host_access(tensor, memory, write, place)
                continue
            if stream is None or stream.device != memory.device:
                stream = self.stream(memory.device, memory.index)
                stream.tick += 1
            self._stream_access(stream, tensor, memory, write, place)
        if stream is None:
            return
        if operator.collective:
            self.collectives.wait(stream.clock())
        waits = operator.waits and kwargs.get("output_size") is None
        if waits or (operator.indexes and indexing_waits(operator, args)):
            self.host_wait(stream.clock())

    def _allocated(self, tensor: torch.Tensor, inputs: list[Any], place: Place) -> Memory | None:
        """The memory of an operator's result, unless the operator has only handed back an old one."""
        memory = self.memory(tensor, place)
        if memory is None or memory.buffer.created is not place:
            return None
        for _, parent, _ in inputs:
            if parent.device == memory.device:
                memory.buffer.origin = parent.buffer.origin or place
                break
        else:
            self._check_card(tensor, memory, place)
        if memory.index is not None:
            stream = memory.buffer.home = self.stream(memory.device, memory.index)
            if stream.freed:
                self.order.allocate(stream, place)
        return memory

    def _adopt(self, tensor: torch.Tensor, place: Place) -> None:
        """Unpickling allocates a bare storage, which first shows when a tensor is pointed at it."""
        memory = self.memory(tensor, place)
        if memory and memory.buffer.created is place:
            self._check_card(tensor, memory, place)

    def _check_card(self, tensor: torch.Tensor, memory: Memory, place: Place) -> None:
        if memory.index is not None and tensor.numel() and (wrong := self.ranks.objection(memory.index)):
            self.add(_wording.wrong_card(memory.device, *wrong, place))

    def _record_stream(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        if memory := self.memory(tensor):
            user = self.order.stream(str(stream.device), stream.stream_id)
            memory.buffer.recorded = tuple({*memory.buffer.recorded, user})

    def _host_access(self, tensor: torch.Tensor, memory: Memory, write: bool, place: Place) -> None:
        if memory.buffer.accesses:
            self.order.host_access(memory.buffer, region(tensor), write, place)
            if write:
                self.arrays.forget(memory.buffer)

    def _stream_access(
        self, stream: Stream, tensor: torch.Tensor, memory: Memory, write: bool, place: Place
    ) -> None:
        buffer = memory.buffer
        if buffer.home is not stream and self.backward and stream not in buffer.recorded:
            buffer.recorded += (stream,)  # Autograd calls record_stream itself.
        if not tensor.is_nested:
            self.order.stream_access(stream, buffer, region(tensor), write, place)

    def read(self, tensor: torch.Tensor, place: Place) -> None:
        """The host takes the tensor's values without an operator."""
        memory = self.memory(tensor)
        if memory and memory.index is None:
            self._host_access(tensor, memory, False, place)
        elif memory and memory.index is not None:
            stream = self.stream(memory.device, memory.index)
            stream.tick += 1
            self._stream_access(stream, tensor, memory, False, place)
            self.host_wait(stream.clock())

    def _copies(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, place: Place
    ) -> None:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        targets, sources = (result, args[0]) if operator.allocates else args[:2]
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=False):
            origin = self.memory(source)
            if operator.allocates:
                self._allocated(target, [(source, origin, False)] if origin else [], place)
            if origin and (destination := self.memory(target)) and target.numel() and not target.is_nested:
                late = non_blocking and (operator.allocates or not _download_blocks(source, target))
                self._copy(source, origin, target, destination, late, place)

    def _copy(
        self,
        source: torch.Tensor,
        origin: Memory,
        target: torch.Tensor,
        destination: Memory,
        non_blocking: bool,
        place: Place,
    ) -> None:
        ends = [self.stream(end.device, end.index) for end in (origin, destination) if end.index is not None]
        if not ends:
            self._host_access(source, origin, False, place)
            self._host_access(target, destination, True, place)
            return
        # Between cards, torch runs the copy on the source's stream and orders the target's around it.
        stream, far = ends[0], ends[-1]
        if far is not stream:
            stream.wait(far.clock())
        stream.tick += 1
        if origin.index is not None:
            self._stream_access(stream, source, origin, False, place)
        else:
            self._upload(stream, source, origin, non_blocking, place)
        self._stream_access(stream, target, destination, True, place)
        if far is not stream:
            far.wait(stream.clock())
        if destination.index is None:
            self.arrays.forget(destination.buffer)
        if len(ends) == 1 and not non_blocking:
            self.host_wait(stream.clock())

    def _upload(
        self, stream: Stream, source: torch.Tensor, origin: Memory, non_blocking: bool, place: Place
    ) -> None:
        if span(region(source)) is None:  # The host packs it first.
            self._host_access(source, origin, False, place)
        elif non_blocking and (stream.device.startswith("mps") or source.is_pinned()):
            self._stream_access(stream, source, origin, False, place)
            copy = Access(stream, False, stream.tick, place)
            self.arrays.watch(source.untyped_storage(), origin.buffer, region(source), copy)
        else:  # The driver has taken the bytes by the time that the call returns.
            self.order.stream_check(stream, origin.buffer, region(source), False, place)

    def failed(self, name: str, values: list[Any], error: Exception) -> None:
        """Name the stray tensor, if that is what torch has refused."""
        tensors = tensors_in(values)
        # torch accepts a scalar on the host nearly everywhere, so it is the last suspect.
        suspects = [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu]
        suspects = suspects if len({tensor.device for tensor in suspects}) > 1 else tensors
        devices = [tensor.device for tensor in suspects]
        cards = [device for device in devices if device.index is not None and device.type != "cpu"]
        if len(set(devices)) < 2 or not cards or not _MIXED.search(str(error)):
            return
        current = torch.accelerator.current_device_index()
        target = max(cards, key=lambda card: (cards.count(card), card.index == current))
        # Indices may be on the host, so a tensor of floats is the likelier culprit.
        stray = max((tensor for tensor in suspects if tensor.device != target), key=torch.is_floating_point)
        memory = self.memory(stray)
        created, origin = (memory.buffer.created, memory.buffer.origin) if memory else (None, None)
        what = f"a {stray.device} tensor ({str(stray.dtype).removeprefix('torch.')} {tuple(stray.shape)})"
        self.add(_wording.mixed_devices(name, what, str(target), here(), created, origin))
