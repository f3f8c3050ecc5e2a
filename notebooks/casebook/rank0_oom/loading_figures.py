"""The drawing of notebook 05: which GPU each rank's weights went to."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.patches import Rectangle

from casebook.figures import BUG, REFERENCE, arrow, box, canvas, figure

_RANK_Y, _GPU_TOP, _GPU_HEIGHT, _WIDTH = 0.55, 2.1, 1.5, 0.88


def ranks_on_gpus(
    title: str, panels: Mapping[str, pd.DataFrame], gpu_mib: float, *, colour: str, note: str
) -> None:
    """A panel for each of two tables of `load_on_every_rank`. A rank that stayed on its GPU has `colour`."""
    axes = figure(title, columns=len(panels), note=note, figsize=(11.2, 4.2))
    for ax, (name, ranks) in zip(axes, panels.items(), strict=True):
        canvas(ax, len(ranks), 4.1)
        ax.set_title(name)
        held = [0.0] * len(ranks)
        for rank in ranks.to_dict("records"):
            tint = BUG if rank["strayed"] else colour
            _rank(ax, rank, tint)
            for gpu in rank["loaded onto"]:
                share = rank["MiB"] / len(rank["loaded onto"]) / gpu_mib
                _weights(ax, rank["rank"], gpu, held[gpu], share, tint)
                held[gpu] += share
        for gpu, share in enumerate(held):
            _gpu(ax, gpu, f"{share * gpu_mib:.0f} of {gpu_mib} MiB")


def _rank(ax: Any, rank: dict[str, Any], colour: str) -> None:
    lines = [f"rank {rank['rank']}", f"sees {rank['GPUs visible']} of 4", f"selected {rank['selected']}"]
    if rank["error"]:
        lines.append("OUT OF MEMORY")
    box(ax, rank["rank"] + 0.5, _RANK_Y, "\n".join(lines), colour, (_WIDTH + 0.06, 0.95), fontsize=8)


def _weights(ax: Any, rank: int, gpu: int, below: float, share: float, colour: str) -> None:
    """An arrow from the rank, and its layer in the GPU. `below` and `share` are parts of the capacity."""
    arrow(ax, (rank + 0.5, _RANK_Y + 0.48), (gpu + 0.5 + 0.1 * (rank - gpu), _GPU_TOP), colour)
    top = _GPU_TOP + _GPU_HEIGHT * (1 - below - share)
    height = _GPU_HEIGHT * share
    label = f"rank {rank}" if share > 0.1 else ""
    box(ax, gpu + 0.5, top + height / 2, label, colour, (_WIDTH, height), fontsize=8)


def _gpu(ax: Any, gpu: int, use: str) -> None:
    corner = gpu + 0.5 - _WIDTH / 2, _GPU_TOP
    ax.add_patch(Rectangle(corner, _WIDTH, _GPU_HEIGHT, fill=False, edgecolor=REFERENCE, linewidth=1.5))
    ax.text(gpu + 0.5, _GPU_TOP + _GPU_HEIGHT + 0.08, f"GPU {gpu}\n{use}", ha="center", va="top", size=9)
