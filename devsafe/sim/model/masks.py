"""Which physical GPUs a process sees, by each vendor's rule."""

import re
from collections.abc import Mapping

from devsafe.sim.model.machine import Spec


def visible_cards(spec: Spec, env: Mapping[str, str]) -> list[int]:
    if spec.backend == "cuda" and "CUDA_VISIBLE_DEVICES" in env:
        return _nvidia(spec, env["CUDA_VISIBLE_DEVICES"])
    if spec.backend == "npu" and "ASCEND_RT_VISIBLE_DEVICES" in env:
        return _ascend(spec, env["ASCEND_RT_VISIBLE_DEVICES"])
    return list(range(spec.devices))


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
