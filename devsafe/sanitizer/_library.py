"""All that the sanitizer asks of the library.

What needs torch is imported inside functions. The sanitizer starts without torch, and the library's own
`import torch` may be the very one that starts it.
"""

from typing import TYPE_CHECKING

from devsafe._core._errors import DeviceResolutionError, DevsafeError
from devsafe._ipc import TRIAL_VARIABLE

if TYPE_CHECKING:
    import torch

__all__ = ["TRIAL_VARIABLE", "DevsafeError"]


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


def own_devices() -> tuple[list[str], str] | None:
    """The GPUs that Ray or a launcher gave this process, and why. None if neither has spoken."""
    from devsafe._core.placement import _owned

    try:
        choices = _owned.own_devices()
    except DeviceResolutionError:  # More ranks than GPUs, say: none has one of its own.
        choices = []
    if choices is None:
        return None
    choices = [choice for choice in choices if choice.device.type != "cpu"]
    return [str(choice.device) for choice in choices], " ".join(choice.reason for choice in choices)


def default_index(rank: int, size: int) -> int | None:
    """What `resolve_device` gives a rank of which nothing else is known. None if the ranks outnumber the GPUs."""
    import torch

    from devsafe._core.placement._resolve import explain_device

    count = torch.accelerator.device_count()
    if size > count:
        return None
    return explain_device(env={"RANK": str(rank), "WORLD_SIZE": str(size)}, physical_count=count).device.index
