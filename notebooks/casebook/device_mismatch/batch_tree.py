"""Draws a batch as a tree, with each leaf coloured by where it is."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.patches import Patch

from casebook.figures import BUG, FIX, REFERENCE, box, canvas, figure

_MOST_SAMPLES = 8
_ON_GPU, _STRAY, _KEPT, _NO_TENSOR = "on the GPU", "left on the host", "meant for the host", "not a tensor"
_COLOURS = {_ON_GPU: FIX, _STRAY: BUG, _KEPT: REFERENCE, _NO_TENSOR: "#dddddd"}


def _leaf(entry: Any, belongs_on_host: bool) -> tuple[str, str]:
    """Its text, and its kind."""
    if not torch.is_tensor(entry):
        return type(entry).__name__, _NO_TENSOR
    if not entry.is_cpu:
        return str(entry.device), _ON_GPU
    if belongs_on_host:
        return "cpu", _KEPT
    return "cpu", _STRAY


def draw_batch(batch: dict[str, Any], on_host: Sequence[str], label: str) -> None:
    leaves = {key: [_leaf(entry, key in on_host) for entry in entries] for key, entries in batch.items()}
    strays = [key for key, row in leaves.items() if any(kind == _STRAY for _, kind in row)]
    title = "Every tensor that the loss reads is on the GPU"
    if strays:
        title = (
            f"Ingest leaves {len(strays)} of the batch's {len(batch)} keys behind, and nothing says so yet"
        )
    note = f"The batch as the loss gets it, with a leaf for each sample, up to {_MOST_SAMPLES} ({label})."
    ax = figure(title, note=note, figsize=(9, 1.2 + 0.27 * len(batch)))
    canvas(ax, _MOST_SAMPLES + 4.6, len(batch))
    middle, line = len(batch) / 2, {"color": REFERENCE, "linewidth": 0.8}
    ax.text(0, middle, "batch", va="center")
    ax.plot([0.7, 1], [middle, middle], [1, 1], [0.5, len(batch) - 0.5], **line)
    for number, (key, row) in enumerate(leaves.items()):
        y = number + 0.5
        ax.plot([1, 4.55], [y, y], **line)
        colour = BUG if key in strays else "black"
        ax.text(1.4, y, key, va="center", color=colour, bbox={"color": "white", "pad": 2})
        for sample, (text, kind) in enumerate(row[:_MOST_SAMPLES]):
            box(ax, 5 + sample, y, text, _COLOURS[kind], (0.9, 0.8), fontsize=8)
    keys = [
        Patch(facecolor=(colour, 0.15), edgecolor=colour, label=kind) for kind, colour in _COLOURS.items()
    ]
    ax.legend(handles=keys, loc="upper right", bbox_to_anchor=(1, 0), ncols=len(keys))
