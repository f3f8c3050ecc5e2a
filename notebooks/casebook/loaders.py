"""Ways to read a sharded checkpoint. Each fills `weights`, so a failure shows how far it got."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

import devsafe

Weights = dict[str, Tensor]


def read_shards(weights: Weights, folder: Path, device: str) -> None:
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for shard in sorted(set(index["weight_map"].values())):
        with safe_open(folder / shard, framework="pt", device=device) as file:
            for key in file.offset_keys():
                weights[key] = file.get_tensor(key)


def bare_name(weights: Weights, folder: Path, backend: str) -> None:
    read_shards(weights, folder, device=backend)


def current_index(weights: Weights, folder: Path, backend: str) -> None:
    read_shards(weights, folder, device=f"{backend}:{torch.accelerator.current_device_index()}")


def with_devsafe(weights: Weights, folder: Path, backend: str) -> None:
    weights.update(devsafe.load(folder, devsafe.resolve_device()))
