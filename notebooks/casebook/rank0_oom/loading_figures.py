"""The drawing of notebook 05: which card each rank's weights went to."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.patches import Rectangle

from casebook.figures import BUG, REFERENCE, arrow, box, canvas, figure

_RANK_Y, _CARD_TOP, _CARD_HEIGHT, _WIDTH = 0.55, 2.1, 1.5, 0.88


def ranks_on_cards(
    title: str, panels: Mapping[str, pd.DataFrame], card_mib: float, *, colour: str, note: str
) -> None:
    """A panel for each table of `load_on_every_rank`. A rank that stayed on its card has `colour`."""
    size = 5.2 * max(len(panels), 1.5), 4.2
    note += " A dotted arrow is a rank that failed and kept nothing."
    axes = figure(title, columns=len(panels), note=note, figsize=size, squeeze=False)
    for ax, (name, ranks) in zip(axes[0], panels.items(), strict=True):
        canvas(ax, len(ranks), 4.1)
        ax.set_title(name)
        held = [0.0] * len(ranks)
        for rank in ranks.to_dict("records"):
            tint = BUG if rank["strayed"] else colour
            _rank(ax, rank, tint)
            for card in rank["physical cards"]:
                share = rank["MiB"] / len(rank["physical cards"]) / card_mib
                _weights(ax, rank["rank"], card, held[card], share, tint)
                held[card] += share
            for card in set(rank["full cards"]) - set(rank["physical cards"]):
                _arrow(ax, rank["rank"], card, tint, linestyle=":")
        for card, share in enumerate(held):
            _card(ax, card, f"{share * card_mib:.0f} of {card_mib} MiB")


def _rank(ax: Any, rank: dict[str, Any], colour: str) -> None:
    lines = [f"rank {rank['rank']}", f"sees {rank['cards visible']} of 4", f"selected {rank['selected']}"]
    if rank["error"]:
        lines.append("OUT OF MEMORY")
    box(ax, rank["rank"] + 0.5, _RANK_Y, "\n".join(lines), colour, (_WIDTH + 0.06, 0.95), fontsize=8)


def _arrow(ax: Any, rank: int, card: int, colour: str, **line: Any) -> None:
    arrow(ax, (rank + 0.5, _RANK_Y + 0.48), (card + 0.5 + 0.1 * (rank - card), _CARD_TOP), colour, **line)


def _weights(ax: Any, rank: int, card: int, below: float, share: float, colour: str) -> None:
    """An arrow from the rank, and its layer in the card. `below` and `share` are parts of the capacity."""
    _arrow(ax, rank, card, colour)
    top = _CARD_TOP + _CARD_HEIGHT * (1 - below - share)
    height = _CARD_HEIGHT * share
    label = f"rank {rank}" if share > 0.1 else ""
    box(ax, card + 0.5, top + height / 2, label, colour, (_WIDTH, height), fontsize=8)


def _card(ax: Any, card: int, use: str) -> None:
    corner = card + 0.5 - _WIDTH / 2, _CARD_TOP
    ax.add_patch(Rectangle(corner, _WIDTH, _CARD_HEIGHT, fill=False, edgecolor=REFERENCE, linewidth=1.5))
    ax.text(card + 0.5, _CARD_TOP + _CARD_HEIGHT + 0.08, f"card {card}\n{use}", ha="center", va="top", size=9)
