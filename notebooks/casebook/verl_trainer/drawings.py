"""The figures of notebook 08."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from casebook import figures
from casebook.figures import BUG, OTHER, REFERENCE

EMBEDDING = "model.embed_tokens.weight"
# Each is a lane (0 for the host, 1 for the GPU), a position, a text and a colour.
_EVENTS = [
    (0, 1, 'model.to("cpu",\nnon_blocking=True)', REFERENCE),
    (0, 3, "FSDP2 copies the buffer\ninto a padded one", BUG),
    (0, 5, "the model keeps\nthe padded zeros", BUG),
    (0, 7, "synchronize(),\nthen reload", REFERENCE),
    (1, 2, "earlier work", OTHER),
    (1, 5, "the shard lands in a buffer\nthat nothing uses any more", REFERENCE),
    (1, 7, "the GPU gets\nthe zeros", BUG),
]


def mechanism(conclusion: str) -> None:
    ax = figures.figure(conclusion, note="A drawing. Time goes to the right.", figsize=(10, 2.6))
    figures.canvas(ax, 8, 2)
    for lane, name in enumerate(["host", "GPU"]):
        ax.text(0, lane + 0.5, name, ha="right", va="center", fontweight="bold")
    for lane, position, text, colour in _EVENTS:
        figures.box(ax, position, lane + 0.5, text, colour, (1.8, 0.6))
    figures.arrow(ax, (1.5, 0.8), (4.1, 1.25), REFERENCE, linestyle="--")
    figures.arrow(ax, (7, 0.8), (7, 1.2), BUG)
    plt.show()


def embeddings(conclusion: str, weights: dict[str, Any], tokens: list[str], note: str) -> None:
    """The size of each value in each set of weights' embedding, with a line between the two ranks' rows."""
    axes = figures.figure(conclusion, columns=len(weights), note=note, sharey=True, figsize=(10, 2.8))
    for ax, (name, state) in zip(axes, weights.items(), strict=True):
        image = ax.imshow(state[EMBEDDING].abs(), cmap="Greys", vmin=0, vmax=0.04, aspect="auto")
        ax.axhline(len(tokens) / 2, color=BUG)
        ax.set(title=name, xlabel="hidden unit", yticks=range(len(tokens)), yticklabels=tokens)
        ax.grid(False)
    plt.colorbar(image, ax=axes, label="absolute value")
    plt.show()


def training(conclusion: str, runs: dict[str, tuple[pd.DataFrame, str]], note: str) -> None:
    """Each run is its metrics and a colour. The reference is drawn wide, since a fix lies on top of it."""
    axes = figures.figure(conclusion, columns=2, note=note, figsize=(10, 3.6))
    for ax, column in zip(axes, ["reward", "gradient norm"], strict=True):
        for name, (metrics, colour) in runs.items():
            ax.plot(
                metrics[column], "o-", color=colour, label=name, linewidth=5 if colour == REFERENCE else 1.5
            )
        ax.set(xlabel="step", ylabel=column, ylim=(0, None), xticks=metrics.index)
    axes[0].set(ylim=(0, 1.05), ylabel="reward (share of right answers)")
    axes[0].legend()
    plt.show()
