"""Reads a checkpoint onto one device, one shard at a time."""

import contextlib
import gc
import os
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from devsafe._core._backend import DeviceLike, existing, is_card, selected
from devsafe._core._errors import CheckpointError, MissingDtypeError
from devsafe._core.batches._patterns import Patterns, Selection, parse
from devsafe._core.checkpoints import _files, _folders, _pickles, _safetensors
from devsafe._core.checkpoints._distributed import Distributed
from devsafe._core.checkpoints._files import Format, Shard
from devsafe._core.checkpoints._progress import Meter, size
from devsafe._core.placement._resolve import resolve_device

Plan = list[Shard | Distributed]


def load(
    path: str | os.PathLike[str],
    device: DeviceLike | None = None,
    *,
    keys: Iterable[str] | None = None,
    progress: bool | Callable[[int, int], object] = False,
    skip: Selection = (),
) -> dict[str, Any]:
    """Read a checkpoint onto `device`, touching no other GPU. A failure leaves nothing allocated.

    path: a safetensors or torch.save file, an index of shards, a model's or a distributed checkpoint's folder.
    device: by default `resolve_device()`. A bare "cuda" is the calling thread's current GPU.
    keys: the top-level keys to read. Shards that hold none of them are not opened.
    progress: True to write progress to stderr, or a function of the bytes done and their total.
    skip: key names or dotted glob paths, as for `move`. Those entries stay on the host.
    """
    path = Path(os.path.expanduser(path))
    if device is None:
        device = resolve_device()
    else:
        device = existing(device)
    if isinstance(keys, str):
        keys = [keys]
    elif keys is not None:
        keys = list(dict.fromkeys(keys))
    patterns = parse(skip, "skip")
    shards = _plan(path, keys)
    meter = Meter(path, sum(shard.nbytes for shard in shards), progress)
    if not is_card(device):
        return _read(shards, keys, device, patterns, meter)
    # Buffers are pinned through the current card, which would leave a context there.
    with selected(device):
        try:
            if not patterns.names:
                _refuse_what_can_never_fit(shards, device)
            return _read(shards, keys, device, patterns, meter)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They would keep alive what was loaded so far.
            gc.collect()
            torch.get_device_module(device.type).empty_cache()
            if _is_out_of_memory(error):
                raise _too_big(path, meter.total, device, error) from error
            if isinstance(error, MissingDtypeError):
                raise CheckpointError(
                    f"{path} holds doubles, and {device} has no torch.float64. Leave them on the host with skip=, "
                    'or call devsafe.move(devsafe.load(path, "cpu"), device, dtype=torch.float32).'
                ) from error
            raise


def _plan(path: Path, keys: list[str] | None) -> Plan:
    """What to read, with every file found and checked."""
    if path.is_dir():
        path = _folders.find_model(path)
    format = _files.identify(path)
    if format is Format.DISTRIBUTED:
        return [Distributed(path, keys)]
    if format is not Format.INDEX:
        return [_shard(path, format, keys)]
    homes = _files.read_index(path)
    if keys is None:
        keys = list(homes)
    _files.require_keys(keys, homes, path)
    wanted: dict[str, list[str]] = {}  # the keys to take from each shard
    for key in keys:
        wanted.setdefault(homes[key], []).append(key)
    files = _files.locate(wanted, path)
    return [_shard(file, _files.identify(file), wanted[name]) for name, file in files.items()]


def _shard(path: Path, format: Format, keys: list[str] | None) -> Shard:
    # safetensors checks a lone file itself, before it allocates.
    if format is not Format.SAFETENSORS or keys is None:
        return Shard(path, format, keys, path.stat().st_size)
    entries = _safetensors.header(path)
    _files.require_keys(keys, entries, path)
    return Shard(path, format, keys, sum(entries[key].nbytes for key in keys))


def _read(
    shards: Plan, keys: list[str] | None, device: torch.device, skip: Patterns, meter: Meter
) -> dict[str, Any]:
    meter.advance(0)
    parts = [_read_shard(shard, device, skip, meter) for shard in shards]
    meter.finish()
    if keys is None and len(parts) == 1:
        return parts[0]  # A state dict keeps its version metadata.
    loaded = {key: value for part in parts for key, value in part.items()}
    if keys is None:
        return loaded
    return {key: loaded[key] for key in keys}


def _read_shard(
    shard: Shard | Distributed, device: torch.device, skip: Patterns, meter: Meter
) -> dict[str, Any]:
    if isinstance(shard, Distributed):
        return shard.read(device, skip.names, meter.advance)
    if shard.format is Format.SAFETENSORS:
        if not meter.progress:  # Counting thousands of small tensors has a cost.
            return _safetensors.read(shard, device, skip, None)
        return _safetensors.read(shard, device, skip, meter.advance)
    contents = _pickles.read(shard, device, skip.names)
    meter.advance(shard.nbytes)
    return contents


def _refuse_what_can_never_fit(shards: Plan, card: torch.device) -> None:
    """The card's whole memory is the bound, since some of what is not free is only the allocator's cache."""
    module = torch.get_device_module(card.type)
    if not hasattr(module, "get_device_properties"):
        return
    # Other formats give only an upper bound of their tensors' bytes.
    exact = [shard for shard in shards if shard.format is Format.SAFETENSORS]
    if sum(shard.nbytes for shard in exact) > module.get_device_properties(card.index).total_memory:
        raise torch.OutOfMemoryError("It would run out of memory even on an empty card.")


def _is_out_of_memory(error: BaseException) -> bool:
    # MPS and older plug-ins raise a plain RuntimeError, so only the text tells.
    if isinstance(error, RuntimeError) and not isinstance(error, CheckpointError):
        return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
    return False


def _too_big(path: Path, needed: int, card: torch.device, error: BaseException) -> CheckpointError:
    room = ""
    # MPS has no such call, and a card with no room for a context refuses it.
    with contextlib.suppress(AttributeError, RuntimeError):
        free, total = torch.get_device_module(card.type).mem_get_info(card.index)
        room = f", which has {size(free)} free of {size(total)}"
    return CheckpointError(
        f"{path} is too big for the memory of {card}{room}: it needs up to {size(needed)}. "
        f'Load part of it with keys= or skip=, or pass device="cpu". {error}'
    )
