"""The README's figure: each bug's symptom before and after the fix, from the tables in data/results."""

import json
from typing import Any

import pandas as pd

from casebook.figures import BUG, FIX, REFERENCE, figure
from casebook.folders import DATA


def draw() -> Any:
    title = "Five bugs, each in its own released package, before and after the fix"
    note = "Simulated GPUs, on a CPU. From the recorded results of notebooks 01 to 05."
    axes = figure(title, rows=2, columns=3, note=note, figsize=(10.5, 6.4), dpi=120)
    zeros, wrong, host, norm, crowded, legend = axes.flat

    returns = _table("01_ipc_zeroing", "returns").set_index("round")
    zeros.set(title="1. Weights arrive as zeros\nTorchRL 0.13.3, WSL2", xlabel="round", ylabel="return")
    _curves(zeros, returns["TorchRL 0.13.3"], returns["0.13.3 with devsafe"])
    _name(zeros, "never learns", 0.5, 0.1)

    peaks, engines = _table("02_wrong_card", "peak_mib"), _table("02_wrong_card", "engines")
    wrong.set_title("2. A tensor names the wrong GPU\nSGLang 0.4.4.post2")
    _memory(wrong, peaks["SGLang 0.4.4.post2"], peaks["devsafe.share"], engines["capacity MiB"].max())
    full = peaks["SGLang 0.4.4.post2"][0]
    wrong.bar(
        -0.2,
        engines["cache MiB"].max(),
        0.4,
        full,
        fill=False,
        hatch="///",
        edgecolor=BUG,
        label="an allocation that is refused",
    )

    rewards = _table("03_device_mismatch", "training").set_index(["ingest", "round"]).reward
    host.set(title="3. A host tensor reaches the loss\nmiles 0.0.2", xlabel="round", ylabel="mean reward")
    _curves(host, rewards["miles 0.0.2"], rewards["devsafe.move"])
    host.plot(rewards["miles 0.0.2"].tail(1), "X", color=BUG, markersize=11)
    _name(host, "the loss raises\nin the next round", 0.38, 0.1)

    norms = _table("04_grad_norm", "steps").set_index(["run", "step"]).grad_norm
    norm.set(title="4. The gradient norm diverges\nverl 0.5.0, NPU", xlabel="step", ylabel="gradient norm")
    _curves(norm, norms["verl 0.5.0"], norms["devsafe.move"])
    _name(norm, "spikes, and\nnothing is learnt", 0.05, 0.6)

    held = _table("05_rank0_oom", "held_mib")
    crowded.set_title("5. Every rank loads onto GPU 0\nmbridge 0.15.1, Ray")
    _memory(crowded, held["mbridge"], held["devsafe"], held["capacity"].max())

    legend.axis("off")
    legend.legend(*wrong.get_legend_handles_labels(), loc="center", fontsize=12)
    return legend.figure


def _table(notebook: str, name: str) -> pd.DataFrame:
    record = json.loads((DATA / "results" / f"{notebook}.json").read_text())
    return pd.DataFrame(record["tables"][name])


def _curves(ax: Any, before: pd.Series, after: pd.Series) -> None:
    ax.plot(after, color=FIX, linewidth=2.5)
    ax.plot(before, color=BUG)
    ax.locator_params(axis="x", integer=True)


def _name(ax: Any, symptom: str, x: float, y: float) -> None:
    ax.text(x, y, symptom, color=BUG, fontweight="bold", transform=ax.transAxes)


def _memory(ax: Any, before: pd.Series, after: pd.Series, capacity: float) -> None:
    ax.bar(before.index - 0.2, before, 0.4, color=BUG, label="before: the release as it is")
    ax.bar(after.index + 0.2, after, 0.4, color=FIX, label="after: with devsafe")
    ax.axhline(capacity, color=REFERENCE, linestyle="--", label="a GPU's capacity")
    ax.set(xlabel="GPU", xticks=before.index, ylabel="peak memory (MiB)", ylim=(0, 1.3 * capacity))
    _name(ax, "GPU 0 runs out of memory", 0.03, 0.9)
