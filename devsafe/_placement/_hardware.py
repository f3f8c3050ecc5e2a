"""What this process really has, found without starting the accelerator's runtime."""

import ctypes
import functools
import os
import subprocess
import sys

import torch

from devsafe._errors import DeviceResolutionError
from devsafe._placement import _masks

_COUNT = "import torch; print('\\n', torch.accelerator.device_count())"


def backend() -> str:
    """The kind of accelerator that this torch was built for, whether or not one is present."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return "cpu"
    return "rocm" if accelerator.type == "cuda" and torch.version.hip else accelerator.type


def physical_count(backend: str) -> int:
    """How many devices the driver has before any mask."""
    if _masks.masks(backend, os.environ) or _started_count(backend) is not None:
        return _count_in_child(backend, ())
    return _count(backend)


def visible(backend: str) -> list[str]:
    """The visible list of this process, checked against what torch counts."""
    env = dict(os.environ)
    in_force = tuple(_masks.masks(backend, env).items())
    started = _started_count(backend)
    if not in_force:
        return _masks.visible(backend, env, _count(backend) if started is None else started)
    if started is None and _masks.hidden_on_purpose(backend, env):
        return []
    named = _masks.visible(backend, env, _masks.UNLIMITED)
    if started is None and named and named[0].startswith("MIG-"):
        # torch starts the driver to count MIG instances.
        return named[: 1 if len(named) == 1 else _count_in_child(backend, in_force)]
    count = _count(backend) if started is None else started
    if count > len(named) or (backend == "xpu" and count < len(named)):
        named = _masks.visible(backend, env, physical_count(backend))
    if count == len(named):
        return named
    if backend == "xpu":
        # Tiles, integrated GPUs and the selector's grammar make Intel's count differ from its mask.
        return _masks.visible(backend, {}, count)
    if started is not None and (count > len(named) or count != _count_in_child(backend, in_force)):
        raise DeviceResolutionError(
            f"{_masks.describe(backend, env)} was set too late: the driver had already started, "
            f"and this process still sees {count} device(s). Set the mask before Python starts, or before "
            "the first import or call that touches the accelerator (is_available() does)."
        )
    # The list ends at the first entry that does not exist.
    return named[:count]


def _count(backend: str) -> int:
    try:
        return torch.accelerator.device_count()
    except (RuntimeError, ValueError) as error:
        raise DeviceResolutionError(
            f"torch cannot count its devices under {_masks.describe(backend, os.environ)}: {error}"
        ) from None


def _started_count(backend: str) -> int | None:
    """The count that the driver fixed when it started. None if it has not started."""
    module = torch.get_device_module("cuda" if backend == "rocm" else backend)
    if getattr(module, "is_initialized", bool)():
        return _count(backend)
    if backend != "cuda" or sys.platform != "linux":
        return None
    # is_available() or another library can start the driver without torch recording it.
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None
    count = ctypes.c_int()
    # This call fails before cuInit, and starts nothing.
    return count.value if driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else None


@functools.cache
def _count_in_child(backend: str, masks: tuple[tuple[str, str], ...]) -> int:
    """Ask a fresh process, since a driver reads its mask only once. Slow, so only for doubtful masks."""
    env = {name: value for name, value in os.environ.items() if name not in _masks.VARIABLES.get(backend, ())}
    command = [sys.executable, "-P", "-c", _COUNT]
    try:
        child = subprocess.run(command, env=env | dict(masks), capture_output=True, timeout=120, check=True)
        return int(child.stdout.split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        raise DeviceResolutionError(
            f"Could not count this machine's devices to check {_masks.describe(backend, os.environ)}: {error}"
        ) from error


def ray_ids(backend: str) -> list[str] | None:
    """The devices that Ray gave this worker. None outside a worker: a driver is assigned nothing."""
    ray = sys.modules.get("ray")
    if ray is None or not getattr(ray, "is_initialized", bool)():
        return None
    context = ray.get_runtime_context()
    if getattr(context.worker, "mode", None) != ray.WORKER_MODE:
        return None
    resource = "GPU" if backend in ("cuda", "rocm", "xpu", "mps") else backend.upper()
    return context.get_accelerator_ids().get(resource)
