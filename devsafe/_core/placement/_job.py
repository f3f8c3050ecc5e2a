"""What a process can tell of its place in a job, where no launcher has given it a local rank of its own."""

import contextlib
import multiprocessing
import re
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from devsafe._core import _torch_private
from devsafe._core.placement import _hardware
from devsafe._core.placement._masks import Env

# Where MPI launchers and Slurm put a task's rank in the whole job.
_TASK_RANKS = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID")
# File systems that no other machine has mounted.
_LOCAL_FILE_SYSTEMS = ("tmpfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs")
# This process's last answer, by its rank and its job's size. Every thread's current device starts as 0.
_last_index: dict[tuple[int, int], int] = {}


@dataclass(frozen=True)
class Job:
    """One process's view of the job that it belongs to."""

    env: Env
    live: bool  # it is this very process, and not a worker that the caller has described
    rank: int  # among the ranks of all nodes
    size: int

    @classmethod
    def read(cls, env: Env, live: bool) -> "Job":
        if live and _has_group():
            return cls(env, live, dist.get_rank(), dist.get_world_size())
        if env.get("RANK", "").isdecimal() and env.get("WORLD_SIZE", "").isdecimal():
            return cls(env, live, int(env["RANK"]), int(env["WORLD_SIZE"]))
        return cls(env, live, 0, 1)

    def is_child(self) -> bool:
        """Whether multiprocessing started the process, so that its variables may be its parent's."""
        return self.live and multiprocessing.parent_process() is not None

    def was_spawned_by_a_task(self) -> bool:
        """Whether it is one of several ranks that inherit the variables of one Slurm or MPI task."""
        task_ranks = [self.env.get(name) for name in _TASK_RANKS]
        return self.is_child() and self.size > 1 and str(self.rank) not in task_ranks

    def has_unranked_siblings(self) -> bool:
        """Whether torch.multiprocessing.spawn started it, and nothing says yet which of its children it is."""
        if not self.is_child() or "RANK" in self.env or self.size > 1:
            return False
        if _has_group():
            return False
        # That module calls the child's function, so it is on the main thread's stack.
        innermost = sys._current_frames().get(threading.main_thread().ident or 0)
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(innermost)]
        return "torch.multiprocessing.spawn" in modules

    def may_have_inherited(self, local_rank: int, count: int) -> bool:
        """Whether LOCAL_RANK looks like the parent's, which all its children would have."""
        if not self.is_child() or self.size == 1 or local_rank == self.rank % count:
            return False
        if self.env.get("RANK", str(self.rank)) != str(self.rank):
            return True  # RANK is not its own either.
        # On the node of rank 0, a local rank is normally the rank.
        return self._is_on_first_node(count)

    def own_index(self, backend: str, count: int) -> int | None:
        """The process's index among `count` devices. None if nothing tells."""
        current = None
        if self.live:
            current = _hardware.current_index(backend)
        index = self._infer_index(current, count)
        if self.live and index is not None:
            _last_index[self.rank, self.size] = index
        return index

    def _infer_index(self, current: int | None, count: int) -> int | None:
        """`current` is None until the runtime starts. Then 0 may be a choice, or only the thread's default."""
        if current is not None and current > 0:
            return current
        if current == 0 and (self.rank, self.size) in _last_index:
            return _last_index[self.rank, self.size]
        per_node = self.env.get("LOCAL_WORLD_SIZE", "")
        if re.fullmatch("[1-9][0-9]*", per_node):
            return self.rank % int(per_node)
        # Binding a group starts the runtime and selects nothing. From torch 2.16, every NCCL group is bound.
        if self.live and (bound := _bound_index()) is not None:
            return bound
        if current is None and self._is_on_first_node(count):
            return self.rank
        if self.rank == 0 or self.env.get("NNODES") == str(self.size):
            return 0
        if current == 0 and self.rank % count == 0:  # the first rank of a full node
            return 0
        return None

    def _is_on_first_node(self, count: int) -> bool:
        if "MASTER_ADDR" in self.env:
            return _is_this_machine(self.env["MASTER_ADDR"])
        if self.live and self.size <= count and _group_meets_on_this_machine():
            return True
        # The children of mp.spawn most likely share a node, as far as its devices go round.
        return self.is_child() and self.rank < count


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _bound_index() -> int | None:
    """The device that the default process group is bound to, as by `init_process_group(device_id=...)`."""
    if not _has_group():
        return None
    device = getattr(dist.group.WORLD, "bound_device_id", None)
    if device is None:
        return None
    return device.index


def _is_this_machine(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", "::1", socket.gethostname())


def _group_meets_on_this_machine() -> bool:
    """Whether `init_process_group` was given this machine's address, or a file that only this machine has."""
    if not _has_group():
        return False
    store: Any = _torch_private.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return _is_this_machine(store.host)
    if not hasattr(store, "path"):  # as a FileStore has
        return False
    return _file_system(store.path) in _LOCAL_FILE_SYSTEMS


def _file_system(file: str) -> str:
    """Its type. Empty outside Linux."""
    kinds = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
            _, mount_point, kind, *_ = line.split()
            kinds[Path(mount_point.replace("\\040", " "))] = kind
    for folder in Path(file).resolve().parents:
        if folder in kinds:
            return kinds[folder]
    return ""
