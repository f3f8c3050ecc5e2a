"""Attaches this process's torch to a machine."""

import functools
import os
import platform
from typing import Any

import torch

from devsafe.sim import backends, compiler, extensions, kernels, profiler, refusals, triton, vendors
from devsafe.sim.model.machine import Machine
from devsafe.sim.nccl import backend as distributed
from devsafe.sim.runtime import copies, storages
from devsafe.sim.runtime.driver import Driver


def attach(machine: Machine) -> Driver:
    if torch.cuda.is_initialized() or hasattr(torch, "npu"):
        raise RuntimeError(
            "This process already uses a real accelerator. Install the simulator before any device work, "
            "or start the program with `devsafe sim -- COMMAND`."
        )
    driver = Driver(machine)
    copies.install(driver)
    kernels.install(driver.backend)
    backends.install(driver)
    storages.install(driver.backend)
    distributed.install(driver)
    extensions.install(driver)
    refusals.install()
    triton.install(driver)
    compiler.install(driver.backend)
    profiler.install(driver.backend)
    vendors.install(machine)
    _run_backward_on_the_calling_thread()
    if machine.spec.platform == "wsl2":
        _look_like_wsl2()
    return driver


def _run_backward_on_the_calling_thread() -> None:
    """Autograd counts the devices at its first use, which may have come before the simulator."""
    run = torch.autograd.graph._engine_run_backward

    @functools.wraps(run)
    def run_here(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)

    torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward = run_here


def _look_like_wsl2() -> None:
    real = os.uname()
    ours = os.uname_result((real.sysname, real.nodename, "5.15.167.4-microsoft-standard-WSL2", *real[3:]))
    os.uname = lambda: ours
    platform._uname_cache = None  # type: ignore[attr-defined]
    os.environ.setdefault("WSL_DISTRO_NAME", "Ubuntu")
