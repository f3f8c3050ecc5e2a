"""Which of the GPUs that Slurm has bound a task to is its own. Several tasks may be bound to the same ones."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from devsafe._core.placement._masks import Env

# One entry of a list such as "0x0f*4,0xf0*4": a bit mask, and for how many tasks in a row.
_ENTRY = re.compile(r"\s*((?:0x)?[0-9a-f]+)(?:\*([1-9][0-9]{0,3}))?\s*", re.IGNORECASE)


class Binding(NamedTuple):
    setting: str  # the variable and its value
    place: int  # the task's own GPU among those that it sees. Too large if it has none to itself
    is_exact: bool  # False if the tasks that were counted before this one may see other GPUs


def binding(env: Env, task: int, live: bool) -> Binding | None:
    """None if every task sees all the job's GPUs. `task` is SLURM_LOCALID, and `live` says it runs here."""
    for name in ("SLURMD_TRES_BIND", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK"):
        terms = env.get(name, "").split("+")
        if name != "SLURM_GPU_BIND":  # The other two also describe CPUs and network cards.
            terms = [term for term in terms if "gpu" in term]
        if not any(terms):
            continue
        setting, term = f"{name}={env[name]!r}", terms[0]
        if "none" in term:  # This overrides --gpus-per-task.
            return None
        if "closest" in term:
            return Binding(setting, _place_among_neighbours(env, task, live), is_exact=False)
        masks = _bit_masks(term.partition("mask_gpu:")[2] or term.partition("mask:")[2])
        return Binding(setting, _place_in_mask(masks, task), is_exact=True)
    return None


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
    for mask in itertools.islice(itertools.cycle(masks), min(task, 4096)):
        taken |= _lowest_bit(mask & ~taken)
    own = masks[task % len(masks)]
    # With no bit free, this counts them all.
    return (own & (_lowest_bit(own & ~taken) - 1)).bit_count()


def _lowest_bit(mask: int) -> int:
    return mask & -mask


def _place_among_neighbours(env: Env, task: int, live: bool) -> int:
    """The task's place in the order of sockets and cores, in which tasks that see the same GPUs are adjacent.

    SLURM_LOCALID has that order only if Slurm has dealt tasks to sockets in blocks, and not in turn.
    """
    masks = _bit_masks(env.get("SLURM_CPU_BIND_LIST", ""))
    if task >= len(masks) or not all(masks):
        return task
    seats = []
    for other, mask in enumerate(masks):
        core = _lowest_bit(mask).bit_length() - 1
        seats.append((_socket(core) if live else "", core, other))
    return sorted(seats).index(seats[task])


def _socket(core: int) -> str:
    """Some machines number their cores from each socket in turn."""
    with contextlib.suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{core}/topology/physical_package_id").read_text()
    return ""
