"""Runs grpo.py and its naive twin on Ray. Call `run_main` and `run_scripts` through `experiments.run`."""

import contextlib
import importlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from casebook.grpo_actors import Guest, Host, script
from casebook.local_ray import local_ray
from devsafe import sim
from devsafe.sanitizer import _journal, sanitize

History = list[dict[str, float]]


@dataclass(frozen=True)
class Job:
    checkpoint: str
    steps: int
    lr: float


@dataclass
class Outcome:
    history: History = field(default_factory=list)
    startup_bytes: list[int] = field(default_factory=list)  # for each physical card
    error: str = ""
    rules: set[str] = field(default_factory=set)
    report: str = ""


def summary(outcome: Outcome) -> dict[str, Any]:
    """One row of a table. A script that failed in its first step has no metrics."""
    row: dict[str, Any] = {"ends": "in an error" if outcome.error else "normally"}
    if outcome.history:
        row["last reward"] = outcome.history[-1]["reward"]
        row["peak gradient norm"] = max(step["grad_norm"] for step in outcome.history)
        row["peak KL"] = max(step["kl"] for step in outcome.history)
    if outcome.startup_bytes:
        row["card 0's share"] = outcome.startup_bytes[0] / sum(outcome.startup_bytes)
    return row | {"sanitizer": ", ".join(sorted(outcome.rules)) or "nothing"}


def run_main(**arguments: Any) -> History:
    """The script as a user runs it, with actors of its own."""
    with ray_on_every_card():
        return importlib.import_module("grpo").main(**arguments)


def run_scripts(
    job: Job, paths: dict[str, str], race: tuple[str, ...] = ()
) -> tuple[dict[str, Outcome], list[dict]]:
    """Train with each script, and again briefly under the sanitizer. Then time those named in `race`."""
    with ray_on_every_card() as (ray, card):
        actors = [ray.remote(Host).options(num_cpus=0, **card).remote() for _ in sim.stats()]
        hosts = sorted(actors, key=lambda host: ray.get(host.card.remote()))
        outcomes = {name: _train(hosts, job, path, job.steps) for name, path in paths.items()}
        for name, path in paths.items():
            outcomes[name].rules, outcomes[name].report = _check(hosts, job, path)
        return outcomes, _race(hosts, job, {name: paths[name] for name in race})


@contextlib.contextmanager
def ray_on_every_card() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives Ray, and the options that ask it for one card."""
    import torch

    count, npu = len(sim.stats()), hasattr(torch, "npu")
    cards = {"resources": {"NPU": count}} if npu else {"num_gpus": count}
    with local_ray(num_cpus=0, **cards) as ray:
        yield ray, {"resources": {"NPU": 1}} if npu else {"num_gpus": 1}


def _get(references: list[Any]) -> list[Any]:
    import ray

    return ray.get(references)


def _start(hosts: list[Any], job: Job, path: str, steps: int) -> tuple[Iterator[dict[str, float]], list[int]]:
    """What the script's `main` does. Gives its training loop, and each card's share of the start-up peaks."""
    built = [hosts[0].build.remote(path, "Trainer", job.checkpoint, job.lr)]
    built += [host.build.remote(path, "Rollout", job.checkpoint) for host in hosts[1:]]
    peaks: Counter[str] = sum(_get(built), Counter())
    trainer, *rollouts = (Guest(host, path) for host in hosts)
    return script(path).train(trainer, rollouts, steps), [peaks[card.uuid] for card in sim.stats()]


def _clear(hosts: list[Any]) -> None:
    _get([host.clear.remote() for host in hosts])


def _train(hosts: list[Any], job: Job, path: str, steps: int) -> Outcome:
    from ray.exceptions import RayTaskError

    outcome = Outcome()
    try:
        loop, outcome.startup_bytes = _start(hosts, job, path, steps)
        outcome.history.extend(loop)
    except RayTaskError as error:
        outcome.error = f"{type(error.cause).__name__}: {str(error.cause).splitlines()[0]}"
    _clear(hosts)
    return outcome


def _check(hosts: list[Any], job: Job, path: str) -> tuple[set[str], str]:
    with sanitize(raises=False) as report:
        _get([host.join_check.remote(os.environ[_journal.VARIABLE]) for host in hosts])
        outcome = _train(hosts, job, path, steps=2)
    if outcome.error and not report.findings:
        raise RuntimeError(f"{Path(path).name} failed under the sanitizer, with no finding: {outcome.error}")
    return report.rules, re.sub(r"\S*/(?:site-packages/|(?=grpo))", "", str(report))


def _race(hosts: list[Any], job: Job, paths: dict[str, str]) -> list[dict]:
    """The scripts take steps in turn, so that each meets the same load on the machine."""
    loops = {name: _start(hosts, job, path, job.steps)[0] for name, path in paths.items()}
    rows = []
    for _ in range(job.steps):
        for name, loop in loops.items():
            before, seconds = _traffic(), next(loop)["seconds"]
            rows.append({"script": name, "seconds": seconds, **(_traffic() - before)})
    for loop in loops.values():
        next(loop, None)  # lets it close its trainer
    _clear(hosts)
    return rows


def _traffic() -> Counter[str]:
    cards = sim.stats()
    return Counter(copies=sum(card.copies for card in cards), waits=sum(card.waits for card in cards))
