"""The vendors' Stream and Event classes, on top of torch's generic ones."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        if device is None or isinstance(device, int):
            accelerator = torch.accelerator.current_accelerator()
            assert accelerator is not None
            device = (
                torch.device(accelerator.type, device) if device is not None and device >= 0 else accelerator
            )
        return super().__new__(cls, torch.device(device), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    npu_stream = cuda_stream
    priority = 0

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        raise NotImplementedError(
            "A simulated stream has no native handle: custom kernels cannot be simulated."
        )

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def __repr__(self) -> str:
        return f"<simulated Stream device={self.device} id={self.stream_id}>"


class Event(torch.Event):
    nanoseconds_between: Callable[[int, int], int]  # the driver's
    _timed: bool

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> "Event":
        event = super().__new__(cls, enable_timing=enable_timing)
        event._timed = enable_timing
        return event

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds of the simulator's time, which say nothing about a device's."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end_event.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return Event.nanoseconds_between(self.event_id, end_event.event_id) / 1e6

    def ipc_handle(self) -> bytes:
        raise NotImplementedError(
            "Events shared between processes cannot be simulated. Synchronize, then signal."
        )

    def __reduce__(self) -> Any:
        return self.ipc_handle()
