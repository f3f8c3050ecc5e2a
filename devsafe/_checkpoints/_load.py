"""Reads a checkpoint onto one device, one shard at a time."""

import contextlib
import gc
import io
import os
import pickle
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from devsafe._checkpoints._checkpoint import Shard, plan, require_keys, tensor_sizes
from devsafe._devices import DeviceLike, existing
from devsafe._errors import CheckpointError
from devsafe._placement._resolve import resolve_device

Report = Callable[[int, int], object]
Advance = Callable[[int], None]


def load(
    path: str | os.PathLike[str],
    device: DeviceLike | None = None,
    *,
    keys: Iterable[str] | None = None,
    progress: bool | Report = False,
) -> dict[str, Any]:
    """Read a checkpoint onto `device`, touching no other card. A failure leaves nothing allocated.

    path: a safetensors or torch.save file, the index of a sharded checkpoint, or a model folder.
    device: by default `resolve_device()`. A bare "cuda" is the calling thread's current card.
    keys: the top-level keys to read. Shards that hold none of them are not opened.
    progress: True to write progress to stderr, or a function of the bytes done and their total.
    """
    path = Path(os.path.expanduser(path))
    device = resolve_device() if device is None else existing(device)
    wanted = None if keys is None else [keys] if isinstance(keys, str) else list(dict.fromkeys(keys))
    shards = plan(path, wanted)
    report = _printer(path) if progress is True else progress or None
    if device.type in ("cpu", "meta"):
        return _read(shards, device, report, wanted)
    # Staging buffers are pinned through the current card, which would leave a context there.
    with contextlib.nullcontext() if device.type == "mps" else torch.accelerator.device_index(device.index):
        # Only what can never fit is refused at once: free memory is no bound where the allocator caches.
        if sum(shard.nbytes for shard in shards if shard.format == "safetensors") > _capacity(device):
            raise _too_big(path, shards, device)
        earlier = sys.exception()
        try:
            return _read(shards, device, report, wanted)
        except BaseException as error:
            _release(error, earlier, device)
            if _out_of_memory(error):
                raise _too_big(path, shards, device) from error
            raise


def _read(
    shards: list[Shard], device: torch.device, report: Report | None, wanted: list[str] | None
) -> dict[str, Any]:
    total, finished = sum(shard.nbytes for shard in shards), 0

    def advance(within_shard: int) -> None:
        # Completion is reported once, below.
        if report and finished + within_shard < total:
            report(finished + within_shard, total)

    parts = []
    for shard in shards:
        advance(0)
        if shard.format == "safetensors":
            parts.append(_read_safetensors(shard, device, advance if report else None))
        else:
            parts.append(_read_pickled(shard, device))
        finished += shard.nbytes
    if report:
        report(total, total)
    # A lone torch.save file keeps its own dict, and with it a state dict's version metadata.
    loaded = parts[0] if len(parts) == 1 else {key: value for part in parts for key, value in part.items()}
    return loaded if wanted is None else {key: loaded[key] for key in wanted}


def _read_safetensors(shard: Shard, device: torch.device, advance: Advance | None) -> dict[str, Any]:
    # safetensors knows a closed list of backends, so the others are served from the mapped file.
    direct = device.type in ("cpu", "cuda")
    wanted = None if shard.keys is None else set(shard.keys)
    tensors, done = {}, 0
    try:
        with safe_open(shard.path, framework="pt", device=str(device) if direct else "cpu") as file:
            for key in file.offset_keys():
                if wanted is not None and key not in wanted:
                    continue
                tensors[key] = file.get_tensor(key) if direct else file.get_tensor(key).to(device)
                if advance:
                    done += tensors[key].nbytes
                    advance(done)
    except SafetensorError as error:
        # This raises a more exact error for a truncated file.
        tensor_sizes(shard.path)
        raise CheckpointError(f"{shard.path} cannot be read ({error}). Download or save it again.") from None
    return tensors


