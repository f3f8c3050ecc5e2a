"""What a process knows for certain of its place in a job."""

import multiprocessing

import torch.distributed as dist

from devsafe._core.placement import _inherited
from devsafe._core.placement._masks import Env

# Innermost launcher first: a worker also inherits the stale ranks of the launchers around it.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MVP_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    "SLURM_LOCALID",
)


def rank_variable(env: Env) -> str | None:
    """The variable that gives a process its local rank."""
    for name in _LOCAL_RANKS:
        if env.get(name, "").strip() not in ("", "-1"):
            return name
    return None


class Job:
    """One process's view of the job that it belongs to."""

    def __init__(self, env: Env, live: bool) -> None:
        self.env = env
        self.live = live  # It is this very process, and not a worker that the caller has described.
        self.child = None  # its number, from 0, among its parent's children of multiprocessing
        self.rank = None  # among the ranks of all nodes, if it is one of several
        self.bound = None  # the GPU of `init_process_group(device_id=...)`
        if live and multiprocessing.parent_process():
            self.child = multiprocessing.current_process()._identity[-1] - 1
        rank, self.size = env.get("RANK", ""), env.get("WORLD_SIZE", "1")
        if live and dist.is_available() and dist.is_initialized():
            rank, self.size = str(dist.get_rank()), str(dist.get_world_size())
            self.bound = getattr(dist.group.WORLD, "bound_device_id", None)
        # A fork inherits its parent's process group too. Only one sibling has the rank as its own number.
        if self.has_inherited("RANK", rank) and rank != str(self.child):
            return
        if rank.isdecimal() and self.size != "1":
            self.rank = int(rank)

    def has_inherited(self, name: str, value: str) -> bool:
        """Whether its siblings have this value too, unless each has just set it."""
        return self.child is not None and _inherited.variables.get(name) == value

    def confirms(self, index: int, count: int) -> bool:
        """Whether `index` is its own number in the job, so that no other process takes that one on a doubt."""
        if self.rank is None:
            return index == self.child
        return index == self.rank % count
