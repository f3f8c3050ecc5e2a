"""Runs examples/verl_grpo.py on a release of verl, on two simulated GPUs and under the sanitizer."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from safetensors.torch import load_file

from casebook import experiments, ray_jobs
from casebook.folders import examples
from casebook.verl_trainer.driver import verl_trainer

# What verl needs beside the notebooks' own packages.
PACKAGES = (examples() / "verl_requirements.txt").read_text().split()
METRICS = {
    "critic/score/mean": "reward",
    "actor/grad_norm": "gradient norm",
    "training/rollout_probs_diff_max": "gap to the CPU",
}
cluster = ray_jobs.cluster(gpus=2, npus=0, cpus=32)


class Job(NamedTuple):
    metrics: pd.DataFrame  # verl's own, for each step
    checkpoint: dict[str, Any]  # the weights on disk
    sent: list[dict[str, Any]]  # the weights that the rollout got, before training and after each step
    report: Any  # the sanitizer's


def releases(verl: str) -> list[str]:
    return [f"verl=={verl}", *PACKAGES]


def train(verl: str, settings: list[str], *, late: float, plugin: str = "") -> Job:
    """`plugin` is the text of a module that every process runs as it imports verl."""
    with tempfile.TemporaryDirectory() as name, cluster.running() as variables:
        folder = Path(name)
        (folder / "verl_plugin.py").write_text(plugin)
        rows, report = experiments.run(
            verl_trainer,
            folder,
            settings,
            machine=f"--devices 2 --late {late}",
            releases=releases(verl),
            sanitized=True,
            env=experiments.OFFLINE | variables,
            timeout=1800,
        )
        if rows is None:
            raise RuntimeError(f"The sanitizer stopped verl:\n{report}")
        metrics = pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="step"))
        sent = [load_file(folder / f"{step}.safetensors") for step in range(len(rows) + 1)]
        checkpoint = load_file(folder / "model.safetensors")
    return Job(metrics[list(METRICS)].rename(columns=METRICS), checkpoint, sent, report)


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    """The largest difference between two sets of weights."""
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


def distance(job: Job, reference: Job) -> float:
    """The largest difference between two jobs' weights, over the steps that both took."""
    return max(map(difference, job.sent, reference.sent))


def summary(job: Job, reference: Job) -> dict[str, Any]:
    return {
        "steps": len(job.metrics),
        "last reward": job.metrics.reward.iloc[-1],
        "gap to the CPU": job.metrics["gap to the CPU"].max(),
        "weights' distance from the reference": distance(job, reference),
        "findings": sorted(job.report.rules),
    }
