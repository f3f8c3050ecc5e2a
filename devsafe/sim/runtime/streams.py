"""The native bases of a vendor's Stream and Event classes, on top of torch's generic ones."""

import os
import weakref
from typing import Any, ClassVar, Self

import torch

from devsafe.sim.patching import refusal
from devsafe.sim.runtime.devices import Devices, StreamKey

_no_ipc = refusal(
    "Sharing this backend's events between processes", "Synchronize, then signal the other process"
)
_HANDLE_SIZE = 64
_foreign_stream = refusal("A stream that another library made", "Use one of torch's own streams")
_LOWEST, _HIGHEST = 0, -3
_priorities: dict[tuple[int, int], int] = {}  # by stream id and device index
_by_handle: dict[int, StreamKey] = {}  # the handles that the program has been given


def handle_of(key: StreamKey) -> int:
    """A number that stands for the runtime's pointer. As there, a default stream's is 0."""
    stream_id, index, _ = key
    if not stream_id:
        return 0
    handle = stream_id << 8 | index
    _by_handle[handle] = key
    return handle


def stream_at(handle: int, index: int) -> StreamKey:
    if not handle:
        return StreamBase.devices.default_stream(index)
    return _by_handle.get(handle) or _foreign_stream()


class StreamBase(torch.Stream):
    devices: ClassVar[Devices]

    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **key: int) -> Self:
        if key:
            return super().__new__(cls, **key)
        index = cls.devices.current()
        if stream_ptr is not None:
            stream_id, index, device_type = stream_at(stream_ptr, index)
            return super().__new__(cls, stream_id=stream_id, device_index=index, device_type=device_type)
        priority = min(_LOWEST, max(_HIGHEST, priority))
        stream = super().__new__(cls, torch.device(cls.devices.driver.backend, index), priority=priority)
        _priorities[stream.stream_id, index] = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return handle_of((self.stream_id, self.device_index, self.device_type))

    native_handle = cuda_stream

    @property
    def priority(self) -> int:
        return _priorities.get((self.stream_id, self.device_index), _LOWEST)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return _LOWEST, _HIGHEST


class EventBase(torch.Event):
    devices: ClassVar[Devices]
    _timed: bool
    _interprocess: bool
    _handle: bytes | None = None  # once it is shared

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Self:
        event = super().__new__(cls, enable_timing=enable_timing)
        event._timed, event._interprocess = enable_timing, interprocess
        return event

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return super().device if self.event_id else None

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds of the simulator's time, which say nothing about a device's."""
        driver = self.devices.driver
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end_event.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (driver.query_event(self.event_id) and driver.query_event(end_event.event_id)):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return driver.nanoseconds_between(self.event_id, end_event.event_id) / 1e6

    def ipc_handle(self) -> bytes:
        driver = self.devices.driver
        if driver.backend != "cuda":
            _no_ipc()
        if self._timed or not self._interprocess:
            raise driver.error(
                "invalid resource handle\nA shared event needs interprocess=True and enable_timing=False."
            )
        if self._handle is None:
            self._share(os.urandom(_HANDLE_SIZE))
            driver.finish_event(self.event_id)
        assert self._handle is not None
        return self._handle

    @classmethod
    def from_ipc_handle(cls, device: Any, ipc_handle: bytes) -> Self:
        driver = cls.devices.driver
        if driver.backend != "cuda":
            _no_ipc()
        if len(ipc_handle) != _HANDLE_SIZE:
            raise RuntimeError(
                f"ipc_handle expects bytes-like object of size {_HANDLE_SIZE}, but got {len(ipc_handle)}"
            )
        event = cls(interprocess=True)
        event._share(ipc_handle, driver.index(device))
        return event

    def _share(self, handle: bytes, index: int = -1) -> None:
        driver = self.devices.driver
        if not self.event_id:  # it gets its number and its GPU from a first record, which is of no work
            stream_id, index, device_type = self.devices.default_stream(index)
            torch.Event.record(self, torch.Stream(stream_id, index, device_type))
            driver.clear_event(self.event_id)
        self._handle = handle
        driver.shared_events.add(self.event_id)
        weakref.finalize(self, driver.shared_events.discard, self.event_id)

    def __reduce__(self) -> Any:
        raise TypeError(f"cannot pickle {type(self).__name__!r} object")
