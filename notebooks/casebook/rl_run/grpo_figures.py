"""The figure of notebook 06."""

from typing import Any

import pandas as pd

from casebook.figures import BUG, FIX, REFERENCE, figure
from casebook.rl_run.grpo_runs import History, Outcome

CURVES = {"reward": "mean reward", "grad_norm": "gradient norm", "kl": "KL, sampler to\ntrainer (nats)"}


def symptoms(title: str, naive: dict[str, Outcome], safe: dict[str, Outcome], reference: History) -> None:
    """A column for each run in `naive`, and a row for each thing that a dashboard would show.

    A column that `safe` lacks is an edit of the naive script, and says so in place of a second curve.
    """
    note = "Simulated GPUs. Memory is each process's peak as it loads the checkpoint, summed by GPU."
    axes = figure(title, rows=4, columns=len(naive), note=note, figsize=(12.5, 8.4), sharey="row")
    expected = pd.DataFrame(reference).set_index("step")
    for column, name in zip(axes.T, naive, strict=True):
        runs = [(naive[name], "naive", BUG, "--")]
        if name in safe:
            column[0].set_title(f"{name}\n")
            runs.insert(0, (safe[name], "devsafe", FIX, "-"))
        else:
            column[0].set_title(f"{name}\n(injected; naive only)")
        for ax, metric in zip(column, CURVES, strict=False):
            ax.plot(expected[metric], color=REFERENCE, lw=6, alpha=0.25, label="CPU reference")
            ax.set_xlabel("step")
        for run in runs:
            _draw_run(column, *run)
    for ax, label in zip(axes[:, 0], [*CURVES.values(), "memory at start-up\n(KiB)"], strict=True):
        ax.set_ylabel(label)
    axes[0, 0].set_ylim(0, 1.05)
    axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=3)


def _draw_run(column: Any, outcome: Outcome, label: str, colour: str, line: str) -> None:
    for ax, metric in zip(column, CURVES, strict=False):
        steps, values = ([row[key] for row in outcome.history] for key in ("step", metric))
        ax.plot(steps, values, line, color=colour, lw=1.7, label=label)
    if outcome.error:
        stop = f"{label}: error\nin step {len(outcome.history) + 1}"
        column[0].text(0.97, 0.17, stop, color=colour, ha="right", va="center", transform=column[0].transAxes)
    shift = -0.2 if label == "naive" else 0.2
    for gpu, nbytes in enumerate(outcome.startup_bytes):
        column[3].bar(gpu + shift, nbytes / 1024, width=0.4, color=colour)
    column[3].set(xlabel="GPU", xticks=range(4), xlim=(-0.6, 3.6))
