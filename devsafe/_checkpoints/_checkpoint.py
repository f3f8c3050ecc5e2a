"""Finds a checkpoint's files and checks them, before any tensor is read."""

import difflib
import json
import os
import re
import sys
import unicodedata
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, Literal

from devsafe._errors import CheckpointError

# What a folder is searched for. The first four are in the order that transformers uses.
_FOLDER_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.index.json",
    "*.safetensors",
    "*model*.bin",
    "*.pt",
    "*.pth",
)
_FETCH_AGAIN = "Download or save it again."


@dataclass(frozen=True)
class Shard:
    """One file, and what to take from it."""

    path: Path
    format: Literal["safetensors", "zip", "legacy"]
    keys: list[str] | None  # None means everything
    nbytes: int  # what will be read; for a torch.save file, the file's size


def plan(path: Path, keys: list[str] | None) -> list[Shard]:
    if path.is_dir():
        path = _find_in(path)
    if path.suffix.lower() != ".json":
        return [_inspect(path, keys)]
    homes = _read_index(path)
    require_keys(keys or (), homes, path)
    wanted: dict[str, list[str]] = {}
    for key in homes if keys is None else keys:
        wanted.setdefault(homes[key], []).append(key)
    files = _locate(wanted, path)
    return [_inspect(files[name], names) for name, names in wanted.items()]


def require_keys(keys: Collection[str], present: Collection[Any], path: Path) -> None:
    unknown = [key for key in keys if key not in present]
    if unknown:
        names = [str(key) for key in present]
        close = difflib.get_close_matches(str(unknown[0]), names)
        hint = f"Did you mean {_some(close)}?" if close else f"It has {_some(names) or 'no keys'}."
        raise CheckpointError(f"{path} has no key {_some(unknown)}. {hint}")


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + rest


def _find_in(folder: Path) -> Path:
    for pattern in _FOLDER_PATTERNS:
        # macOS leaves a "._name" file beside each file that it copies to a foreign disk.
        names = sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))
        if any(re.search(r"-[0-9]+-of-0*(?!1\.)[1-9][0-9]*\.", name) for name in names):
            raise CheckpointError(
                f"{folder} holds shards ({_some(names)}) but no index. Download the .index.json too."
            )
        if len(names) > 1:
            raise CheckpointError(
                f"{folder} holds several checkpoints: {_some(names)}. Pass the one to load."
            )
        if names:
            return folder / names[0]
    raise CheckpointError(
        f"{folder} holds no checkpoint: none of {', '.join(_FOLDER_PATTERNS)}. Pass the file itself."
    )


def _open(path: Path) -> BinaryIO:
    """Open `path`, unless it is one of the things that a failed download leaves."""
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be opened ({error})"
        raise CheckpointError(f"{path} {cause}. Pass a local checkpoint file, index or folder.") from None
    head = file.read(64)
    if head and b"version https://git-lfs" not in head:
        file.seek(0)
        return file
    file.close()
    if head:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
    raise CheckpointError(f"{path} is empty, so it was truncated. {_FETCH_AGAIN}")


def _read_index(path: Path) -> dict[str, str]:
    """Each key's shard, as a path inside the index's folder."""
    with _open(path) as file:
        try:
            # Given bytes, json detects a byte-order mark and UTF-16.
            index = json.loads(file.read(), object_pairs_hook=_without_conflicts)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is truncated or not a valid index: {error}. {_FETCH_AGAIN}"
            ) from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not homes or not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise CheckpointError(
            f'{path} is not a checkpoint index: it has no "weight_map" from keys to file names. '
            "Pass the .index.json file or its folder."
        )
    inside = {name: _inside(name, path) for name in set(homes.values())}
    return {key: inside[name] for key, name in homes.items()}


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    for key, value in pairs:
        if merged[key] is not value and merged[key] != value:
            raise ValueError(f"{key!r} is given twice, as {value!r} and {merged[key]!r}")
    return merged


def _inside(name: str, index: Path) -> str:
    # Judged by name, not by where links lead: the Hugging Face cache links every shard to another folder.
    # The Windows flavour understands both separators and drive letters.
    shard = PureWindowsPath(name)
    if shard.anchor or ".." in shard.parts:
        raise CheckpointError(
            f"{index} points outside its folder, to {name!r}. Keep the shards beside the index."
        )
    return shard.as_posix()


def _locate(names: Collection[str], index: Path) -> dict[str, Path]:
    files = {}
    for name in names:
        # A copy through macOS can change how an accent is encoded.
        spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
        if file := next(filter(os.path.isfile, map(index.parent.joinpath, spellings)), None):
            files[name] = file
    missing = [name for name in names if name not in files]
    if missing:
        unspellable = sys.getfilesystemencoding() != "utf-8" and not missing[0].isascii()
        fix = "This locale cannot spell them: set PYTHONUTF8=1." if unspellable else "Download them again."
        raise CheckpointError(f"{index} names shards that are missing: {_some(missing)}. {fix}")
    return files


def _inspect(path: Path, keys: list[str] | None) -> Shard:
    with _open(path) as file:
        head, size = file.read(16), os.fstat(file.fileno()).st_size
        if head[8:9] == b"{" and b"\0" in head[:8]:
            if keys is None:
                # safetensors checks a lone file before it allocates, so parse the header only once.
                return Shard(path, "safetensors", None, max(0, size - 8 - int.from_bytes(head[:8], "little")))
            sizes = tensor_sizes(path)
            require_keys(keys, sizes, path)
            return Shard(path, "safetensors", keys, sum(sizes[key] for key in keys))
        if head.startswith(b"PK\x03\x04"):
            if not zipfile.is_zipfile(file):
                raise CheckpointError(f"{path} is truncated: its end is missing. {_FETCH_AGAIN}")
            return Shard(path, "zip", keys, size)
    if head.startswith(b"\x80") and size > len(head):
        return Shard(path, "legacy", keys, size)
    raise CheckpointError(
        f"{path} is truncated, or is neither a safetensors nor a torch.save file: "
        f"it has {size:,} bytes and starts with {head!r}. {_FETCH_AGAIN}"
    )


def tensor_sizes(path: Path) -> dict[str, int]:
    """The bytes of each tensor in a safetensors file. Raises if the file is too short to hold them."""
    with _open(path) as file:
        header_size, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if 8 + header_size > size:
            raise CheckpointError(f"{path} is truncated: it ends inside its header. {_FETCH_AGAIN}")
        # safetensors allows no header above 100 MB.
        text = file.read(min(header_size, 100_000_000))
    try:
        spans = {
            key: entry["data_offsets"] for key, entry in json.loads(text).items() if key != "__metadata__"
        }
        sizes = {key: int(end - start) for key, (start, end) in spans.items()}
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error!r:.200}). {_FETCH_AGAIN}") from None
    expected = 8 + header_size + sum(sizes.values())
    if size < expected:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {expected:,} bytes. {_FETCH_AGAIN}")
    return sizes
