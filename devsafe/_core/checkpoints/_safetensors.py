"""Reads one safetensors file."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from packaging.version import Version

from devsafe._core._backend import HOST, is_card, lacks
from devsafe._core._errors import CheckpointError, MissingDtypeError
from devsafe._core.batches._patterns import Patterns
from devsafe._core.checkpoints._files import FETCH_AGAIN, Shard
from devsafe._core.checkpoints._read_ahead import read_into

Advance = Callable[[int], None]

# A resumed run saves over the file that it has loaded. Before 0.8, `save_file` rewrites it in place, which would
# change tensors that still map it. Windows refuses to replace a mapped file at all.
_CAN_KEEP_MAPPING = Version(safetensors.__version__) >= Version("0.8") and sys.platform != "win32"


class Entry(NamedTuple):
    """What the header says of a tensor."""

    form: tuple[Any, ...]  # its dtype and shape, in safetensors' terms
    start: int  # in the file
    nbytes: int


def read(
    shard: Shard, device: torch.device, skip: Patterns, advance: Advance | None
) -> dict[str, torch.Tensor]:
    """The shard's tensors, in the file's order. `advance` is given the bytes that have arrived since."""
    try:
        with safetensors.safe_open(shard.path, framework="pt") as mapped:
            keys = mapped.offset_keys()
            if shard.keys is not None:
                wanted = set(shard.keys)
                keys = [key for key in keys if key in wanted]
            if is_card(device):
                return _read_to_card(shard.path, mapped, keys, device, skip, advance)
            tensors = {}
            for key in keys:
                if device.type == "meta" and not skip.enter(key).matched:
                    tensors[key] = _take(mapped, key, device, advance)
                else:
                    tensors[key] = _take(mapped, key, HOST, advance)
            return tensors
    except safetensors.SafetensorError as error:
        header(shard.path)  # Raises a more exact error for a truncated file.
        fix = "For an unknown dtype, upgrade safetensors and torch. Otherwise, get a fresh copy."
        raise CheckpointError(f"{shard.path} is complete, but cannot be read: {error}. {fix}") from None


def _take(mapped: Any, key: str, device: torch.device, advance: Advance | None) -> torch.Tensor:
    """`device` is the host or meta."""
    tensor = mapped.get_tensor(key)
    if device is not HOST or not _CAN_KEEP_MAPPING:
        tensor = tensor.to(device, copy=True)
    if advance:
        advance(tensor.nbytes)
    return tensor


def _read_to_card(
    path: Path, mapped: Any, keys: list[str], card: torch.device, skip: Patterns, advance: Advance | None
) -> dict[str, torch.Tensor]:
    entries = header(path)
    tensors = {}
    # A mapped tensor of each form shows its dtype and shape in torch's terms.
    examples: dict[tuple[Any, ...], torch.Tensor] = {}
    unread: dict[int, torch.Tensor] = {}  # by where they start in the file
    for key in keys:
        if skip.enter(key).matched:
            tensors[key] = _take(mapped, key, HOST, advance)
            continue
        entry = entries[key]
        if entry.form not in examples:
            examples[entry.form] = mapped.get_tensor(key)
            if lacks(card, dtype := examples[entry.form].dtype):
                raise MissingDtypeError(f"{key!r} has {dtype}.")
        tensors[key] = torch.empty_like(examples[entry.form], device=card)
        if entry.nbytes:
            unread[entry.start] = tensors[key]
    read_into(path, unread, advance)
    return tensors


def header(path: Path) -> dict[str, Entry]:
    """Raises if the file is too short to hold what it lists."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        data_start = 8 + header_size
        if size < data_start:
            raise CheckpointError(f"{path} is truncated: it ends inside its header. {FETCH_AGAIN}")
        text = file.read(min(header_size, 100_000_000))  # safetensors allows no header above 100 MB.
    entries = {}
    try:
        for key, fields in json.loads(text).items():
            if key != "__metadata__":
                start, end = fields["data_offsets"]
                form = (fields["dtype"], *fields["shape"])
                entries[key] = Entry(form, data_start + start, int(end - start))
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error!r:.200}). {FETCH_AGAIN}") from None
    expected = data_start + sum(entry.nbytes for entry in entries.values())
    if size < expected:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {expected:,} bytes. {FETCH_AGAIN}")
    return entries
