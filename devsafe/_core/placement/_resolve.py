"""Which device is mine? Ray's assignment, else this process's rank on its node, within the visible devices."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from devsafe._core._errors import DeviceResolutionError, warn
from devsafe._core.placement import _hardware, _masks, _ray, _slurm
from devsafe._core.placement._job import Job
from devsafe._core.placement._masks import Env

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
_SET_LOCAL_RANK = 'In each process, set os.environ["LOCAL_RANK"] to its number on its node'


@dataclass(frozen=True)
class DeviceChoice:
    """A device, and one sentence on why it was chosen."""

    device: torch.device
    reason: str


@dataclass(frozen=True)
class _Visible:
    """The devices that a worker sees."""

    backend: str
    entries: list[str]  # as its mask names them, in torch's index order
    mask: str  # in words

    def __str__(self) -> str:
        if len(self.entries) == 1:
            return f"the 1 {self.backend} device visible with {self.mask}"
        return f"the {len(self.entries)} {self.backend} devices visible with {self.mask}"

    def choose(self, index: int, why: str) -> DeviceChoice:
        kind = _hardware.device_type(self.backend)
        try:
            device = torch.device(kind, index)
        except RuntimeError:
            # Until the vendor's plug-in is imported, torch knows its devices only by this name.
            device = torch.device("privateuseone", index)
        return DeviceChoice(device, f"Chose {kind}:{index} because {why}.")

    def guess(self, index: int, why: str, advice: str) -> DeviceChoice:
        """An answer that is right for some jobs and puts two ranks on one device in others."""
        choice = self.choose(index, why)
        warn(f"{choice.reason} Other processes may get the same device. {advice}.")
        return choice


def resolve_device() -> torch.device:
    """The device that this process should use: indexed, unless it is the CPU.

    Nothing is selected or initialised. The answer is the same in every thread, except that a rank which no
    launcher gave a local rank follows the GPU that the calling thread has selected with `set_device`.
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
    backend = _checked_backend(backend, physical_count, ray_ids)
    if backend == "cpu":
        return _cpu("torch has no accelerator backend")
    if env is None and ray_ids is None:
        ray_ids = _hardware.ray_ids(backend)
        if ray_ids == [] and (mask := _ray.mask_that_may_be_meant(backend)):
            warn(
                f"Chose cpu because Ray assigned no accelerator to this worker, though it has {mask}. If those "
                "devices are meant for it, call devsafe.explain_device(env=os.environ).device, which leaves Ray out."
            )
    assigned = sorted(map(str, ray_ids or ()))
    if ray_ids is not None and not assigned:
        return _cpu("Ray assigned no accelerator to this worker")
    live = env is None and physical_count is None
    if env is None:
        env = dict(os.environ)
    env = {name: str(value) for name, value in env.items()}
    if live:
        entries = _hardware.visible(backend)
    else:
        entries = _masks.visible(backend, env, _hardware.physical_count(backend, physical_count))
    visible = _Visible(backend, entries, _masks.describe(backend, env))
    if assigned:
        return _by_ray(visible, assigned)
    if entries:
        return _by_rank(visible, Job.read(env, live))
    return _without_devices(visible, env, physical_count)


def _cpu(why: str) -> DeviceChoice:
    return DeviceChoice(torch.device("cpu"), f"Chose cpu because {why}.")


def _checked_backend(backend: str | None, physical_count: int | None, ray_ids: object) -> str:
    here = _hardware.backend()
    known = sorted({*_masks.VARIABLES, "cpu", "mps", here})
    if backend not in (None, *known):
        raise DeviceResolutionError(f"backend={backend!r} is unknown. Pass one of {', '.join(known)}.")
    if physical_count is None and backend not in (None, here, "cpu"):
        raise DeviceResolutionError(f"This machine has no {backend} backend to count. Pass physical_count.")
    if physical_count is not None and not (type(physical_count) is int and physical_count >= 0):
        raise DeviceResolutionError(f"physical_count={physical_count!r} is not a number of devices.")
    if isinstance(ray_ids, str | int | Mapping):
        raise DeviceResolutionError(f'ray_ids={ray_ids!r} is not a list of ids. Pass one such as ["2"].')
    return backend or here


def _without_devices(visible: _Visible, env: Env, physical_count: int | None) -> DeviceChoice:
    backend = visible.backend
    if _masks.hidden_on_purpose(backend, env):
        return _cpu(f"{visible.mask} hides every {backend} device")
    total = _hardware.physical_count(backend, physical_count)
    if total == 0:
        return _cpu(f"the driver reports no {backend} device")
    raise DeviceResolutionError(
        f"None of the machine's {total} {backend} device(s) is visible with {visible.mask}: "
        f"{_masks.rule(backend)}. Correct the mask, or set it to -1 to run on the CPU."
    )


