"""Reads what torch.save wrote, running no more of it than `weights_only=True` allows."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from devsafe._core._backend import lacks
from devsafe._core._errors import CheckpointError
from devsafe._core.batches._move import move
from devsafe._core.checkpoints._diagnosis import diagnose
from devsafe._core.checkpoints._files import Format, Shard, require_keys

# How Python, a card's allocator and the host's allocator each say that memory is full.
_NO_MEMORY = re.compile("MemoryError|out of memory|allocate memory")


def read(shard: Shard, device: torch.device, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    # Where a dtype is missing, torch.load's error would look like a fault of the file.
    if not skip and not lacks(device, torch.float64):
        return _read_onto(shard, str(device))
    contents = _read_onto(shard, "cpu")
    _merge_tied_tensors(contents)
    contents = move(contents, device, skip=skip)
    # Like `.to`, `move` gives for a Parameter a result of autograd, which cannot be trained.
    for parent, key in entries(contents):
        if isinstance(parent[key], torch.Tensor) and not parent[key].is_leaf:
            parent[key] = torch.nn.Parameter(parent[key])
    return contents


def _read_onto(shard: Shard, device: str) -> dict[str, Any]:
    with shard.path.open("rb") as file:
        # Not mapped: a resumed run saves over this file, which would crash a process that still maps it.
        contents = unpickle(_only_wanted_keys(file, shard), shard.path, device)
    return _as_dict(contents, shard.path)


def _only_wanted_keys(file: BinaryIO, shard: Shard) -> BinaryIO:
    """`file`, or a smaller one in memory if some of its keys are not wanted."""
    if shard.keys is None:
        return file
    # Mapped, so that only the wanted tensors are read. That takes a path, whose suffix torch then believes.
    mmap = shard.format is Format.TORCH_ZIP and shard.path.suffix != ".safetensors"
    contents = _as_dict(unpickle(file, shard.path, "cpu", mmap=mmap), shard.path)
    require_keys(shard.keys, contents, shard.path)
    if len(shard.keys) == len(contents):
        return file
    # The round trip keeps tied tensors tied, in any container, and lets go of the file.
    smaller = io.BytesIO()
    torch.save({key: contents[key] for key in shard.keys}, smaller)
    return smaller


def _as_dict(contents: Any, path: Path) -> dict[str, Any]:
    if not isinstance(contents, dict):
        fix = "Read it with torch.load(path, map_location='cpu')."
        raise CheckpointError(f"{path} holds a {type(contents).__name__}, not a dict. {fix}")
    return contents


def _merge_tied_tensors(contents: dict[str, Any]) -> None:
    """A state dict ties two tensors through their storage. `move` keeps them tied only as one object."""
    first: dict[tuple[Any, ...], torch.Tensor] = {}  # by the view of a storage that it is
    for parent, key in entries(contents):
        tensor = parent[key]
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            start = (tensor.untyped_storage(), tensor.storage_offset())
            view = (start, tensor.shape, tensor.stride(), tensor.dtype)
            parent[key] = first.setdefault(view, tensor)


def unpickle(file: BinaryIO, path: Path, device: str, *, mmap: bool = False) -> Any:
    file.seek(0)
    source: BinaryIO | Path = file
    if mmap:
        source = path
    try:
        return torch.load(source, map_location=device, weights_only=True, mmap=mmap)
    except BaseException as error:
        # torch.load keeps its storages in closures, which even a cleared frame holds on to.
        error.__traceback__ = None
        error.__context__ = None
        # An interruption, a full card or a full host says nothing about the file.
        if not isinstance(error, Exception) or _NO_MEMORY.search(repr(error)):
            raise
        raise CheckpointError(f"{path} {diagnose(file, error)}") from error


def entries(value: Any, parents: tuple[int, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """The container and the key of everything that is nested in dicts and lists."""
    if not isinstance(value, dict | list) or id(value) in parents:
        return
    keys: Iterable[Any] = value
    if isinstance(value, list):
        keys = range(len(value))
    for key in keys:
        yield value, key
        yield from entries(value[key], (*parents, id(value)))
