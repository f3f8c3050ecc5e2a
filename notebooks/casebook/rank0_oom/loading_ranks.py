"""Notebook 05's job: four Ray actors, each with a card of its own, load one checkpoint."""

import hashlib
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import devsafe
from casebook import experiments, ray_jobs

RANKS = 4

# Called with the checkpoint's folder and "cuda" or "npu". Pairs let a failure show how far it got.
Loader = Callable[[Path, str], Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]]


class Checkpoint(NamedTuple):
    folder: Path
    mib: float
    digest: str  # of the model as it stood on the CPU, so it owes nothing to any loader


def write_checkpoint(folder: Path, layers: int) -> Checkpoint:
    """Save a Llama with random weights, in about four shards."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 1024, "hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 6}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    mib = _mib(model.state_dict())
    model.save_pretrained(folder, max_shard_size=int(mib * 2**20 / 3.5))
    return Checkpoint(folder, mib, _digest(model.state_dict()))


def _mib(weights: Mapping[str, Tensor]) -> float:
    return sum(tensor.nbytes for tensor in weights.values()) / 2**20


def _digest(weights: Mapping[str, Tensor]) -> str:
    """One hash of every tensor's name, shape, dtype and bytes."""
    total = hashlib.sha256()
    for key, tensor in sorted(weights.items()):
        total.update(f"{key} {tuple(tensor.shape)} {tensor.dtype}".encode())
        total.update(tensor.cpu().numpy())
    return total.hexdigest()


class Rank:
    """card: the physical card that Ray assigned. index: its number in this process. weights: what has arrived."""

    def __init__(self, backend: str, checkpoint: Checkpoint) -> None:
        self.backend, self.checkpoint = backend, checkpoint
        self.weights: dict[str, Tensor] = {}
        self.card = ray_jobs.assigned_card(backend)
        self.index = 0
        if torch.accelerator.device_count() > 1:
            self.index = self.card
        torch.accelerator.set_device_index(self.index)

    def load(self, loader: Loader) -> dict[str, Any]:
        """Running out of memory is reported, not raised."""
        module, error = torch.get_device_module(self.backend), ""
        visible = range(module.device_count())
        for index in visible:
            module.reset_peak_memory_stats(index)
        try:
            self.weights.update(loader(self.checkpoint.folder, self.backend))
        except torch.OutOfMemoryError as failure:
            line = traceback.extract_tb(failure.__traceback__)[1].line
            error = f"{line}\nOutOfMemoryError: {failure}"
        cards = sorted({devsafe.sim.card_of(tensor) for tensor in self.weights.values()} - {None})
        touched = {index for index in visible if module.max_memory_allocated(index)}
        # A rank that finds the card full already has allocated nothing, but its error names the card.
        full = [int(index) for index in re.findall(r"PU (\d+) has a total", error)]
        touched.update(full)
        return {
            "rank": self.card,
            "cards visible": len(visible),
            "selected": f"{self.backend}:{module.current_device()}",
            "weights on": ", ".join(sorted({str(tensor.device) for tensor in self.weights.values()})),
            "physical cards": cards,
            "MiB": _mib(self.weights),
            "error": error,
            "full cards": full if len(visible) > 1 else [self.card] * len(full),
            "strayed": bool(touched - {self.index}),  # however briefly
            "right bytes": _digest(self.weights) == self.checkpoint.digest,
        }

    def release(self) -> None:
        self.weights.clear()


def load_on_every_rank(backend: str, checkpoint: Checkpoint, loaders: Mapping[str, Loader]) -> list[dict]:
    """All ranks load at once, with each loader in turn. Gives a row for each loader and rank."""
    import ray

    actor = ray.remote(Rank).options(**ray_jobs.one_card(backend))
    ranks, rows = [actor.remote(backend, checkpoint) for _ in range(RANKS)], []
    for name, loader in loaders.items():
        experiments.progress(f"{RANKS} ranks on {backend}: {name}")
        ray.get([rank.release.remote() for rank in ranks])  # which also waits until all have started
        outcomes = ray.get([rank.load.remote(loader) for rank in ranks])
        rows += [{"loader": name, **row} for row in sorted(outcomes, key=lambda row: row["rank"])]
    return rows
