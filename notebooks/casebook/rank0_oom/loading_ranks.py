"""Four Ray actors, each with a GPU of its own, load one checkpoint."""

import json
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import devsafe
from casebook import experiments, ray_jobs

RANKS = 4
MBRIDGE = "mbridge==0.15.1"
RELEASES = [MBRIDGE, "megatron-core==0.16.1", "einops==0.8.2", "triton==3.7.1"]  # it imports the others

# Called with the checkpoint's folder and the weights' names. Pairs let a failure show how far it got.
Loader = Callable[[str, list[str]], Iterable[tuple[str, Tensor]]]


def model(layers: int) -> dict[str, Tensor]:
    """The same random weights in every process, 2 MiB a layer."""
    torch.manual_seed(0)
    names = [
        f"model.layers.{layer}.self_attn.{part}_proj.weight" for layer in range(layers) for part in "qkvo"
    ]
    return {name: torch.randn(512, 512, dtype=torch.bfloat16) for name in names}


def write_checkpoint(folder: str, layers: int) -> None:
    """A file for each weight, and Hugging Face's index of them."""
    files = {}
    for name, weight in model(layers).items():
        files[name] = f"{name}.safetensors"
        save_file({name: weight}, Path(folder, files[name]))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


class Rank:
    """gpu: the physical GPU that Ray assigned. weights: what has arrived."""

    def __init__(self, folder: str, layers: int) -> None:
        import ray

        self.folder, self.expected = folder, model(layers)
        self.weights: dict[str, Tensor] = {}
        self.gpu = int(ray.get_gpu_ids()[0])
        torch.cuda.set_device(self.gpu if torch.cuda.device_count() > 1 else 0)

    def load(self, loader: Loader) -> dict[str, Any]:
        """Running out of memory is reported, not raised."""
        gpus, error = set(), ""
        try:
            for name, weight in loader(self.folder, list(self.expected)):
                self.weights[name] = weight
                gpus.add(devsafe.sim.card_of(weight))
        except torch.OutOfMemoryError as failure:
            frame = [
                frame for frame in traceback.extract_tb(failure.__traceback__) if "mbridge" in frame.filename
            ]
            error = "".join(traceback.format_list(frame[-1:])) + f"OutOfMemoryError: {failure}"
        # A rank that finds GPU 0 full already has allocated nothing, but its error names that GPU.
        if "GPU 0 has" in error and torch.cuda.device_count() > 1:
            gpus.add(0)
        same = [torch.equal(weight.cpu(), self.expected[name]) for name, weight in self.weights.items()]
        return {
            "rank": self.gpu,
            "GPUs visible": torch.cuda.device_count(),
            "selected": f"cuda:{torch.cuda.current_device()}",
            "loaded onto": sorted(gpus - {None}),
            "MiB": sum(weight.nbytes for weight in self.weights.values()) / 2**20,
            "peak MiB": max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))) / 2**20,
            "error": error,
            "strayed": bool(gpus - {self.gpu, None}),
            "right bytes": sum(same) == len(self.expected),
        }

    def release(self) -> None:
        self.weights.clear()
        torch.cuda.empty_cache()
        for index in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(index)


def load_on_every_rank(folder: str, layers: int, loaders: Mapping[str, Loader]) -> list[dict]:
    """All ranks load at once, with each loader in turn. Gives a row for each loader and rank."""
    import ray

    actor = ray.remote(Rank).options(**ray_jobs.one_gpu("cuda"))
    ranks, rows = [actor.remote(folder, layers) for _ in range(RANKS)], []
    for name, loader in loaders.items():
        experiments.progress(f"{RANKS} ranks: {name}")
        ray.get([rank.release.remote() for rank in ranks])  # which also waits until all have started
        outcomes = ray.get([rank.load.remote(loader) for rank in ranks])
        rows += [{"loader": name, **row} for row in sorted(outcomes, key=lambda row: row["rank"])]
    return rows
