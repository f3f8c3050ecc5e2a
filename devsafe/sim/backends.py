"""Puts the simulated driver behind `torch.cuda`, `torch.npu` or `torch.mps`, and `torch.accelerator`."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from devsafe.sim import legacy
from devsafe.sim.device_api import Devices, Randomness, Streams, public
from devsafe.sim.driver import Driver
from devsafe.sim.ipc import Ipc
from devsafe.sim.memory_api import Memory


def install(driver: Driver) -> None:
    api = public(Devices(driver), Streams(driver), Randomness(driver), Memory(driver))
    if driver.backend != "cuda":
        _set(torch.cuda, is_available=lambda: False, device_count=lambda: 0)  # hide any real card
    {"cuda": _cuda, "npu": _npu, "mps": _mps}[driver.backend](driver, api)
    _set(
        torch._C,
        _accelerator_isAllocatorInitialized=api["is_initialized"],
        _accelerator_emptyCache=api["empty_cache"],
        _accelerator_getDeviceStats=api["memory_stats_as_nested_dict"],
        _accelerator_resetAccumulatedStats=api["reset_accumulated_memory_stats"],
        _accelerator_resetPeakStats=api["reset_peak_memory_stats"],
        _accelerator_getMemoryInfo=api["mem_get_info"],
    )
    torch.get_device_module.cache_clear()
    driver.module = getattr(torch, driver.backend)


def _set(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _replace(module: ModuleType, api: dict[str, Any]) -> None:
    _set(module, **{name: value for name, value in api.items() if hasattr(module, name)})


def _cuda(driver: Driver, api: dict[str, Any]) -> None:
    del api["device"]  # torch's class works as it is, and code tests for it with isinstance
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams):
        _replace(module, api)

    def register(address: int, nbytes: int, flags: int = 0) -> int:
        driver.start()
        torch.empty(1, device="cpu", pin_memory=True)  # until then torch takes nothing for pinned
        driver.native.sim_pin(address, nbytes)
        return 0

    runtime = SimpleNamespace(
        cudaHostRegister=register,
        cudaHostUnregister=lambda address: register(address, 0),
        cudaMemGetInfo=api["mem_get_info"],
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
        cudaError=SimpleNamespace(success=0),
    )
    _set(torch.cuda, _cudart=runtime, cudart=lambda: runtime)
    markers = ("rangePushA", "rangePop", "markA", "rangeStartA", "rangeEnd")
    _set(torch.cuda.nvtx, _nvtx=SimpleNamespace(**dict.fromkeys(markers, lambda *_: 0)))
    _set(torch.backends.cuda, is_built=lambda: True)
    _set(
        torch.backends.cudnn, is_available=lambda: False, is_acceptable=lambda _: False, version=lambda: None
    )
    Ipc(driver).install()
    legacy.install()


def _npu(driver: Driver, api: dict[str, Any]) -> None:
    module = ModuleType("torch.npu", "A simulated Ascend runtime.")
    _set(
        module, **api, _utils=SimpleNamespace(_get_device_index=lambda device, *_, **__: driver.index(device))
    )
    torch._register_device_module("npu", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def _mps(driver: Driver, api: dict[str, Any]) -> None:
    memory = api["memory_allocated"]
    _replace(torch.mps, api)
    _set(
        torch.mps,
        current_allocated_memory=memory,
        driver_allocated_memory=memory,
        recommended_max_memory=lambda: driver.spec.memory,
        _get_default_mps_generator=lambda: api["default_generators"][0],
    )
    _set(sys.modules["torch.mps.event"], Event=api["Event"])
    _set(torch.backends.mps, is_available=api["is_available"], is_built=lambda: True)
    _set(torch.backends.mps, is_macos_or_newer=lambda *_: True, is_macos13_or_newer=lambda *_: True)
