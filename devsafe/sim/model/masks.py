"""Which physical GPUs a process sees, by each vendor's rule."""

import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from devsafe.sim.model.machine import Spec


def visible_cards(spec: Spec, env: Mapping[str, str]) -> list[int]:
    if spec.backend == "cuda" and "CUDA_VISIBLE_DEVICES" in env:
        return _nvidia(spec, env["CUDA_VISIBLE_DEVICES"])
    if spec.backend == "npu" and "ASCEND_RT_VISIBLE_DEVICES" in env:
        return _ascend(spec, env["ASCEND_RT_VISIBLE_DEVICES"])
    return list(range(spec.devices))


def remove(env: MutableMapping[str, str], *, only_inherited: bool = False) -> None:
    """Take every vendor's mask out of `env`, or only those that this process was started with."""
    for name, value in list(env.items()):
        is_mask = re.fullmatch(r"[A-Z]+(_RT)?_VISIBLE_DEVICES", name)
        if is_mask and (not only_inherited or _was_started_with(name, value)):
            del env[name]


def _was_started_with(name: str, value: str) -> bool:
    return f"{name}={value}".encode() in Path("/proc/self/environ").read_bytes().split(b"\0")


def _nvidia(spec: Spec, mask: str) -> list[int]:
    """The list keeps its order and ends at the first bad entry. A repeated GPU hides them all."""
    cards: list[int] = []
    for entry in mask.split(","):
        if mask.startswith("GPU-"):
            named = [card for card in range(spec.devices) if f"GPU-{spec.uuid(card)}".startswith(entry)]
            named = named if entry.startswith("GPU-") else []
        else:
            digits = re.match(r"\s*\+?(\d+)", entry)
            named = [int(digits[1])] if digits and int(digits[1]) < spec.devices else []
        if len(named) != 1:
            break
        if named[0] in cards:
            return []
        cards += named
    return cards


def _ascend(spec: Spec, mask: str) -> list[int]:
    """The list ends at anything but digits and commas. Unless it ascends, it hides every GPU."""
    cards: list[int] = []
    for entry in re.split(r"[^\d,]", mask)[0].split(","):
        if not entry or int(entry) >= spec.devices:
            break
        if cards and int(entry) <= cards[-1]:
            return []
        cards.append(int(entry))
    return cards
