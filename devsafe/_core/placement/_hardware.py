"""What this process really has, found without starting the accelerator's runtime."""

import ctypes
import functools
import os
import subprocess
import sys

import torch

from devsafe._core._errors import DeviceResolutionError
from devsafe._core.placement import _masks, _ray


def backend() -> str:
    """The kind of accelerator that this torch was built for, whether or not one is present."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return "cpu"
    if accelerator.type == "cuda" and torch.version.hip:
        return "rocm"
    return accelerator.type


def device_type(backend: str) -> str:
    """torch calls ROCm devices "cuda"."""
    return backend.replace("rocm", "cuda")


def physical_count(backend: str, stated: int | None = None) -> int:
    """How many devices the driver has before any mask, unless the caller has stated that."""
    if stated is not None:
        return stated
    if _masks.masks(backend, os.environ) or _started_count(backend) is not None:
        return _count_in_child(backend, ())
    return _count(backend)


def visible(backend: str) -> list[str]:
    """The visible list of this process, checked against what torch counts."""
    env = dict(os.environ)
    in_force = tuple(_masks.masks(backend, env).items())
    started = _started_count(backend)
    if started is None and _masks.hidden_on_purpose(backend, env):
        return []
    named = _masks.visible(backend, env, _masks.UNLIMITED)
    if started is None and named and named[0].startswith("MIG-"):
        if len(named) == 1:
            return named
        # torch would start the driver to count MIG instances.
        return named[: _count_in_child(backend, in_force)]
    count = started
    if count is None:
        count = _count(backend)
    # What a mask leaves can depend on which of its entries exist.
    if count > len(named) or (backend == "xpu" and in_force and count < len(named)):
        named = _masks.visible(backend, env, physical_count(backend))
    if count == len(named):
        return named
    if not in_force or backend == "xpu":
        # Tiles, integrated GPUs and the selector's grammar make Intel's count differ from its mask.
        return _masks.visible(backend, {}, count)
    if started is not None and (count > len(named) or count != _count_in_child(backend, in_force)):
        raise DeviceResolutionError(
            f"{_masks.describe(backend, env)} was set too late: the driver had already started, "
            f"and this process still sees {count} device(s). Set the mask before Python starts, or before "
            "the first import or call that touches the accelerator (is_available() does)."
        )
    return named[:count]  # The list ends at the first entry that does not exist.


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
def _count_in_child(backend: str, masks: tuple[tuple[str, str], ...]) -> int:
    """Ask a fresh process, since a driver reads its mask only once. Slow, so only for doubtful masks."""
    env = {name: value for name, value in os.environ.items() if name not in _masks.VARIABLES.get(backend, ())}
    command = [sys.executable, "-P", "-c", "import torch; print('\\n', torch.accelerator.device_count())"]
    try:
        child = subprocess.run(command, env=env | dict(masks), capture_output=True, timeout=120, check=True)
        return int(child.stdout.split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        mask = _masks.describe(backend, os.environ)
        raise DeviceResolutionError(
            f"Could not count this machine's devices to check {mask}: {error}"
        ) from error


def ray_ids(backend: str) -> list[str] | None:
    """The devices that Ray gave this worker. None outside a worker, and in an actor that has named its own."""
    ids = _ray.assigned_ids(backend)
    if ids == [] and _ray.actor_has_set_its_mask(backend):
        return None
    return ids


def current_index(backend: str) -> int | None:
    """The calling thread's device. None until torch has started the runtime, which asking would do."""
    module = torch.get_device_module(device_type(backend))
    if hasattr(module, "is_initialized") and module.is_initialized():
        return module.current_device()
    return None
