"""The native half of `torch.mps`, under torch's own Python layer."""

import importlib
import itertools
from typing import Self

import torch

from devsafe.sim.patching import assign, nothing, refusal, replace_everywhere
from devsafe.sim.runtime.devices import Devices
from devsafe.sim.runtime.memory import Memory
from devsafe.sim.runtime.streams import EventBase


class _Stream(torch.Stream):
    def __new__(cls, *, stream_id: int | None = None) -> Self:
        if stream_id is None:
            return super().__new__(cls, "mps:0")
        kind = torch._C._autograd.DeviceType.MPS.value
        return super().__new__(cls, stream_id=stream_id, device_index=0, device_type=kind)


def install(devices: Devices, memory: Memory) -> None:
    driver = devices.driver
    events: dict[int, EventBase] = {}
    numbers = itertools.count(1)

    def acquire_event(enable_timing: bool) -> int:
        number = next(numbers)
        events[number] = EventBase(enable_timing)
        return number

    def elapsed_time(start: int, end: int) -> float:
        events[end].synchronize()  # unlike CUDA, MPS waits
        return events[start].elapsed_time(events[end])

    def set_fraction(fraction: float) -> None:
        memory.set_fraction(fraction or 1.0, 0)  # 0 lifts the limit

    shaders = refusal("Metal shaders and captures", "Use a plain PyTorch path")
    assign(
        torch._C,
        _has_mps=True,
        _mps_is_available=lambda: True,
        _mps_is_on_macos_or_newer=lambda major, minor: True,
        _mps_get_name=lambda: devices.properties(0).name,
        _mps_get_core_count=lambda: devices.properties(0).multi_processor_count,
        _mps_get_default_generator=lambda: devices.generators[0],
        _mps_deviceSynchronize=devices.synchronize,
        _mps_sleep=devices.sleep,
        _mps_emptyCache=memory.empty_cache,
        _mps_setMemoryFraction=set_fraction,
        _mps_currentAllocatedMemory=lambda: memory.usage(0).bytes.current,
        _mps_driverAllocatedMemory=lambda: memory.usage(0).reserved.current,
        _mps_recommendedMaxMemory=lambda: driver.spec.memory,
        _mps_maxBufferLength=lambda: driver.spec.memory,
        _mps_acquireEvent=acquire_event,
        _mps_releaseEvent=events.pop,
        _mps_recordEvent=lambda number, stream_id=0: events[number].record(_Stream(stream_id=stream_id)),
        _mps_waitForEvent=lambda number, stream_id=0: events[number].wait(_Stream(stream_id=stream_id)),
        _mps_queryEvent=lambda number: events[number].query(),
        _mps_synchronizeEvent=lambda number: events[number].synchronize(),
        _mps_elapsedTimeOfEvents=elapsed_time,
        _mps_profilerStartTrace=nothing,
        _mps_profilerStopTrace=nothing,
        _mps_isCaptureEnabled=lambda: False,
        _mps_isCapturing=lambda: False,
        _mps_startCapture=shaders,
        _mps_stopCapture=nothing,
        _mps_compileShader=shaders,
        _mps_loadMetalllib=shaders,
        _mps_loadMetallibFromPath=shaders,
        _mps_host_alias_storage=refusal("A host alias of MPS memory", "Copy with .cpu()"),
    )
    assign(torch.mps, _is_in_bad_fork=lambda: driver.forked, _default_mps_generator=None)
    for name in ("is_available", "is_macos_or_newer", "is_macos13_or_newer"):
        getattr(torch.backends.mps, name).cache_clear()
    if hasattr(torch.mps, "streams"):
        _install_streams()


def _install_streams() -> None:
    """Only recent releases have them. A class cannot change its native base, so torch's module is run again."""
    select, current = torch.accelerator.set_stream, torch.accelerator.current_stream
    assign(torch._C, _MPSStreamBase=_Stream, _mps_setStream=select, _mps_getCurrentStream=current)
    streams = importlib.reload(importlib.import_module("torch.mps.streams"))
    names = ("Stream", "stream", "current_stream", "default_stream", "set_stream")
    replace_everywhere(*((getattr(torch.mps, name), getattr(streams, name)) for name in names))
