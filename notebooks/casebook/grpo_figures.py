"""The figures of notebook 06."""

from typing import Any

import pandas as pd

from casebook.figures import BUG, FIX, REFERENCE, figure
from casebook.grpo_runs import Outcome

CURVES = {"reward": "mean reward", "grad_norm": "gradient norm", "kl": "KL, sampler to\ntrainer (nats)"}


def symptoms(
    title: str, naive: dict[str, Outcome], safe: dict[str, Outcome], reference: pd.DataFrame
) -> None:
    """A column for each bug and a row for each thing that a dashboard would show."""
    note = "Simulated cards. Memory is each process's peak as it loads the checkpoint, summed by card."
    axes = figure(title, rows=4, columns=len(naive), note=note, figsize=(12.5, 8.2), sharey="row")
    for column, name in zip(axes.T, naive, strict=True):
        column[0].set_title(name)
        for ax, metric in zip(column, CURVES, strict=False):
            _curves(ax, metric, naive[name], safe[name], reference)
        _memory(column[3], naive[name], safe[name])
    for ax, label in zip(axes[:, 0], [*CURVES.values(), "memory at start-up\n(KiB)"], strict=True):
        ax.set_ylabel(label)
    axes[0, 0].set_ylim(0, 1.05)
    axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=3)


def _curves(ax: Any, metric: str, naive: Outcome, safe: Outcome, reference: pd.DataFrame) -> None:
    ax.plot(reference["step"], reference[metric], color=REFERENCE, lw=6, alpha=0.25, label="CPU reference")
    for outcome, colour, line, label in ((safe, FIX, "-", "devsafe"), (naive, BUG, "--", "naive")):
        steps, values = ([row[key] for row in outcome.history] for key in ("step", metric))
        ax.plot(steps, values, line, color=colour, lw=1.7, label=label)
    if naive.error and metric == "reward":
        stop = f"naive: error\nin step {len(naive.history) + 1}"
        ax.text(0.97, 0.17, stop, color=BUG, ha="right", va="center", transform=ax.transAxes)
    ax.set_xlabel("step")


def _memory(ax: Any, naive: Outcome, safe: Outcome) -> None:
    for outcome, colour, shift in ((naive, BUG, -0.2), (safe, FIX, 0.2)):
        for card, nbytes in enumerate(outcome.startup_bytes):
            ax.bar(card + shift, nbytes / 1024, width=0.4, color=colour)
    ax.set(xlabel="card", xticks=range(len(safe.startup_bytes)))


def cost(steps: pd.DataFrame) -> None:
    """`steps` has a row for each step of each script."""
    median = steps.groupby("script").median()
    ratio = median.loc["devsafe", "seconds"] / median.loc["naive", "seconds"]
    axes = figure(
        f"On the simulator, a devsafe step takes {ratio:.2f} times as long as a naive one",
        columns=3,
        note="Medians over steps taken in turn, in the control's environment; each dot is a step. "
        "Time is the controller's wall clock on a CPU, Ray included, and never a device's.",
    )
    labels = {
        "seconds": "seconds per step",
        "copies": "copies to and from cards",
        "waits": "waits for a card",
    }
    for ax, (column, label) in zip(axes, labels.items(), strict=True):
        values = median.loc[["naive", "devsafe"], column]
        bars = ax.bar([f"{name}\n{value:.3g}" for name, value in values.items()], values, color=[BUG, FIX])
        ax.set_ylabel(label)
        for bar, name in zip(bars, values.index, strict=True):
            each = steps.loc[(steps["script"] == name), column]
            ax.plot([bar.get_center()[0]] * len(each), each, ".", color="black", alpha=0.3)
