"""Writes the checkpoints that the tests of `load` read."""

import json
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import devsafe

INDEX = "model.safetensors.index.json"


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "embed.weight": torch.randn(16, 8, generator=generator),
        "head.weight": torch.randn(4, 8, generator=generator).bfloat16(),
        "head.weight_scale": torch.tensor(0.5),
        "norm.steps": torch.tensor([70_001]),
        "mask": torch.tensor([True, False]),
        "nothing": torch.empty(0, 3),
    }


def write_shards(folder, tensors, *, count=3, pickled=False, stem="model"):
    """Deal `tensors` over `count` shards, as transformers lays them out. Gives the index and the shards."""
    suffix, save = (".bin", torch.save) if pickled else (".safetensors", save_file)
    shards = [folder / f"{stem}-{number + 1:05}-of-{count:05}{suffix}" for number in range(count)]
    homes = {key: shards[position % count].name for position, key in enumerate(tensors)}
    for shard in shards:
        save({key: tensors[key] for key in tensors if homes[key] == shard.name}, shard)
    index = folder / ("pytorch_model.bin.index.json" if pickled else INDEX)
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2), encoding="utf-8")
    return index, shards


def _safetensors(folder, tensors):
    save_file(tensors, folder / "weights.safetensors")
    return folder / "weights.safetensors"


def _pickled(folder, tensors, **options):
    torch.save(tensors, folder / "weights.pt", **options)
    return folder / "weights.pt"


def write_distributed(folder, state, **options):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


LAYOUTS = {
    "distributed": write_distributed,
    "safetensors": _safetensors,
    "index": lambda folder, tensors: write_shards(folder, tensors)[0],
    "folder": lambda folder, tensors: write_shards(folder, tensors)[0].parent,
    "pickled shards": lambda folder, tensors: write_shards(folder, tensors, pickled=True)[0].parent,
    "torch.save": _pickled,
}
# From 2.16 torch refuses this format under weights_only=True, so `load` gives the call that reads it.
OLD = ["old torch.save"] if torch.__version__ < "2.16.0.dev0" else []
if OLD:
    LAYOUTS["old torch.save"] = partial(_pickled, _use_new_zipfile_serialization=False)


def assert_same(loaded, expected, device="cpu"):
    assert set(loaded) == set(expected)
    for key, tensor in expected.items():
        assert loaded[key].device == torch.device(device), key
        torch.testing.assert_close(loaded[key].cpu(), tensor.cpu(), rtol=0, atol=0, equal_nan=True)


def trained(device="cpu"):
    """A model with tied weights, and an optimizer that has state."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)).to(
        device
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 4, device=device)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def refusal(path, **options):
    with pytest.raises(devsafe.CheckpointError) as caught:
        devsafe.load(path, "cpu", **options)
    return str(caught.value)
