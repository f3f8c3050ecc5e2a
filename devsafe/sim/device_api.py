"""The functions of `torch.cuda`, which `torch.npu` and `torch.mps` share, name for name."""

import contextlib
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from devsafe.sim.driver import Driver
from devsafe.sim.streams import Event, Stream

Device = torch.device | str | int | None


@dataclass(frozen=True)
class Properties:
    name: str
    uuid: uuid.UUID
    total_memory: int
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    L2_cache_size: int = 40 * 2**20
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = ""


class _Scope(contextlib.ContextDecorator):
    """A context that can be entered again, as torch's device and stream contexts can."""

    def __init__(self, enter: Callable[[], Callable[[], None]]) -> None:
        self._enter = enter
        self._undo: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self._undo.append(self._enter())

    def __exit__(self, *exception: object) -> None:
        self._undo.pop()()


class Devices:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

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
        return self._driver.index()

    def set_device(self, device: Device) -> None:
        self._driver.native.sim_set_device(self._driver.index(device))

    def _exchange_device(self, device: int) -> int:
        if device < 0:
            return -1
        before = self.current_device()
        self.set_device(device)
        return before

    _maybe_exchange_device = _exchange_device

    def device(self, device: Device) -> _Scope:
        def enter() -> Callable[[], None]:
            before = self.current_device()
            self.set_device(device)
            return lambda: self.set_device(before)

        return _Scope(enter)

    def synchronize(self, device: Device = None) -> None:
        torch.accelerator.synchronize(self._driver.index(device))

    def _sleep(self, cycles: int) -> None:
        """Nothing to do: a simulated stream is already as slow as a stream can be."""

    def get_device_properties(self, device: Device = None) -> Properties:
        spec, index = self._driver.spec, self._driver.index(device)
        card = self._driver.cards[index]
        return Properties(f"devsafe simulated {spec.backend}", uuid.UUID(spec.uuid(card)), spec.memory, card)

    def get_device_name(self, device: Device = None) -> str:
        return self.get_device_properties(device).name

    def get_device_capability(self, device: Device = None) -> tuple[int, int]:
        properties = self.get_device_properties(device)
        return properties.major, properties.minor

    def can_device_access_peer(self, device: Device, peer_device: Device) -> bool:
        return self._driver.spec.peer_access and self._driver.index(device) != self._driver.index(peer_device)

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


class Streams:
    Stream, Event = Stream, Event

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._type = int(
            getattr(
                torch._C._autograd.DeviceType,
                {"npu": "PrivateUse1"}.get(driver.backend, driver.backend.upper()),
            )
        )

        Event.nanoseconds_between = driver.nanoseconds_between

    def _wrap(self, index: int, stream: int) -> torch.Stream:
        return Stream(stream_id=stream, device_index=index, device_type=self._type)

    def current_stream(self, device: Device = None) -> torch.Stream:
        return self._wrap(*self._driver.stream(self._driver.index(device)))

    def default_stream(self, device: Device = None) -> torch.Stream:
        return self._wrap(self._driver.index(device), 0)

    def set_stream(self, stream: torch.Stream | None) -> None:
        if stream is not None:
            self._driver.native.sim_set_device(self._driver.index(stream.device))
            self._driver.native.sim_set_stream(stream.device_index, stream.stream_id)

    def stream(self, stream: torch.Stream | None) -> _Scope:
        def enter() -> Callable[[], None]:
            before = [self.current_stream(stream.device), self.current_stream()] if stream else []
            self.set_stream(stream)

            def undo() -> None:
                for earlier in before:
                    self.set_stream(earlier)

            return undo

        return _Scope(enter)

    def is_current_stream_capturing(self) -> bool:
        return False


class Randomness:
    """Seeding does not start the runtime, so a program may seed before it forks or sets its mask."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        cards = range(driver.spec.devices)
        self.default_generators = tuple(
            torch.Generator(torch.device(driver.backend, index)) for index in cards
        )
        for index, generator in enumerate(self.default_generators):
            generator.seed()
            driver.native.sim_set_generator(index, generator._cdata)  # type: ignore[attr-defined]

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

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        return self.default_generators[self._driver.index(device)].get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: Device = None) -> None:
        self.default_generators[self._driver.index(device)].set_state(new_state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [self.get_rng_state(index) for index in range(self._driver.count())]

    def set_rng_state_all(self, new_states: Iterable[torch.Tensor]) -> None:
        for index, state in enumerate(new_states):
            self.set_rng_state(state, index)


def public(*parts: object) -> dict[str, Any]:
    """The attributes that `parts` offer to a device module."""
    hidden = ("_driver", "_type", "_wrap", "_usage")
    return {
        name: getattr(part, name)
        for part in parts
        for name in dir(part)
        if not name.startswith("__") and name not in hidden
    }
