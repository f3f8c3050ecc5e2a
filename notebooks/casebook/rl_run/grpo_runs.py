"""Runs grpo.py and its naive twin on Ray. Call `run_scripts` through `Cluster.run`."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError

import grpo
from casebook.experiments import progress
from casebook.ray_jobs import one_gpu
from casebook.rl_run.grpo_actors import Guest, Host
from devsafe import sim
from devsafe.sanitizer import current_check, sanitize

History = list[dict[str, float]]
TRAFFIC = ("downloads", "uploads", "peer_copies", "waits")  # what a step counts, over all GPUs


@dataclass(frozen=True)
class Job:
    checkpoint: str
    steps: int
    lr: float


@dataclass
class Outcome:
    history: History = field(default_factory=list)
    startup_bytes: list[int] = field(default_factory=list)  # for each physical GPU
    error: str = ""
    rules: set[str] = field(default_factory=set)
    report: str = ""


def symptom(outcome: Outcome, reference: History) -> str:
    """What went wrong, in a few words. Empty if the run follows the reference and loads the GPUs evenly."""
    if outcome.error:
        return f"it stopped in step {len(outcome.history) + 1} with {outcome.error}"
    if not follows(outcome.history, reference):
        reward, expected = outcome.history[-1]["reward"], reference[-1]["reward"]
        return f"it left the reference with no error, and its last reward is {reward:.2f} for {expected:.2f}"
    if len(set(outcome.startup_bytes)) > 1:
        return f"it followed the reference, but GPU 0 took {_share_of_gpu_0(outcome):.0%} of the memory"
    return ""


def follows(history: History, reference: History) -> bool:
    """Whether every step's reward, gradient norm and KL are the reference's."""
    if len(history) != len(reference):
        return False
    for step, expected in zip(history, reference, strict=True):
        for metric in ("reward", "grad_norm", "kl"):
            if not math.isclose(step[metric], expected[metric], rel_tol=1e-3, abs_tol=1e-5):
                return False
    return True


def _share_of_gpu_0(outcome: Outcome) -> float:
    return outcome.startup_bytes[0] / sum(outcome.startup_bytes)


def summary(outcome: Outcome) -> dict[str, Any]:
    """One row of a table. A script that failed in its first step has no metrics."""
    row: dict[str, Any] = {"ends": "in an error" if outcome.error else "normally"}
    if outcome.history:
        row["last reward"] = outcome.history[-1]["reward"]
        row["peak gradient norm"] = max(step["grad_norm"] for step in outcome.history)
        row["peak KL"] = max(step["kl"] for step in outcome.history)
    if outcome.startup_bytes:
        row["GPU 0's share"] = _share_of_gpu_0(outcome)
    return row | {"sanitizer": ", ".join(sorted(outcome.rules)) or "nothing"}


def run_scripts(job: Job, backend: str, paths: dict[str, str]) -> dict[str, Outcome]:
    """Train with each script, and again briefly under the sanitizer."""
    progress("Starting an actor on each GPU.")
    actors = [ray.remote(Host).options(**one_gpu(backend)).remote() for _ in sim.stats()]
    hosts = sorted(actors, key=lambda host: ray.get(host.gpu.remote()))
    outcomes = {name: _train(hosts, job, path, job.steps) for name, path in paths.items()}
    for name, path in paths.items():
        outcomes[name].rules, outcomes[name].report = _check(hosts, job, path)
    return outcomes


def _start(hosts: list[Any], job: Job, path: str, steps: int) -> tuple[Iterator[dict[str, float]], list[int]]:
    """What the script's `main` does. Gives its training loop, and each GPU's share of the start-up peaks."""
    built = [hosts[0].build.remote(path, "Trainer", job.checkpoint, job.lr)]
    built += [host.build.remote(path, "Rollout", job.checkpoint) for host in hosts[1:]]
    peaks: Counter[str] = sum(ray.get(built), Counter())
    trainer, *rollouts = (Guest(host, path) for host in hosts)
    return grpo.train(trainer, rollouts, steps), [peaks[gpu.uuid] for gpu in sim.stats()]


def _clear(hosts: list[Any]) -> None:
    ray.get([host.clear.remote() for host in hosts])


def _train(hosts: list[Any], job: Job, path: str, steps: int) -> Outcome:
    outcome = Outcome()
    try:
        loop, outcome.startup_bytes = _start(hosts, job, path, steps)
        before = _traffic()
        for metrics in loop:
            now = _traffic()
            outcome.history.append(metrics | {kind: now[kind] - before[kind] for kind in TRAFFIC})
            before = now
            progress(f"{Path(path).name}: step {metrics['step']} of {steps}.")
    except RayTaskError as error:
        outcome.error = f"{type(error.cause).__name__}: {str(error.cause).splitlines()[0]}"
    _clear(hosts)
    return outcome


def _check(hosts: list[Any], job: Job, path: str) -> tuple[set[str], str]:
    with sanitize(raises=False) as report:
        ray.get([host.join_check.remote(current_check()) for host in hosts])
        outcome = _train(hosts, job, path, steps=2)
    if outcome.error and not report.findings:
        raise RuntimeError(f"{Path(path).name} failed under the sanitizer, with no finding: {outcome.error}")
    # The sanitizer takes the frame of forked_workers, under every worker, for the user's own code.
    text = re.sub(r"\S*/forked_workers.py:\d+\n.*\n *inside ", "", str(report))
    return report.rules, re.sub(r"\S*/(?:site-packages/|(?=grpo))", "", text)


def _traffic() -> Counter[str]:
    total: Counter[str] = Counter()
    for gpu in sim.stats():
        total.update({kind: getattr(gpu, kind) for kind in TRAFFIC})
    return total
