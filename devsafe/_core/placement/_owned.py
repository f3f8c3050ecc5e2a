"""Which GPUs a process may use without taking another rank's."""

import os

import torch

from devsafe._core._errors import DeviceResolutionError
from devsafe._core.placement import _hardware, _ray, _slurm
from devsafe._core.placement._job import rank_variable
from devsafe._core.placement._resolve import DeviceChoice, explain_device

_RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE",
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS",
)


def own_devices() -> list[DeviceChoice] | None:
    """Those that Ray or a launcher gave it. Empty if all that it sees are its own, and None if neither has spoken."""
    ids, variable = _ray.assigned_ids(_hardware.backend()), rank_variable(os.environ)
    if ids is not None:
        return [explain_device(ray_ids=[entry]) for entry in ids]
    if variable is None:
        return None
    if next((os.environ[name] for name in _RANKS_ON_NODE if name in os.environ), None) == "1":
        return []
    if variable == "SLURM_LOCALID":
        is_bound = "closest" not in (_slurm.binding(os.environ) or "closest")
        if is_bound or not os.environ.get("SLURM_STEP_ID", "").isdigit():  # An sbatch shell is no step.
            return []
    try:
        return [explain_device()]
    except DeviceResolutionError:  # A rank's child, say, which goes by the rank that it has inherited.
        return [
            explain_device(
                env={variable: os.environ[variable]}, physical_count=torch.accelerator.device_count()
            )
        ]
