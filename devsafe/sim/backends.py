"""Puts the simulated driver behind `torch.accelerator`, and one of `torch.cuda`, `torch.npu` and `torch.mps`."""

import types

import torch

from devsafe.sim.cuda import backend as cuda
from devsafe.sim.mps import backend as mps
from devsafe.sim.npu import backend as npu
from devsafe.sim.patching import assign
from devsafe.sim.runtime.devices import Devices
from devsafe.sim.runtime.driver import Driver
from devsafe.sim.runtime.memory import Memory
from devsafe.sim.runtime.streams import EventBase, StreamBase


def install(driver: Driver) -> None:
    driver.module = types.SimpleNamespace()  # torch's own layer keeps `_initialized`
    devices, memory = Devices(driver), Memory(driver)
    StreamBase.devices = EventBase.devices = devices
    if driver.backend != "cuda":
        cuda.hide()
    {"cuda": cuda.install, "npu": npu.install, "mps": mps.install}[driver.backend](devices, memory)
    assign(
        torch._C,
        _accelerator_isAllocatorInitialized=lambda: driver.started,
        _accelerator_emptyCache=memory.empty_cache,
        _accelerator_getDeviceStats=memory.stats,
        _accelerator_resetAccumulatedStats=memory.reset_accumulated,
        _accelerator_resetPeakStats=memory.reset_peak,
        _accelerator_getMemoryInfo=memory.free_and_total,
    )
    torch.get_device_module.cache_clear()
