"""Which device is mine? What Ray, the launcher or the process's own `set_device` said."""

import os
import re
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from devsafe._core._backend import cards_in_use
from devsafe._core._errors import DeviceResolutionError
from devsafe._core.placement import _hardware, _masks, _ray, _slurm
from devsafe._core.placement._job import Job, rank_variable

Answer = tuple[int, str]  # an index, and why


@dataclass(frozen=True)
class DeviceChoice:
    """What `explain_device` returns: a device, and why it was chosen.

    Attributes:
        device (torch.device): An indexed GPU, or the CPU.
        reason (str): One sentence, to log or to paste into a bug report.

    Example:
        >>> import devsafe
        >>> choice = devsafe.explain_device(env={"LOCAL_RANK": "1"})
        >>> choice.device
        device(type='cuda', index=1)
        >>> choice.reason
        'Chose cuda:1 because LOCAL_RANK=1, given the 2 cuda device(s) visible with no visibility mask.'
    """

    device: torch.device
    reason: str


def resolve_device() -> torch.device:
    """The device that this process should use: what Ray, the launcher or its own `set_device` said, in that order.

    It takes account of `CUDA_VISIBLE_DEVICES` and other vendors' variables, and of the local rank from torchrun,
    MPI or Slurm. It does not select the device, and on CUDA it does not start the driver.

    Returns:
        An indexed device such as `cuda:2`. A lone process that has selected nothing gets the first GPU. The CPU if
        there is no GPU, all are hidden on purpose, or Ray assigned none to this worker.

    Raises:
        DeviceResolutionError: The variables conflict, or nothing says which GPU is meant and another process could
            get the same one, as in a child of `multiprocessing`. The message says what to set.

    Example:
        >>> import torch, devsafe
        >>> device = devsafe.resolve_device()
        >>> torch.ones(2, device=device)
        tensor([1., 1.], device='cuda:0')
    """
    return explain_device().device


def explain_device(
    *,
    env: Mapping[str, str] | None = None,
    backend: str | None = None,
    physical_count: int | None = None,
    ray_ids: Iterable[str | int] | None = None,
) -> DeviceChoice:
    """What `resolve_device` answers, and why.

    The keywords describe another worker, so a launch configuration can be checked on a laptop.

    Args:
        env: Its environment variables. By default this process's.
        backend: `"cuda"`, `"rocm"`, `"npu"`, `"xpu"`, `"hpu"`, `"mlu"`, `"musa"`, `"mps"` or `"cpu"`. By default the
            one that torch was built for.
        physical_count: The GPUs on its machine, before `CUDA_VISIBLE_DEVICES` or the like hides any. By default
            this machine's. Required for another backend than this machine's.
        ray_ids: The ids that Ray assigned to it, as in `get_accelerator_ids()`. By default this process's, but with
            `env` it is taken not to be a Ray worker.

    Returns:
        The device, and the reason as one sentence.

    Raises:
        DeviceResolutionError: `resolve_device` would raise in that worker, or a keyword has an invalid value.

    Example:
        >>> import devsafe
        >>> env = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
        >>> choice = devsafe.explain_device(env=env, backend="cuda", physical_count=8, ray_ids=["6"])
        >>> print(choice.reason)
        Chose cuda:2 because Ray assigned 6, given the 4 cuda device(s) visible with CUDA_VISIBLE_DEVICES='4,5,6,7'.
    """
    backend = _checked_backend(backend, physical_count, ray_ids)
    if backend == "cpu":
        return _cpu("torch has no accelerator backend")
    if env is None and ray_ids is None:
        ray_ids = _ray.assigned_ids(backend)
    assigned = [_masks.canonical(str(entry)) for entry in ray_ids or ()]
    if ray_ids is not None and not assigned:
        return _cpu("Ray assigned no accelerator to this worker")
    live = env is None and physical_count is None
    if env is None:
        env = os.environ
    env = {name: str(value) for name, value in env.items()}
    mask = _masks.describe(backend, env)
    if live:
        entries = _hardware.visible(backend)
    else:
        entries = _masks.visible(backend, env, _hardware.physical_count(backend, physical_count))
    visible = f"the {len(entries)} {backend} device(s) visible with {mask}"
    if assigned:
        index, why = _by_ray(assigned, entries, visible)
    elif entries:
        index, why = _by_launcher(Job(env, live), backend, len(entries), visible)
    elif _masks.hidden_on_purpose(backend, env) or not _hardware.physical_count(backend, physical_count):
        return _cpu(f"no {backend} device is visible with {mask}")
    else:
        raise DeviceResolutionError(
            f"The machine has {backend} devices, but none is visible with {mask}. List devices that exist, with none "
            "repeated, and on Ascend in ascending order. On ROCm, the HIP or CUDA variable counts from 0 what "
            "ROCR_VISIBLE_DEVICES leaves. To run on the CPU, set the mask to -1."
        )
    if index >= len(entries):
        raise DeviceResolutionError(
            f"The answer would be beyond {visible}, because {why}. Start fewer processes on this node, make more "
            "devices visible before the driver starts, or set LOCAL_RANK in each process to its number on its node."
        )
    kind = _hardware.device_type(backend)
    try:
        device = torch.device(kind, index)
    except RuntimeError:
        # Until the vendor's plug-in is imported, torch knows its devices only by this name.
        device = torch.device("privateuseone", index)
    return DeviceChoice(device, f"Chose {kind}:{index} because {why}, given {visible}.")


