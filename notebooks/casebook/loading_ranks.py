"""Four Ray actors, each with a card of its own, load one checkpoint."""

import hashlib
import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import devsafe
from casebook import loaders
from casebook.local_ray import local_ray
from devsafe.sanitizer import Report, sanitize

RANKS = 4
RESOURCE = {"cuda": "GPU", "npu": "NPU"}
NOSET = {
    "cuda": "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",
    "npu": "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES",
}

Loader = Callable[[loaders.Weights, Path, str], None]
Row = dict[str, Any]


def digest(weights: loaders.Weights) -> str:
    """One hash of every tensor's name, shape, dtype and bytes."""
    total = hashlib.sha256()
    for key, tensor in sorted(weights.items()):
        total.update(f"{key} {tuple(tensor.shape)} {tensor.dtype}".encode())
        total.update(tensor.cpu().numpy())
    return total.hexdigest()


class Rank:
    def __init__(self, backend: str, folder: Path) -> None:
        import ray

        self.backend, self.folder = backend, folder
        self.weights: loaders.Weights = {}
        self.card = int(ray.get_runtime_context().get_accelerator_ids()[RESOURCE[backend]][0])
        torch.accelerator.set_device_index(self.card if os.environ[NOSET[backend]] == "1" else 0)

    def number(self) -> int:
        return self.card

    def load(self, loader: Loader, in_thread: bool) -> Row:
        """Load, and keep what arrived until `release`. Running out of memory is reported, not raised."""
        module, error = torch.get_device_module(self.backend), None
        for index in range(module.device_count()):
            module.reset_peak_memory_stats(index)
        try:
            if in_thread:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(loader, self.weights, self.folder, self.backend).result()
            else:
                loader(self.weights, self.folder, self.backend)
        except torch.OutOfMemoryError as failure:
            frames = traceback.extract_tb(failure.__traceback__)
            line = [frame.line for frame in frames if frame.filename == loaders.__file__][-1]
            error = f"{line}\nOutOfMemoryError: {failure}"
        return {**self._describe(module), "error": error}

    def _describe(self, module: ModuleType) -> Row:
        visible = range(module.device_count())
        return {
            "rank": self.card,
            "visible": len(visible),
            "current": f"{self.backend}:{module.current_device()}",
            "weights on": ", ".join(sorted({str(tensor.device) for tensor in self.weights.values()})),
            "physical cards": sorted({devsafe.sim.card_of(tensor) for tensor in self.weights.values()}),
            "cards touched": sum(module.max_memory_allocated(index) > 0 for index in visible),
            "MiB": sum(tensor.nbytes for tensor in self.weights.values()) / 2**20,
            "digest": digest(self.weights),
        }

    def release(self) -> None:
        self.weights.clear()

    def sanitized(self, loader: Loader) -> Report:
        with sanitize(raises=False) as report:
            loader({}, self.folder, self.backend)
        return report

    def timed(self, loader: Loader) -> float:
        weights: loaders.Weights = {}
        start = time.process_time()
        loader(weights, self.folder, self.backend)
        return 1000 * (time.process_time() - start)


def survey(backend: str, folder: Path, contestants: dict[str, tuple[Loader, bool]]) -> dict[str, list[Row]]:
    """Try each contestant (a loader, and whether it runs in a new thread) with NOSET off and on."""
    tables: dict[str, list[Row]] = {"ranks": [], "cards": [], "reports": [], "times": []}
    with local_ray(num_cpus=0, **_asking(backend, RANKS)) as ray:
        for noset in (False, True):
            variables = {"env_vars": {NOSET[backend]: str(int(noset))}}
            actor = ray.remote(Rank).options(num_cpus=0, runtime_env=variables, **_asking(backend, 1))
            ranks = [actor.remote(backend, folder) for _ in range(RANKS)]
            ranks.sort(key=lambda rank: ray.get(rank.number.remote()))
            for table, rows in _measure(ray, ranks, contestants).items():
                tables[table] += [{"backend": backend, "noset": noset, **row} for row in rows]
            for rank in ranks:
                ray.kill(rank)
    return tables


def _asking(backend: str, cards: int) -> dict[str, Any]:
    return {"num_gpus": cards} if backend == "cuda" else {"resources": {RESOURCE[backend]: cards}}


def _measure(
    ray: ModuleType, ranks: list[Any], contestants: dict[str, tuple[Loader, bool]]
) -> dict[str, list[Row]]:
    outcomes, cards = [], []
    for name, (loader, in_thread) in contestants.items():
        rows = ray.get([rank.load.remote(loader, in_thread) for rank in ranks])
        outcomes += [{"loader": name, **row} for row in rows]
        for card, stats in enumerate(devsafe.sim.stats()):
            cards.append({"loader": name, "card": card, "MiB": stats.bytes / 2**20})
        ray.get([rank.release.remote() for rank in ranks])
    # From here on one rank loads at a time, so no card fills up and no rank slows another.
    direct = {name: loader for name, (loader, in_thread) in contestants.items() if not in_thread}
    reports = [
        {"loader": name, "rank": number, "report": ray.get(rank.sanitized.remote(loader))}
        for name, loader in direct.items()
        for number, rank in enumerate(ranks)
    ]
    times = [
        {"loader": name, "ms": ray.get(rank.timed.remote(loader))}
        for rank in ranks * 2
        for name, loader in direct.items()
    ]
    return {"ranks": outcomes, "cards": cards, "reports": reports, "times": times}
