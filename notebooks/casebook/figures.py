"""One look for every figure: the title is the conclusion, and each role keeps its colour."""

from typing import Any

import matplotlib.pyplot as plt

REFERENCE, BUG, FIX, UPSTREAM, OTHER = "#555555", "#d55e00", "#0072b2", "#009e73", "#cc79a7"

STYLE = {
    "figure.dpi": 90,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


def figure(conclusion: str, *, rows: int = 1, columns: int = 1, note: str = "", **options: Any) -> Any:
    """Start a figure and return its axes. `note` says what was measured or timed, and on what."""
    plt.style.use(STYLE)
    options.setdefault("figsize", (max(7.5, 3.4 * columns), 0.9 + 2.7 * rows))
    drawing, axes = plt.subplots(rows, columns, **options)
    drawing.suptitle(conclusion, fontweight="bold", x=0.01, ha="left", wrap=True)
    if note:
        drawing.supxlabel(note, fontsize=8, color=REFERENCE, x=0.01, ha="left", wrap=True)
    return axes
