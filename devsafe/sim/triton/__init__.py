"""Triton, where it is installed. Kernels stay the `JITFunction`s that they are on a GPU, and run in its interpreter."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import torch

from devsafe._tools.inherit import when_imported
from devsafe.sim.patching import assign
from devsafe.sim.runtime.driver import Driver
from devsafe.sim.triton import libdevice


def install(driver: Driver) -> None:
    if driver.backend != "mps":
        when_imported("triton", functools.partial(_adapt, driver))


def _adapt(driver: Driver) -> None:
    try:
        importlib.import_module("triton.runtime.interpreter")
    except ImportError:  # a stand-in for Triton, or no NumPy
        return
    from devsafe.sim.triton import launch

    launch.install(driver)
    libdevice.install()
    _take_the_first_configuration()
    _replace_cuda_driver()


def _take_the_first_configuration() -> None:
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner

    def tie(self: Any, /, *args: Any, **kwargs: Any) -> list[float]:
        return [0.0, 0.0, 0.0]

    def without_cache(self: Any, key: Any, configs: Any, choose: Callable[[], None]) -> bool:
        choose()  # A real GPU must never find this choice on disk.
        return False

    assign(tuner, _bench=tie, check_disk_cache=without_cache)


def _replace_cuda_driver() -> None:
    """Triton's own compiles a module against libcuda. Programs ask it for the target and the GPU's limits."""
    nvidia = importlib.import_module("triton.backends.nvidia.driver")

    def start(self: Any) -> None:
        nvidia.GPUDriver.__init__(self)
        self.utils = types.SimpleNamespace(get_device_properties=_properties)

    assign(nvidia.CudaDriver, __init__=start, is_active=staticmethod(torch.cuda.is_available))


def _properties(index: int) -> dict[str, int]:
    gpu: Any = torch.cuda.get_device_properties(index)
    return {
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "multiprocessor_count": gpu.multi_processor_count,
        "warpSize": gpu.warp_size,
        "sm_clock_rate": gpu.clock_rate,
        "mem_clock_rate": gpu.memory_clock_rate,
        "mem_bus_width": gpu.memory_bus_width,
    }
