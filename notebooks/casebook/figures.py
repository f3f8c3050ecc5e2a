"""One look for every figure: the title is the conclusion, and each role keeps its colour."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

REFERENCE, BUG, FIX, UPSTREAM, OTHER = "#555555", "#d55e00", "#0072b2", "#009e73", "#cc79a7"

STYLE = {
    "figure.dpi": 90,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.hspace": 0.06,
    "figure.facecolor": "white",  # so that a dark theme does not show through
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.min_exponent": 4,  # 0.1 and 60 on a log axis, in place of powers of ten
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


def bars(
    ax: Any, values: Mapping[str, float], colours: Sequence[str], unit: str, digits: str = ",.0f"
) -> None:
    """One labelled bar for each value, from the top down."""
    names, lengths = zip(*values.items(), strict=True)
    drawn = ax.barh(names, lengths, color=colours, height=0.6)
    ax.bar_label(drawn, fmt=f"{{:{digits}}}", padding=3)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(unit)
    ax.margins(x=0.3)
    ax.grid(False, axis="y")


def canvas(ax: Any, width: float, height: float) -> None:
    """Make `ax` a blank sheet for `box` and `arrow`, with (0, 0) at the top left."""
    ax.set(xlim=(-0.02 * width, 1.02 * width), ylim=(1.02 * height, -0.02 * height), xticks=[], yticks=[])
    ax.spines[:].set(visible=len(ax.figure.axes) > 1, color="#bbbbbb")  # A frame tells panels apart.


def box(ax: Any, x: float, y: float, text: str, colour: str, size: tuple[float, float], **font: Any) -> None:
    """A tinted rectangle of `size` around (x, y), with `text` in it."""
    corner = x - size[0] / 2, y - size[1] / 2
    ax.add_patch(Rectangle(corner, *size, facecolor=(colour, 0.15), edgecolor=colour, clip_on=False))
    ax.text(x, y, text, **{"ha": "center", "va": "center", "fontsize": 9, **font})


def arrow(ax: Any, start: tuple[float, float], end: tuple[float, float], colour: str, **line: Any) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0, **line}
    ax.annotate("", end, start, arrowprops=style)
