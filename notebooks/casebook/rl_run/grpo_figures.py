"""The figures of notebook 06."""

from typing import Any

import pandas as pd

from casebook.figures import BUG, FIX, REFERENCE, arrow, bars, box, canvas, figure
from casebook.rl_run.grpo_runs import TRAFFIC, History, Outcome

CURVES = {"reward": "mean reward", "grad_norm": "gradient norm", "kl": "KL, sampler to\ntrainer (nats)"}


def job_map(workers: int) -> None:
    """Who sends what to whom, and which bug waits on each way."""
    ax = figure("Every bug sits where a tensor changes devices", figsize=(10.5, 4.4))
    canvas(ax, 12, 6)
    box(ax, 6, 0.5, "checkpoint, on disk", REFERENCE, (3, 0.7))
    box(ax, 1.4, 3, "trainer\ncard 0", REFERENCE, (2.4, 1.2))
    box(ax, 10.6, 3, f"{workers} rollout workers\ncards 1 to {workers}", REFERENCE, (2.4, 1.2))
    box(ax, 6, 5.5, "controller, on the host:\nscores the answers", REFERENCE, (3, 0.9))
    arrow(ax, (4.5, 0.5), (1.4, 2.4), REFERENCE)
    ways = [
        ((7.5, 0.5), (10.6, 2.4), "load", (9.2, 1.0, "left"), "5: onto card 0"),
        (
            (2.6, 3),
            (9.4, 3),
            "weights, every step",
            (6, 2.75, "center"),
            "1: as zeros    2: on the wrong card",
        ),
        ((10.6, 3.6), (7.5, 5.5), "answers", (9.3, 5.3, "left"), "4: read before the copy ends"),
        ((4.5, 5.5), (1.4, 3.6), "scored batch", (2.7, 5.3, "right"), "3: partly left on the host"),
    ]
    for start, end, cargo, (x, y, side), bugs in ways:
        arrow(ax, start, end, BUG, linewidth=1.5)
        ax.text(x, y - 0.35, cargo, ha=side, color=REFERENCE)
        ax.text(x, y, bugs, ha=side, color=BUG, fontweight="bold")


def symptoms(title: str, naive: dict[str, Outcome], safe: dict[str, Outcome], reference: History) -> None:
    """A column for each run in `naive`, and a row for each thing that a dashboard would show.

    A column that `safe` lacks is an edit of the naive script, and says so in place of a second curve.
    """
    note = "Simulated cards. Memory is each process's peak as it loads the checkpoint, summed by card."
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
    for card, nbytes in enumerate(outcome.startup_bytes):
        column[3].bar(card + shift, nbytes / 1024, width=0.4, color=colour)
    column[3].set(xlabel="card", xticks=range(4), xlim=(-0.6, 3.6))


def traffic(counts: pd.DataFrame) -> None:
    """`counts` has a row for "naive" and for "devsafe", and a column for each kind of traffic."""
    copies = counts.drop(columns="waits").sum(axis=1)
    title = (
        f"A step makes {copies['devsafe']:.0f} copies and {counts.waits['devsafe']:.0f} waits with devsafe, "
    )
    title += f"and {copies['naive']:.0f} and {counts.waits['naive']:.0f} without"
    note = "Counted on the simulator in the control's environment, over all cards; medians of the steps. Not a time."
    axes = figure(title, columns=len(TRAFFIC), note=note, figsize=(10.5, 2.2), sharey=True)
    for ax, kind in zip(axes, TRAFFIC, strict=True):
        bars(ax, counts[kind], [BUG, FIX], kind.replace("peer_copies", "copies between cards"))
        ax.locator_params(axis="x", integer=True, nbins=5)
