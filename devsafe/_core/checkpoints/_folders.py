"""Finds the model among a folder's files. In doubt, the user chooses."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from devsafe._core._errors import CheckpointError
from devsafe._core.checkpoints import _pickles
from devsafe._core.checkpoints._files import Format, Shard, identify, read_index, some

# The most preferred first. Unreadable formats count too, or a file beside one would pass for the model.
_SUFFIXES = [".safetensors", ".index", ".bin", ".pt", ".pth", ".ckpt", ".tar", ".distcp", ".pt2", ".gguf"]
_SUFFIXES += [".onnx", ".h5", ".hdf5", ".keras", ".msgpack", ".npz", ".pkl", ".ot", ".pb", ".tflite", ".nemo"]

# What browsers and download tools add to a file's name until it is complete.
_UNFINISHED = re.compile(r"(\.[0-9a-f]{8,})?\.(part|partial|incomplete|crdownload|download|aria2|te?mp)$")
# "-00001-of-00004". A file that is "-00001-of-00001" is whole.
_SHARD_NUMBER = re.compile(r"-\d+-of-0*(?!1\.)[1-9]\d*")
# The end of "model.safetensors.index.json", or of a variant's "model.safetensors.index.fp16.json".
_INDEX = re.compile(r"(?P<suffix>\.safetensors|\.bin)?\.index(?P<variant>\.[\w-]+)?\.json$")
# A word in the name of a file or key that a trainer saves beside the weights.
_TRAINING_STATE = re.compile(r"(\b|_)(optim|optimizer|scheduler|rng|random_state|args|scaler)s?(\b|_|\d)")
_ONE_RANK = re.compile(
    r"""
    ^(?!.*(lora|size_1_)).*rank[-_]?\d  # verl and Megatron; not a LoRA's rank, or the only rank of its job
    | model_states                      # DeepSpeed
    | optim_rng                         # Megatron
    | consolidated\.0*[1-9]             # Llama's second part and later ones
    """,
    re.VERBOSE,
)
# How transformers tells apart the formats of one model: pytorch_model.bin, tf_model.h5, flax_model.msgpack.
_FRAMEWORK = re.compile("pytorch_|tf_|flax_")

Groups = dict[str, list[str]]  # the files of each checkpoint, by the name that it would have as one file


def find_model(folder: Path) -> Path:
    # macOS leaves a "._name" file beside each file that it copies to a foreign disk.
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    groups: Groups = {}
    for name in names:
        groups.setdefault(_single_file_name(name), []).append(name)
    for standard in ("model.safetensors", "pytorch_model.bin"):
        if standard in groups:
            return _file_to_open(folder, groups[standard])
    if (folder / ".metadata").is_file() or any(name.endswith(".distcp") for name in names):
        return folder / ".metadata"
    shards = _named_by_indexes(folder, names)
    models = {}
    for name, files in groups.items():
        if not shards.issuperset(files) and _may_be_model(folder / name):
            models[name] = files
    if not models:
        raise CheckpointError(f"{folder} holds no checkpoint of a model: {some(names)}. Pass one by name.")
    return _file_to_open(folder, _only_model(folder, models))


def _single_file_name(name: str) -> str:
    """For example, model.fp16.safetensors for each of its shards, its index and its unfinished download."""
    name = _UNFINISHED.sub("", name)
    name = _SHARD_NUMBER.sub("", name)
    index = _INDEX.search(name)
    if index is None:
        return name
    return name[: index.start()] + (index["variant"] or "") + (index["suffix"] or ".index")


def _named_by_indexes(folder: Path, names: list[str]) -> set[str]:
    """The files and subfolders that hold an index's shards, and so are not models of their own."""
    found = set()
    for index in filter(_INDEX.search, names):
        for shard in read_index(folder / index).values():
            steps = re.split(r"[/\\]", shard.removeprefix("./"))
            found.add(steps[0])
    return found


def _only_model(folder: Path, models: Groups) -> list[str]:
    """The files of the preferred format, if all of `models` are formats of one model."""
    choices = some([files[-1] for files in models.values()])
    if any(map(_ONE_RANK.search, models)):
        raise CheckpointError(f"{folder} holds single ranks' parts: {choices}. Use their trainer's merger.")
    stems = {_FRAMEWORK.sub("", Path(name).stem) for name in models}
    if len(stems) > 1 or any((folder / name).is_dir() for name in models):
        raise CheckpointError(f"{folder} may hold several checkpoints: {choices}. Pass the one to load.")
    preferred = min(models, key=lambda name: _SUFFIXES.index(Path(name).suffix))
    return models[preferred]


def _may_be_model(path: Path) -> bool:
    if _TRAINING_STATE.search(path.name) and "model" not in path.name:
        return False
    if path.is_dir() and not path.name.startswith("checkpoint"):  # Those are earlier steps of a final model.
        return any(not file.is_dir() and _may_be_model(file) for file in path.glob("[!.]*"))
    if path.suffix not in _SUFFIXES:
        return False
    try:
        format = identify(path)
        if format not in (Format.TORCH_ZIP, Format.TORCH_LEGACY):
            return True
        return _holds_weights(_pickles.read(Shard(path, format, None, 0), torch.device("meta")))
    except CheckpointError:
        # An unreadable file counts, unless its suffix also serves for data sets and statistics.
        if path.suffix in (".bin", ".npz", ".pkl"):
            return "model" in path.name or "weights" in path.name
        return True


def _holds_weights(contents: dict[str, Any]) -> bool:
    if "param_groups" in contents:  # an optimizer's state
        return False
    rest = [value for key, value in contents.items() if not _TRAINING_STATE.search(str(key))]
    values = [parent[key] for parent, key in _pickles.entries(rest)]
    # A scheduler's state has no tensor, and a random generator's has only bytes.
    return any(isinstance(value, torch.Tensor) and value.dtype != torch.uint8 for value in values)


def _file_to_open(folder: Path, files: list[str]) -> Path:
    """The index or the single file, among the files of one checkpoint."""
    unfinished = [*filter(_UNFINISHED.search, files), *folder.glob(".cache/huggingface/*/*.incomplete")]
    if unfinished:
        raise CheckpointError(f"{folder} holds an unfinished download, {unfinished[0]}. Finish or delete it.")
    whole = [name for name in files if not _SHARD_NUMBER.search(name)]
    if not whole:
        raise CheckpointError(
            f"{folder} holds shards ({some(files)}) but no index. Download the .index.json too."
        )
    has_shards = len(whole) < len(files)
    if has_shards and not all(map(_INDEX.search, whole)):
        raise CheckpointError(f"{folder} holds both shards and a single file. Pass one of {some(whole)}.")
    return folder / whole[0]
