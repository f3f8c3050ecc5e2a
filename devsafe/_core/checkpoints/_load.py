"""Reads a checkpoint onto one device, one shard at a time."""

import gc
import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from devsafe._core._backend import DeviceLike, existing, is_card, lacks, selected
from devsafe._core._errors import CheckpointError
from devsafe._core.batches._patterns import Selection, parse
from devsafe._core.checkpoints._distributed import Distributed
from devsafe._core.checkpoints._files import File, identify, locate, read_index, select
from devsafe._core.checkpoints._folders import find_model
from devsafe._core.checkpoints._pickles import Pickled
from devsafe._core.checkpoints._request import Progress, Request
from devsafe._core.checkpoints._safetensors import Safetensors
from devsafe._core.placement._resolve import resolve_device

# Each checks its file when it is made, and has `nbytes` and `read`.
_READERS = {"safetensors": Safetensors, "torch.save": Pickled, "distributed": Distributed}


def load(
    path: str | os.PathLike[str],
    device: DeviceLike | None = None,
    *,
    keys: Iterable[str] | None = None,
    progress: Progress = False,
    skip: Selection = (),
) -> dict[str, Any]:
    """Read a checkpoint onto one device, touching no other GPU.

    The result is the dict that `torch.load(weights_only=True)` or safetensors' `load_file` would give, whichever GPU
    is current and whichever the file was saved from. Links are followed once, when the load begins.

    Args:
        path: A local safetensors or `torch.save` file, a JSON index of shards, a `torch.distributed.checkpoint`
            folder, or a folder that holds one model, such as a Hugging Face snapshot.
        device: By default `resolve_device()`. A bare `"cuda"` is the calling thread's current GPU.
        keys: The top-level keys to read; by default all. Shards that hold none of them are not opened.
        progress: True writes a line to stderr at every 10%. A function is called with the bytes done and their total.
        skip: Patterns, as for `move`, for entries that stay on the host, such as a random generator's state.

    Returns:
        The checkpoint's dict. Its tensors own their memory, so the files may be replaced or deleted.

    Raises:
        CheckpointError: A file is missing, damaged, refused by `weights_only=True` or changed during the load; a key
            is unknown; a folder does not hold exactly one model; or the GPU is too small. Nothing stays allocated.
        DeviceResolutionError: `device` does not exist, or it was left out and nothing says which GPU to use.

    Example:
        >>> import torch, devsafe
        >>> torch.save({"bias": torch.ones(2, device="cuda:0"), "rng": torch.get_rng_state()}, "last.pt")
        >>> state = devsafe.load("last.pt", "cuda:1", skip="rng")
        >>> state["bias"], state["rng"].device
        (tensor([1., 1.], device='cuda:1'), device(type='cpu'))
    """
    if device is None:
        device = resolve_device()
    device = existing(device)
    if isinstance(keys, str):
        keys = [keys]
    elif keys is not None:
        keys = list(keys)
    request = Request(Path(os.path.expanduser(path)), device, keys, parse(skip, "skip"), progress)
    try:
        if is_card(device):
            return _read_onto_gpu(request)
        return _read(request)
    except Exception as error:
        if request.is_reporting:
            raise
        cause = error.__cause__ or error
        # MPS and older plug-ins raise a plain RuntimeError, so only the text tells.
        if "out of memory" in str(cause):
            raise CheckpointError(
                f"{request.path} is too big for the memory of {device}: it needs up to {request.total:,} bytes. "
                f'Load part of it with keys= or skip=, or pass device="cpu". {cause}'
            ) from cause
        if lacks(device, torch.float64) and "float64" in str(cause):
            raise CheckpointError(
                f"{request.path} holds doubles, and {device} has no torch.float64. Leave them on the host with skip=, "
                'or call devsafe.move(devsafe.load(path, "cpu"), device, dtype=torch.float32).'
            ) from cause
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(
            f"{request.path} cannot be loaded: {error!r}. Check that its files are there, and not truncated or damaged."
        ) from error


def _read_onto_gpu(request: Request) -> Any:
    # Pinning memory and waiting for a copy both make a context on the current GPU.
    with selected(request.device):
        try:
            return _read(request)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep alive what was loaded so far.
            gc.collect()
            torch.get_device_module(request.device.type).empty_cache()
            raise


def _read(request: Request) -> Any:
    if request.path.is_dir():
        request.path = find_model(request.path.resolve())
    file = File(request.path)
    shards = _plan(file, request.keys)
    request.total = sum(shard.nbytes for shard in shards)
    request.advance(0)
    parts = [shard.read(request) for shard in shards]
    request.report(request.total)
    if request.keys is None and len(parts) == 1:
        return parts[0]  # A state dict keeps its version metadata.
    return select({key: part[key] for part in parts for key in part}, request.keys, file)


def _plan(file: File, keys: list[str] | None) -> list[Any]:
    """A reader for each shard, so that every file is found and checked before the first is read."""
    kind = identify(file)
    if kind != "index":
        return [_READERS[kind](file, keys)]
    wanted: dict[str, list[str]] = {}  # the keys to take from each shard
    for key, name in select(read_index(file), keys, file).items():
        wanted.setdefault(name, []).append(key)
    return [_READERS[identify(shard)](shard, wanted[name]) for name, shard in locate(wanted, file).items()]
