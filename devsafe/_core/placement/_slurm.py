"""Which of the GPUs that Slurm has bound a task to is its own. Several tasks may be bound to the same ones."""

import contextlib
import itertools
import re
from pathlib import Path

from devsafe._core.placement._masks import Env

# One entry of a list such as "0x0f*4,0xf0*4": a bit mask, and for how many tasks in a row.
_ENTRY = re.compile(r"\s*((?:0x)?[0-9a-f]+)(?:\*([1-9][0-9]{0,3}))?\s*", re.IGNORECASE)


def binding(env: Env) -> str | None:
    """The value of --gpu-bind or --gpus-per-task. None if every task sees all the job's GPUs."""
    for name in ("SLURMD_TRES_BIND", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK"):
        for term in env.get(name, "").split("+"):
            # Two of them also describe CPUs and network cards.
            if "gpu" in term or (term and name == "SLURM_GPU_BIND"):
                return None if "none" in term else term
    return None


def index(env: Env, task: int, count: int, live: bool) -> int:
    """The task's own GPU among the `count` that it sees. Too large if it may have none to itself."""
    term = binding(env)
    if term is None:
        return task
    if "closest" not in term:
        return _place_in_mask(_bit_masks(re.split("mask(?:_gpu)?:|$", term)[1]), task)
    cores = _bit_masks(env.get("SLURM_CPU_BIND_LIST", ""))
    if task >= len(cores) or 0 in cores:
        return task
    # In the order of sockets and cores, tasks that see the same GPUs are adjacent.
    seats = []
    for other, mask in enumerate(cores):
        core = _lowest_bit(mask).bit_length() - 1
        seats.append((_socket(core) if live else "", core, other))
    return sorted(seats).index(seats[task]) % count


def _bit_masks(text: str) -> list[int]:
    """A mask for each task, or none if `text` is not such a list."""
    masks = []
    for entry in map(_ENTRY.fullmatch, text.split(",")):
        if entry is None:
            return []
        masks += [int(entry[1], 16)] * int(entry[2] or 1)
    return masks


def _place_in_mask(masks: list[int], task: int) -> int:
    """Each task takes the lowest GPU of its mask that no earlier task has. Slurm repeats a short list."""
    if not masks:
        return 0
    taken = 0
    for mask in itertools.islice(itertools.cycle(masks), task):
        taken |= _lowest_bit(mask & ~taken)
    own = masks[task % len(masks)]
    # With no bit free, this counts them all.
    return (own & (_lowest_bit(own & ~taken) - 1)).bit_count()


def _lowest_bit(mask: int) -> int:
    return mask & -mask


def _socket(core: int) -> str:
    """Some machines number their cores from each socket in turn."""
    with contextlib.suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{core}/topology/physical_package_id").read_text()
    return ""
