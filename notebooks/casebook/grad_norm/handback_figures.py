"""The figures of notebook 04. A run is a table of `handback.train`'s rows, indexed by seed and step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from casebook.figures import BUG, FIX, OTHER, REFERENCE, UPSTREAM, arrow, box, canvas, figure

_LANES = {"GPU": 0.4, "host buffer": 1.4, "program": 2.4}


def timeline(title: str, panels: Mapping[str, Sequence[tuple[int, float]]], note: str) -> None:
    """Each panel has, for each reply, the value that the GPU computed and the one that the program read."""
    axes = figure(title, rows=len(panels), note=note, figsize=(10.5, 0.8 + 1.9 * len(panels)), squeeze=False)
    for ax, (name, replies) in zip(axes[:, 0], panels.items(), strict=True):
        canvas(ax, 3 * len(replies) + 1.3, 2.8)
        ax.set_title(name, loc="left")
        for lane, y in _LANES.items():
            ax.text(1.15, y, lane, ha="right", va="center", color=REFERENCE)
        for number, (computed, read) in enumerate(replies):
            _reply(ax, 1.3 + 3 * number, computed, read)


def _reply(ax: Any, left: float, computed: int, read: float) -> None:
    gpu, buffer, program = _LANES.values()
    colour, read_at, wait_at, lands = FIX, left + 2.45, left + 1.45, left + 1.8
    before = "an old value"
    if read != computed:
        before = f"still {read:g}"
        colour, read_at, wait_at, lands = BUG, left + 1.45, left + 2.45, left + 2.5
    box(ax, left + 0.45, program, "start\ncopy", REFERENCE, (0.8, 0.7), fontsize=8)
    box(ax, wait_at, program, "wait", REFERENCE, (0.8, 0.7), fontsize=8)
    box(ax, read_at, program, f"read\n{read:g}", colour, (0.8, 0.7), fontsize=8, fontweight="bold")
    _span(ax, left + 0.45, lands, gpu, f"copying {computed}", OTHER)
    _span(ax, left, lands, buffer, before, REFERENCE)
    _span(ax, lands, left + 3, buffer, str(computed), FIX)
    arrow(ax, (lands, gpu + 0.25), (lands, buffer - 0.25), OTHER)
    arrow(ax, (read_at, buffer + 0.25), (read_at, program - 0.35), colour)


def _span(ax: Any, start: float, end: float, y: float, text: str, colour: str) -> None:
    box(ax, (start + end) / 2, y, text, colour, (end - start, 0.5), fontsize=8)


def training(title: str, reference: pd.DataFrame, runs: Mapping[str, pd.DataFrame], note: str) -> None:
    """Gradient norm and reward. The first run has the bug's colour, and the others those of fixes."""
    norms, rewards = figure(title, columns=2, note=note, figsize=(10.5, 3.9))
    styles = [
        {"color": BUG, "linewidth": 0.9},
        {"color": UPSTREAM, "linewidth": 1.4},
        {"color": OTHER, "linewidth": 1.4, "dashes": (4, 4)},
        {"color": FIX, "linewidth": 1.4, "dashes": (1, 3)},
    ]
    lines = [("CPU reference", reference, {"color": REFERENCE, "linewidth": 4, "alpha": 0.2})]
    lines += [(name, run, style) for (name, run), style in zip(runs.items(), styles, strict=False)]
    for name, run, style in lines:
        _norms(norms, run, **style)
        rewards.plot(run.reward.unstack("seed"), **style)[0].set_label(name)
    norms.set_ylabel("gradient norm")
    rewards.set(xlabel="PPO step", ylabel="mean reward", ylim=(0, 1.05))
    rewards.legend(loc="center right")


def _norms(ax: Any, run: pd.DataFrame, **style: Any) -> None:
    ax.plot(run.grad_norm.unstack("seed"), **style)
    ax.set_yscale("symlog", linthresh=0.1, linscale=0.5)  # since a norm can be zero
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("PPO step")


def ablation(title: str, runs: Mapping[str, pd.DataFrame], note: str) -> None:
    """A column for each run, the first being the reference: its norms, and the two sides of PPO's ratio."""
    axes = figure(
        title, rows=2, columns=len(runs), note=note, figsize=(11.5, 6.2), sharex="row", sharey="row"
    )
    colours = [REFERENCE] + [BUG] * len(runs)
    for (norms, tokens), (name, run), colour in zip(axes.T, runs.items(), colours, strict=False):
        norms.set_title(name)
        _norms(norms, run, color=colour, linewidth=0.9)
        last = run.groupby("seed").tail(len(run.index.unique("step")) // 2)
        old, new = np.concatenate(last.old_log_probs.tolist()), np.concatenate(last.log_probs.tolist())
        tokens.axline((0, 0), slope=1, color=REFERENCE, linewidth=0.8)
        tokens.plot(old, new, ".", color=colour, markersize=2)
        largest = np.exp((new - old).max())
        digits = 1 if largest < 100 else 0
        tokens.set(xlabel="old_log_prob, as received", title=f"largest ratio {largest:,.{digits}f}")
    axes[0, 0].set_ylabel("gradient norm")
    axes[1, 0].set_ylabel("log_prob, in the loss")