def _cpu(why: str) -> DeviceChoice:
    return DeviceChoice(torch.device("cpu"), f"Chose cpu because {why}.")


def _checked_backend(backend: str | None, physical_count: int | None, ray_ids: object) -> str:
    here = _hardware.backend()
    known = sorted({*_masks.VARIABLES, "cpu", "mps", here})
    if backend not in (None, *known):
        raise DeviceResolutionError(f"backend={backend!r} is unknown. Pass one of {known}.")
    if physical_count is None and backend not in (None, here, "cpu"):
        raise DeviceResolutionError(f"This machine has no {backend} backend to count. Pass physical_count.")
    if physical_count is not None and not (type(physical_count) is int and physical_count >= 0):
        raise DeviceResolutionError(f"physical_count={physical_count!r} is not a number of devices.")
    if isinstance(ray_ids, str | int | Mapping):
        raise DeviceResolutionError(f'ray_ids={ray_ids!r} is not a list of ids. Pass one such as ["2"].')
    return backend or here


def _by_ray(ids: list[str], entries: list[str], visible: str) -> Answer:
    for entry in ids:
        if entry not in entries:
            raise DeviceResolutionError(
                f"Ray assigned {entry} to this worker, but that is not among {visible}. Leave the mask as Ray set it, "
                "and give Ray no more devices than the node has. On Ascend, a mask must be in ascending order."
            )
    index = min(map(entries.index, ids))  # The order of Ray's ids varies from process to process.
    return index, f"Ray assigned {entries[index]}"


def _by_launcher(job: Job, backend: str, count: int, visible: str) -> Answer:
    variable = rank_variable(job.env)
    rank = job.rank or 0
    if variable:
        value = job.env[variable]
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
            raise DeviceResolutionError(
                f"{variable}={value!r} is not a rank. Set it to a whole number from 0, or unset it."
            )
        rank = int(value)
    if count == 1:
        # One device is how a mask for each rank looks, and also a mistyped list that the driver has cut short.
        if rank > 0 and _masks.lists_several(backend, job.env):
            raise DeviceResolutionError(
                f"Rank {rank} would share with rank 0 {visible}. List devices that exist, with commas alone as in "
                "0,1,2,3, before the driver starts. Or give each rank a mask of one device."
            )
        return 0, "it has no choice"
    if variable:
        index = rank
        if variable == "SLURM_LOCALID":
            index = _slurm.index(job.env, rank, count, job.live)
        if not job.has_inherited(variable, value) or job.confirms(index, count):
            return index, f"{variable}={rank}"
        if rank > 0:  # Its parent is one of several, and the others' children may have the same numbers.
            job.rank = None
            job.child = -1  # still a child, with a number that confirms no index
    return _by_process(job, backend, count, visible)


def _by_process(job: Job, backend: str, count: int, visible: str) -> Answer:
    used = []
    if job.live:
        current = _hardware.current_index(backend)
        if current:
            return current, "this thread has selected it"
        used = [gpu.index for gpu in cards_in_use()]
    if job.bound:
        return job.bound.index, "its process group is bound to it"
    # GPU 0 is every thread's default, so a process that is on it may or may not have selected it.
    if 0 in used and job.confirms(0, count):
        return 0, "it comes first on its node, and uses that one already"
    if job.rank is not None:
        per_node = job.env.get("LOCAL_WORLD_SIZE", "")
        if re.fullmatch("[1-9][0-9]*", per_node):
            return job.rank % int(per_node), f"it is rank {job.rank} with LOCAL_WORLD_SIZE={per_node}"
        if job.env.get("NNODES") == job.size:
            return 0, "each node has one rank"
        # Wherever the other ranks run, none has this number.
        if not used or job.rank in used:
            return job.rank, f"it is rank {job.rank} of {job.size}, and no launcher set a local rank"
    is_alone = job.rank is None and job.child is None and not (job.live and _ray.has_given_mask(backend))
    # A new thread cannot see what the main one has selected, only that the process works elsewhere.
    if is_alone and (not used or 0 in used or threading.current_thread() is threading.main_thread()):
        return 0, "it is alone, and has selected no other"
    raise DeviceResolutionError(
        f"Nothing says which of {visible} is meant for this process and thread, and another may get the same one. "
        'In each process, after `import devsafe`, set os.environ["LOCAL_RANK"] to its number on its node, or show it '
        "only its own GPU. A value that it also inherited does not count, so unset the parent's. "
        "set_device counts only in the thread that called it, and set_device(0) looks like no call."
    )
