"""All that the sanitizer asks of the library.

What needs torch is imported inside functions. The sanitizer starts without torch, and the library's own
`import torch` may be the very one that starts it.
"""

import os
from typing import TYPE_CHECKING

from devsafe._core._errors import DeviceResolutionError, DevsafeError
from devsafe._ipc import TRIAL_VARIABLE

if TYPE_CHECKING:
    import torch

    from devsafe._core.placement._resolve import DeviceChoice

__all__ = ["TRIAL_VARIABLE", "DeviceResolutionError", "DevsafeError"]


def device_id(device: str) -> str | None:
    from devsafe._core import _backend

    return _backend.device_id(device)


def why_ipc_fails(device: "torch.device") -> str | None:
    """None also if the trial could not be run, which is no ground for stopping a program."""
    from devsafe._ipc._probe import probe_ipc

    verdict = probe_ipc(device)
    if verdict.works or not verdict.conclusive:
        return None
    return verdict.reason


def ray_ids() -> list[str] | None:
    """The devices that Ray gave this worker. None if Ray does not decide them."""
    from devsafe._core.placement import _hardware, _ray

    try:
        return _ray.assigned_ids(_hardware.backend())
    except DeviceResolutionError:  # a task that was given none, and whose mask has changed
        return []


def launcher() -> str | None:
    """The variable that gives this process its local rank."""
    from devsafe._core.placement._job import rank_variable

    return rank_variable(os.environ)


def is_bound_by_slurm() -> bool:
    """Whether each Slurm task sees only GPUs of its own."""
    from devsafe._core.placement._slurm import binding

    term = binding(os.environ)
    return term is not None and "closest" not in term


def explain_device(ray_ids: list[str] | None = None) -> "DeviceChoice":
    from devsafe._core.placement import _resolve

    return _resolve.explain_device(ray_ids=ray_ids)


def launchers_choice(variable: str, count: int) -> "DeviceChoice":
    """What `resolve_device` answers. Where it refuses, as in a rank's child, the GPU of the local rank alone."""
    from devsafe._core.placement import _resolve

    try:
        return _resolve.explain_device()
    except DeviceResolutionError:
        value = os.environ[variable]
        device = _resolve.explain_device(env={variable: value}, physical_count=count).device
        return _resolve.DeviceChoice(device, f"It has {variable}={value}.")
