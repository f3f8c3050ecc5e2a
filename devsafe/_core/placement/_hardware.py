"""What this process really has, found without starting the accelerator's runtime."""

import ctypes
import functools
import os
import subprocess
import sys

import torch

from devsafe._core._errors import DeviceResolutionError
from devsafe._core.placement import _masks


def backend() -> str:
    """The kind of accelerator that this torch was built for, whether or not one is present."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return "cpu"
    if torch.version.hip:
        return "rocm"
    return accelerator.type


def device_type(backend: str) -> str:
    """torch calls ROCm devices "cuda"."""
    return backend.replace("rocm", "cuda")


def visible(backend: str) -> list[str]:
    """The visible list of this process, checked against what torch counts."""
    named = _masks.visible(backend, os.environ, _masks.UNLIMITED)
    count = _started_count(backend)
    if count is None:
        # torch would start the driver to count MIG instances.
        if _masks.hidden_on_purpose(backend, os.environ) or "MIG-" in "".join(named):
            return named
        count = _count(backend)
    if count <= len(named):
        return named[:count]  # The list ends at the first entry that does not exist.
    if backend == "xpu":  # A GPU's tiles may count as devices.
        return _masks.visible(backend, {}, count)
    raise DeviceResolutionError(
        f"{_masks.describe(backend, os.environ)} was set too late, or is mistyped: this process sees {count} "
        "device(s). Set the mask before Python starts, or before the first import or call that touches the "
        "accelerator (is_available() does)."
    )


def _count(backend: str) -> int:
    try:
        return torch.accelerator.device_count()
    except (RuntimeError, ValueError) as error:
        mask = _masks.describe(backend, os.environ)
        raise DeviceResolutionError(f"torch cannot count its devices under {mask}: {error}") from None


def _started_count(backend: str) -> int | None:
    """The count that the driver fixed when it started. None if it has not started."""
    if current_index(backend) is not None:
        return _count(backend)
    if backend != "cuda" or sys.platform != "linux":
        return None
    try:  # is_available() or another library can start the driver without torch recording it.
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None
    count = ctypes.c_int()
    # This call fails before cuInit, and starts nothing.
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return None
    return count.value


@functools.cache
def physical_count(backend: str, stated: int | None) -> int:
    """How many devices the driver has before any mask. Under one, only a fresh process can count them."""
    if stated is not None:
        return stated
    if not _masks.masks(backend, os.environ):
        return _count(backend)
    env = {name: value for name, value in os.environ.items() if name not in _masks.VARIABLES[backend]}
    program = "import torch; print('\\n', torch.accelerator.device_count())"
    return int(
        subprocess.check_output([sys.executable, "-P", "-c", program], env=env, timeout=120).split()[-1]
    )


def current_index(backend: str) -> int | None:
    """The calling thread's device. None until torch has started the runtime, which asking would do."""
    module = torch.get_device_module(device_type(backend))
    if hasattr(module, "is_initialized") and module.is_initialized():
        return module.current_device()
    return None
