"""`torch.npu`. torch has no Python layer for it, so this one has the functions that torch_npu shares with CUDA."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Self

import torch

from devsafe.sim.model.identity import Properties
from devsafe.sim.patching import assign, nothing, refusal
from devsafe.sim.runtime.devices import Devices, StreamKey
from devsafe.sim.runtime.driver import size_text
from devsafe.sim.runtime.memory import Memory
from devsafe.sim.runtime.streams import EventBase, StreamBase

Device = torch.device | str | int | None


def install(devices: Devices, memory: Memory) -> None:
    npu = _module(
        "torch.npu", _Devices(devices), _Streams(devices), _Randomness(devices), _Memory(devices, memory)
    )
    assign(
        npu,
        __path__=[],
        random=_module("torch.npu.random", _Randomness(devices)),
        memory=_module("torch.npu.memory", _Memory(devices, memory)),
        streams=_module("torch.npu.streams", _Streams(devices)),
        amp=_module("torch.npu.amp", _MixedPrecision()),
        _utils=_module("torch.npu._utils", _Indices(devices)),
        # Activation checkpointing saves the RNG state only if this is true.
        __getattr__=functools.partial(_late_attribute, devices),
    )
    del sys.modules["torch.npu"]  # torch enters it
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def _module(name: str, *parts: object) -> ModuleType:
    module = sys.modules[name] = ModuleType(name, "Part of a simulated Ascend runtime.")
    for part in parts:
        assign(module, **{name: getattr(part, name) for name in dir(type(part)) if not name.startswith("__")})
    return module


def _late_attribute(devices: Devices, name: str) -> bool:
    if name == "_initialized":
        return devices.driver.started
    raise AttributeError(
        f"torch.npu.{name} cannot be simulated by devsafe, which has the functions that torch.cuda has too."
    )


class Stream(StreamBase):
    def __new__(cls, device: Device = None, priority: int = 0, **key: int) -> Self:
        with _DeviceScope(device):
            return super().__new__(cls, priority, **key)

    npu_stream = StreamBase.cuda_stream

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())


class Event(EventBase):
    npu_event = EventBase.cuda_event


class _DeviceScope:
    def __init__(self, device: Device) -> None:
        self.idx = StreamBase.devices.driver.index(device)

    def __enter__(self) -> None:
        self.prev_idx = StreamBase.devices.exchange(self.idx)

    def __exit__(self, *exception: object) -> None:
        StreamBase.devices.restore(self.prev_idx)


class _StreamScope:
    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._before: list[StreamKey] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            devices, index = StreamBase.devices, self.stream.device_index
            self._before = [devices.current_stream(index), devices.current_stream(devices.current())]
            devices.set_stream(self.stream.stream_id, index, self.stream.device_type)

    def __exit__(self, *exception: object) -> None:
        for key in self._before:
            StreamBase.devices.set_stream(*key)


class _Part:
    """The attributes of a subclass become those of a module."""

    def __init__(self, devices: Devices) -> None:
        self._devices, self._driver = devices, devices.driver


class _Indices(_Part):
    def _get_device_index(self, device: Device, optional: bool = False, allow_cpu: bool = False) -> int:
        return self._driver.index(device)


class _Devices(_Part):
    device = _DeviceScope
    # These choose among Ascend's kernels and memory formats.
    set_compile_mode = set_option = staticmethod(nothing)
    NPUGraph = graph = staticmethod(refusal("NPU graphs", "Run the step eagerly"))

    def is_available(self) -> bool:
        return self._driver.count() > 0

    def device_count(self) -> int:
        return self._driver.count()

    def init(self) -> None:
        self._driver.start()

    _lazy_init = init

    def _lazy_call(self, callable: Callable[[], None], **kwargs: object) -> None:
        callable()

    def is_initialized(self) -> bool:
        return self._driver.started

    def _is_in_bad_fork(self) -> bool:
        return self._driver.forked

    def current_device(self) -> int:
        return self._devices.current()

    def set_device(self, device: Device) -> None:
        self._devices.select(self._driver.index(device))

    def synchronize(self, device: Device = None) -> None:
        with _DeviceScope(device):
            self._devices.synchronize()

    def _sleep(self, cycles: int) -> None:
        self._devices.sleep(cycles)

    def get_device_properties(self, device: Device = None) -> Properties:
        return self._devices.properties(self._driver.index(device))

    def get_device_name(self, device: Device = None) -> str:
        return self.get_device_properties(device).name

    def get_device_capability(self, device: Device = None) -> tuple[int, int]:
        return Properties.major, Properties.minor

    def can_device_access_peer(self, device: Device, peer_device: Device) -> bool:
        return self._devices.can_access_peer(self._driver.index(device), self._driver.index(peer_device))

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


class _Streams(_Part):
    Stream, Event = Stream, Event
    stream = StreamContext = _StreamScope

    def current_stream(self, device: Device = None) -> torch.Stream:
        return _stream_of(self._devices.current_stream(self._driver.index(device)))

    def default_stream(self, device: Device = None) -> torch.Stream:
        return _stream_of(self._devices.default_stream(self._driver.index(device)))

    def set_stream(self, stream: torch.Stream | None) -> None:
        if stream is not None:
            self._devices.set_stream(stream.stream_id, stream.device_index, stream.device_type)

    def is_current_stream_capturing(self) -> bool:
        return False


def _stream_of(key: StreamKey) -> Stream:
    return Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


class _Randomness(_Part):
    """Seeding does not start the runtime, so a program may seed before it forks or sets its mask."""

    @property
    def default_generators(self) -> tuple[torch.Generator, ...]:
        return self._devices.generators

    def manual_seed(self, seed: int) -> None:
        self.default_generators[self._driver.native.sim_device()].manual_seed(int(seed))

    def manual_seed_all(self, seed: int) -> None:
        for generator in self.default_generators:
            generator.manual_seed(int(seed))

    def seed(self) -> None:
        self.default_generators[self._driver.native.sim_device()].seed()

    def seed_all(self) -> None:
        self.manual_seed_all(self.default_generators[0].seed())

    def initial_seed(self) -> int:
        return self.default_generators[self._driver.index()].initial_seed()

    def get_rng_state(self, device: Device = "npu") -> torch.Tensor:
        return self.default_generators[self._driver.index(device)].get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: Device = "npu") -> None:
        self.default_generators[self._driver.index(device)].set_state(new_state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [self.get_rng_state(index) for index in range(self._driver.count())]

    def set_rng_state_all(self, new_states: Iterable[torch.Tensor]) -> None:
        for index, state in enumerate(new_states):
            self.set_rng_state(state, index)


class _Memory(_Part):
    def __init__(self, devices: Devices, memory: Memory) -> None:
        super().__init__(devices)
        self._memory = memory

    def memory_allocated(self, device: Device = None) -> int:
        return self.memory_stats(device).get("allocated_bytes.all.current", 0)

    def max_memory_allocated(self, device: Device = None) -> int:
        return self.memory_stats(device).get("allocated_bytes.all.peak", 0)

    def memory_stats(self, device: Device = None) -> dict[str, int]:
        return torch.accelerator.memory_stats(device)

    def memory_stats_as_nested_dict(self, device: Device = None) -> dict[str, Any]:
        return self._memory.stats(self._driver.index(device)) if self._driver.started else {}

    def reset_peak_memory_stats(self, device: Device = None) -> None:
        torch.accelerator.reset_peak_memory_stats(device)

    def reset_accumulated_memory_stats(self, device: Device = None) -> None:
        torch.accelerator.reset_accumulated_memory_stats(device)

    def memory_reserved(self, device: Device = None) -> int:
        return self.memory_stats(device).get("reserved_bytes.all.current", 0)

    def max_memory_reserved(self, device: Device = None) -> int:
        return self.memory_stats(device).get("reserved_bytes.all.peak", 0)

    memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def memory_summary(self, device: Device = None, abbreviated: bool = False) -> str:
        now, peak = self.memory_allocated(device), self.max_memory_allocated(device)
        return f"Simulated GPU: {size_text(now)} allocated, {size_text(peak)} at peak\n"

    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        return self._memory.free_and_total(self._driver.index(device))

    def set_per_process_memory_fraction(self, fraction: float, device: Device = None) -> None:
        if not isinstance(fraction, float):
            raise TypeError("Invalid type for fraction argument, must be `float`")
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._memory.set_fraction(fraction, self._driver.index(device))

    def get_per_process_memory_fraction(self, device: Device = None) -> float:
        return self._memory.fraction(self._driver.index(device))

    def get_allocator_backend(self) -> str:
        return "native"

    def empty_cache(self) -> None:
        self._memory.empty_cache()

    def ipc_collect(self) -> None:
        self._memory.collect_exports()


class _MixedPrecision:
    class autocast(torch.autocast):
        def __init__(
            self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
        ) -> None:
            super().__init__("npu", dtype, enabled, cache_enabled)

    class GradScaler(torch.amp.GradScaler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__("npu", *args, **kwargs)

    custom_fwd = staticmethod(functools.partial(torch.amp.custom_fwd, device_type="npu"))
    custom_bwd = staticmethod(functools.partial(torch.amp.custom_bwd, device_type="npu"))
