"""Which device is mine? Ray's assignment, else the launcher's local rank, within the visible devices."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from devsafe._errors import DeviceResolutionError
from devsafe._placement import _hardware, _masks
from devsafe._placement._masks import Env

# Innermost launcher first: a worker also inherits the stale ranks of the launchers around it.
RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MVP_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    "SLURM_LOCALID",
)


@dataclass(frozen=True)
class DeviceChoice:
    """A device, and one sentence on why it was chosen."""

    device: torch.device
    reason: str


def resolve_device() -> torch.device:
    """The device that this process should use: indexed, unless it is the CPU.

    The answer is the same in every thread. Nothing is selected or initialised.
    """
    return explain_device().device


def explain_device(
    *,
    env: Mapping[str, str] | None = None,
    backend: str | None = None,
    physical_count: int | None = None,
    ray_ids: Iterable[str | int] | None = None,
) -> DeviceChoice:
    """What `resolve_device` answers, and why. The keywords ask about another worker.

    env: its environment. backend: "cuda", "rocm", "npu", "xpu", "mps", "cpu" and so on.
    physical_count: the devices on its machine, before any mask. ray_ids: what Ray assigned to it.
    """
    here = _hardware.backend()
    backend = here if backend is None else backend
    _check_question(backend, here, physical_count, ray_ids)
    if backend == "cpu":
        return _cpu("torch has no accelerator backend")
    if env is None and ray_ids is None:
        ray_ids = _hardware.ray_ids(backend)
    ids = None if ray_ids is None else sorted(map(str, ray_ids))
    if ids == []:
        return _cpu("Ray assigned no accelerator to this worker")
    live = env is None and physical_count is None
    env = {name: str(value) for name, value in (dict(os.environ) if env is None else env).items()}
    if live:
        visible = _hardware.visible(backend)
    else:
        physical_count = _hardware.physical_count(backend) if physical_count is None else physical_count
        visible = _masks.visible(backend, env, physical_count)
    if ids is not None:
        return _by_ray(backend, env, visible, ids)
    return _by_rank(backend, env, visible) if visible else _without_devices(backend, env, physical_count)


def _check_question(backend: str, here: str, physical_count: int | None, ray_ids: object) -> None:
    known = sorted({*_masks.VARIABLES, "cpu", "mps", here})
    if backend not in known:
        raise DeviceResolutionError(f"backend={backend!r} is unknown. Pass one of {', '.join(known)}.")
    if physical_count is None and backend not in (here, "cpu"):
        raise DeviceResolutionError(f"This machine has no {backend} backend to count. Pass physical_count.")
    if physical_count is not None and not (type(physical_count) is int and physical_count >= 0):
        raise DeviceResolutionError(f"physical_count={physical_count!r} is not a number of devices.")
    if isinstance(ray_ids, str | int | Mapping):
        raise DeviceResolutionError(f'ray_ids={ray_ids!r} is not a list of ids. Pass one such as ["2"].')


def _by_ray(backend: str, env: Env, visible: list[str], ids: list[str]) -> DeviceChoice:
    assigned, among = f"Ray assigned {', '.join(ids)}", _among(backend, env, visible)
    hidden = [entry for entry in ids if _masks.canonical(entry) not in visible]
    if hidden:
        rule = "" if visible else f" ({_masks.rule(backend)})"
        raise DeviceResolutionError(
            f"{assigned} to this worker, but {', '.join(hidden)} is not among {among}{rule}. "
            "Leave the mask as Ray set it, and give Ray no more devices than the node has."
        )
    # The order of Ray's ids varies from process to process.
    index = min(visible.index(_masks.canonical(entry)) for entry in ids)
    return _card(backend, index, f"{assigned}, and {visible[index]} is at index {index} of {among}")


def _without_devices(backend: str, env: Env, physical_count: int | None) -> DeviceChoice:
    mask = _masks.describe(backend, env)
    if _masks.hidden_on_purpose(backend, env):
        return _cpu(f"{mask} hides every {backend} device")
    if physical_count is None:
        physical_count = _hardware.physical_count(backend)
    if physical_count == 0:
        return _cpu(f"the driver reports no {backend} device")
    raise DeviceResolutionError(
        f"None of the machine's {physical_count} {backend} device(s) is visible with {mask}: "
        f"{_masks.rule(backend)}. Correct the mask, or set it to -1 to run on the CPU."
    )


def _by_rank(backend: str, env: Env, visible: list[str]) -> DeviceChoice:
    among = _among(backend, env, visible)
    name = next((name for name in RANK_VARIABLES if env.get(name, "").strip() not in ("", "-1")), None)
    if name is None:
        return _card(backend, 0, f"no launcher set a local rank, and it is the first of {among}")
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", env[name]):
        raise DeviceResolutionError(
            f"{name}={env[name]!r} is not a rank. Set it to a whole number from 0, or unset it."
        )
    rank = int(env[name])
    if len(visible) == 1:
        return _card(backend, 0, f"{name}={rank} has only {among}")
    if name == "SLURM_LOCALID" and (binding := _slurm_binding(env)):
        return _card(backend, 0, f"{binding} gives task {name}={rank} all of {among}")
    if rank >= len(visible):
        raise DeviceResolutionError(
            f"{name}={rank} is beyond {among}, and wrapping round would put two ranks on one device. "
            f"Start at most {len(visible)} processes on this node, or make more devices visible."
        )
    return _card(backend, rank, f"{name}={rank} indexes {among}")


def _slurm_binding(env: Env) -> str | None:
    """The setting under which each Slurm task sees only GPUs of its own."""
    for name in ("SLURMD_TRES_BIND", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK"):
        terms = [term for term in env.get(name, "").split("+") if "gpu" in term or name == "SLURM_GPU_BIND"]
        if any(terms):
            # "none" overrides --gpus-per-task, and under "closest" neighbouring tasks see the same GPUs.
            return None if re.search("none|closest", terms[0]) else f"{name}={env[name]!r}"
    return None


def _among(backend: str, env: Env, visible: list[str]) -> str:
    plural = "" if len(visible) == 1 else "s"
    return f"the {len(visible)} {backend} device{plural} visible with {_masks.describe(backend, env)}"


def _cpu(why: str) -> DeviceChoice:
    return DeviceChoice(torch.device("cpu"), f"Chose cpu because {why}.")


def _card(backend: str, index: int, why: str) -> DeviceChoice:
    kind = "cuda" if backend == "rocm" else backend
    try:
        device = torch.device(kind, index)
    except RuntimeError:
        # Until the vendor's plug-in is imported, torch knows its devices only by this name.
        device = torch.device("privateuseone", index)
    return DeviceChoice(device, f"Chose {kind}:{index} because {why}.")