def _read_pickled(shard: Shard, device: torch.device) -> dict[str, Any]:
    if shard.keys is not None:
        # Mapped, so that only the wanted tensors are read.
        contents = _unpickle(shard, "cpu", mmap=shard.format == "zip")
        require_keys(shard.keys, contents, shard.path)
        if len(shard.keys) < len(contents):
            # The round trip keeps tied tensors tied, in any container, and lets go of the file.
            buffer = io.BytesIO()
            torch.save({key: contents[key] for key in shard.keys}, buffer)
            del contents
            buffer.seek(0)
            return torch.load(buffer, map_location=str(device), weights_only=True, mmap=False)
        del contents
    # Not mapped: a resumed run saves over this file, which would crash a process that still maps it.
    return _unpickle(shard, str(device), mmap=False)


def _unpickle(shard: Shard, device: str, *, mmap: bool) -> dict[str, Any]:
    # Given a path, torch believes its suffix. Given a file, it cannot map it.
    misnamed = shard.path.suffix == ".safetensors"
    try:
        with shard.path.open("rb") if misnamed else contextlib.nullcontext(shard.path) as source:
            contents = torch.load(source, map_location=device, weights_only=True, mmap=mmap and not misnamed)
    except Exception as error:
        # A full card or a full host says nothing about the file.
        if _out_of_memory(error) or isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise
        raise CheckpointError(f"{shard.path} {_diagnosis(shard, error)}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(
            f"{shard.path} holds a {type(contents).__name__}, not a dict. Read it with "
            "torch.load(path, map_location=devsafe.resolve_device())."
        )
    return contents


def _diagnosis(shard: Shard, error: Exception) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        return f"is truncated, damaged or not a torch.save file ({error!r:.200}). Download or save it again."
    # The old format has no end marker, and a cut name looks like an unknown class.
    doubt = "is truncated, or " if shard.format == "legacy" else ""
    if refused := re.search(r"GLOBAL ([\w.]+) was not", str(error)):
        return (
            f"{doubt}holds a {refused[1]}, which is not plain data. If you trust the file, call "
            f"torch.serialization.add_safe_globals([{refused[1]}]) first."
        )
    return f"{doubt}holds something that torch.load(weights_only=True) refuses: {error}"


def _out_of_memory(error: BaseException) -> bool:
    # MPS and older plug-ins raise a plain RuntimeError.
    plain = isinstance(error, RuntimeError) and not isinstance(error, CheckpointError)
    return isinstance(error, torch.OutOfMemoryError) or (plain and "out of memory" in str(error))


def _release(error: BaseException | None, earlier: BaseException | None, device: torch.device) -> None:
    """Free what was loaded so far, which the frames of a traceback would keep alive."""
    while error is not None and error is not earlier:
        traceback.clear_frames(error.__traceback__)
        # torch.load keeps its storages in closures, which even a cleared frame holds on to.
        if _passed_through_torch_load(error):
            error.__traceback__ = None
        error = error.__context__
    gc.collect()
    torch.get_device_module(device.type).empty_cache()


def _passed_through_torch_load(error: BaseException) -> bool:
    # A function of its own, so that no frame is still referred to when the cache is emptied.
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals is vars(torch.serialization) for frame, _ in frames)


def _capacity(device: torch.device) -> float:
    properties = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    return properties(device.index).total_memory if properties else float("inf")


def _too_big(path: Path, shards: list[Shard], device: torch.device) -> CheckpointError:
    room = ""
    # MPS has no such call, and a card with no room for a context refuses it.
    with contextlib.suppress(AttributeError, RuntimeError):
        free, total = torch.get_device_module(device.type).mem_get_info(device.index)
        room = f", which has {_size(free)} free of {_size(total)}"
    return CheckpointError(
        f"{path} is too big for the memory of {device}{room}: it needs up to "
        f'{_size(sum(shard.nbytes for shard in shards))}. Load part of it with keys=, or pass device="cpu".'
    )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def _printer(path: Path) -> Report:
    due, terminal = 0.0, sys.stderr.isatty()

    def report(done: int, total: int) -> None:
        nonlocal due
        if done == total or time.monotonic() >= due:
            # A log gets a line now and then; a terminal gets one line, rewritten.
            due = time.monotonic() + (0.2 if terminal else 5)
            line = f"Loading {path.name}: {done / total if total else 1:4.0%} of {_size(total)}"
            print(line, end="\r" if terminal and done < total else "\n", file=sys.stderr, flush=True)

    return report