def _by_ray(visible: _Visible, ids: list[str]) -> DeviceChoice:
    assigned = f"Ray assigned {', '.join(ids)}"
    hidden = [entry for entry in ids if _masks.canonical(entry) not in visible.entries]
    if hidden:
        raise DeviceResolutionError(
            f"{assigned} to this worker, but {', '.join(hidden)} is not among {visible}: "
            f"{_masks.rule(visible.backend)}. "
            "Leave the mask as Ray set it, and give Ray no more devices than the node has."
        )
    # The order of Ray's ids varies from process to process.
    index = min(visible.entries.index(_masks.canonical(entry)) for entry in ids)
    return visible.choose(index, f"{assigned}, and {visible.entries[index]} is at index {index} of {visible}")


def rank_variable(env: Env) -> str | None:
    """The variable that gives a process its local rank."""
    return next((name for name in RANK_VARIABLES if env.get(name, "").strip() not in ("", "-1")), None)


def _by_rank(visible: _Visible, job: Job) -> DeviceChoice:
    variable = rank_variable(job.env)
    # A child may have set LOCAL_RANK itself. The other variables come only from launchers.
    if variable is None or (variable != "LOCAL_RANK" and job.was_spawned_by_a_task()):
        return _without_launcher(visible, job)
    value = job.env[variable]
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        raise DeviceResolutionError(
            f"{variable}={value!r} is not a rank. Set it to a whole number from 0, or unset it."
        )
    return _by_local_rank(visible, job, variable, int(value))


def _by_local_rank(visible: _Visible, job: Job, variable: str, rank: int) -> DeviceChoice:
    who = f"{variable}={rank}"
    if len(visible.entries) == 1:
        return _only_device(visible, job, who, rank)
    if variable == "SLURM_LOCALID" and (binding := _slurm.binding(job.env, rank, job.live)):
        index = binding.place
        why = f"{binding.setting} binds task {who} to {visible}, and {index} earlier task(s) come before it"
        if index >= len(visible.entries) and not binding.is_exact:
            advice = "Start the tasks with --gpus-per-task=1 instead"
            return visible.guess(index % len(visible.entries), f"{why}, some perhaps bound to others", advice)
        _require_device(visible, f"Under {binding.setting}, {who}", index)
    else:
        _require_device(visible, who, rank)
        index = rank
        why = f"{who} indexes {visible}"
    if variable == "LOCAL_RANK" and job.may_have_inherited(rank, len(visible.entries)):
        why += f", though rank {job.rank} of {job.size} seems to have inherited that from its parent process"
        return visible.guess(index, why, f'{_SET_LOCAL_RANK}, and os.environ["RANK"] to its rank')
    if variable != "LOCAL_RANK" and job.has_unranked_siblings():
        return visible.guess(index, f"{why}, though every child of mp.spawn inherits that", _SET_LOCAL_RANK)
    return visible.choose(index, why)


def _without_launcher(visible: _Visible, job: Job) -> DeviceChoice:
    who = f"rank {job.rank} of {job.size} (no launcher set a local rank)"
    count = len(visible.entries)
    if count == 1:
        return _only_device(visible, job, who, job.rank)
    if job.has_unranked_siblings():
        why = f"this child of mp.spawn has no rank yet, and it is the first of {visible}"
        return visible.guess(0, why, f"{_SET_LOCAL_RANK}, or ask after init_process_group")
    if job.size == 1:
        return visible.choose(0, f"no launcher set a local rank, and it is the first of {visible}")
    index = job.own_index(visible.backend, count)
    if index is None:
        why = f"{who} cannot tell which is its own among {visible}"
        return visible.guess(0, why, f"{_SET_LOCAL_RANK}, which is 0 with one rank per node")
    _require_device(visible, who, index)
    return visible.choose(index, f"{who} indexes {visible}")


def _only_device(visible: _Visible, job: Job, who: str, rank: int) -> DeviceChoice:
    """One device is how a mask for each rank looks, and also a mistyped list that the driver has cut short."""
    if rank > 0 and _masks.lists_several(visible.backend, job.env):
        raise DeviceResolutionError(
            f"{who} would share with rank 0 the only device visible with {visible.mask}. "
            "List devices that exist, with commas alone as in 0,1,2,3, or give each rank a mask of one device."
        )
    return visible.choose(0, f"{who} has only {visible}")


def _require_device(visible: _Visible, who: str, index: int) -> None:
    count = len(visible.entries)
    if index >= count:
        raise DeviceResolutionError(
            f"{who} is beyond {visible}, and wrapping round would put two ranks on one device. Start at most "
            f"{count} processes on this node, make more devices visible, or set LOCAL_RANK for each process."
        )
