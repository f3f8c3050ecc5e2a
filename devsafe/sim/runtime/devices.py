"""Devices, streams and generators by index: the calls that a vendor's Python layer makes into native code."""

import functools
import warnings
from collections.abc import Callable

import torch

from devsafe.sim.model.identity import Properties
from devsafe.sim.runtime.driver import Driver

StreamKey = tuple[int, int, int]  # stream id, device index, device type: torch's order


class Devices:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        type_name = {"cuda": "CUDA", "npu": "PrivateUse1", "mps": "MPS"}[driver.backend]
        self.device_type = int(getattr(torch._C._autograd.DeviceType, type_name))
        self.generators = tuple(self._generator(index) for index in range(driver.spec.devices))
        self._sync_debug_mode = 0
        self._watchers: list[Callable[[str], None]] = []

    def _generator(self, index: int) -> torch.Generator:
        generator = torch.Generator(torch.device(self.driver.backend, index))
        generator.seed()
        self.driver.native.sim_set_generator(index, generator._cdata)  # type: ignore[attr-defined]
        return generator

    def current(self) -> int:
        return self.driver.index()

    def select(self, index: int) -> None:
        index = self.driver.index(index)
        self.driver.native.sim_set_device(index)
        self.driver.make_context(index)

    def exchange(self, index: int) -> int:
        """Enter a device's scope. The runtime is not called for the current device, so that gets no context."""
        if index < 0:
            return -1
        before = self.current()
        if index != before:
            self.select(index)
        return before

    def restore(self, index: int) -> int:
        """Leave a device's scope. torch takes care that this makes no context."""
        if index < 0:
            return -1
        before = self.current()
        self.driver.native.sim_set_device(self.driver.index(index))
        return before

    def properties(self, index: int) -> Properties:
        index = self.driver.index(index)
        return Properties.of(self.driver.spec, self.driver.cards[index])

    def can_access_peer(self, index: int, peer: int) -> bool:
        return self.driver.spec.peer_access and self.driver.index(index) != self.driver.index(peer)

    def synchronize(self) -> None:
        index = self.current()
        self.driver.make_context(index)
        self.driver.wait_device(index)

    def sleep(self, cycles: int) -> None:
        self.driver.sleep(self.current())

    def current_stream(self, index: int) -> StreamKey:
        index, stream = self.driver.stream(self.driver.index(index))
        return stream, index, self.device_type

    def default_stream(self, index: int) -> StreamKey:
        return 0, self.driver.index(index), self.device_type

    def set_stream(self, stream_id: int, device_index: int, device_type: int) -> None:
        if device_type != self.device_type:
            raise RuntimeError(
                f"Expected a {self.driver.backend} stream, but got one of another device type."
            )
        self.exchange(device_index)
        self.driver.native.sim_set_stream(device_index, stream_id)

    def sync_debug_mode(self) -> int:
        return self._sync_debug_mode

    def set_sync_debug_mode(self, mode: int) -> None:
        """1 warns, and 2 raises, whenever the host waits for a stream."""
        if mode not in (0, 1, 2):
            raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
        self._sync_debug_mode = mode
        self.before_waits(self._report_wait)

    def _report_wait(self, question: str) -> None:
        if question != "wait_stream":
            return
        message = f"called a synchronizing {self.driver.backend.upper()} operation"
        if self._sync_debug_mode == 2:
            raise RuntimeError(message)
        if self._sync_debug_mode == 1:
            warnings.warn(message, stacklevel=3)

    def before_waits(self, watcher: Callable[[str], None]) -> None:
        """From now on, tell `watcher` the name of the driver's method whenever the host is about to wait."""
        if watcher in self._watchers:
            return
        self._watchers.append(watcher)
        for question in ("wait_device", "wait_stream", "wait_event"):
            answer = getattr(self.driver, question)
            setattr(self.driver, question, functools.partial(_watched, watcher, question, answer))


def _watched(
    watcher: Callable[[str], None], question: str, answer: Callable[..., None], *numbers: int
) -> None:
    watcher(question)
    answer(*numbers)
