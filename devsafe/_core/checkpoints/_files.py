"""Tells what a file is from its content, and finds the files that an index names."""

import difflib
import enum
import json
import os
import re
import sys
import unicodedata
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from devsafe._core._errors import CheckpointError

FETCH_AGAIN = "Download or save it again."


class Format(enum.Enum):
    SAFETENSORS = enum.auto()
    TORCH_ZIP = enum.auto()  # torch.save since torch 1.6
    TORCH_LEGACY = enum.auto()  # torch.save before that
    DISTRIBUTED = enum.auto()  # the .metadata of a torch.distributed.checkpoint
    INDEX = enum.auto()  # JSON that names each key's shard


# Both tables are matched, in order, against a file's `_head`.
_SIGNATURES = {
    # The header's length as 8 little-endian bytes, then the header's opening brace.
    Format.SAFETENSORS: rb".{5}\0\0\0\{",
    # TorchScript has a data.pkl too, but only it has a constants.pkl.
    Format.TORCH_ZIP: rb"zip:(?!.*/constants\.pkl).*/data\.pkl",
    # torch's magic number, as binary and as text pickles spell it.
    Format.TORCH_LEGACY: rb".*(\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L)",
    # A pickle whose first class comes from that package.
    Format.DISTRIBUTED: rb"\x80.*torch\.distributed\.checkpoint",
    # After any byte-order mark: JSON, or a comment or code fence, for which the JSON parser has the better error.
    Format.INDEX: rb"[\s\0\xef\xbb\xbf\xfe\xff]*([{[]|//|```)",
}
_REFUSALS = {
    rb".{0,20}version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its folder.",
    rb"zip:.*/constants\.pkl": "a TorchScript program. Read it with torch.jit.load(path).",
    rb"zip:.*/archive_format": "an exported program. Read it with torch.export.load(path).",
    rb"zip:.*\.npy|\x93NUMPY": "NumPy's npy or npz format. Read it with numpy.load(path).",
    rb"zip:|\x1f\x8b": "a zip or gzip archive. Unpack it first.",
    rb"GGUF": "a GGUF file. Read it with the gguf package.",
    rb"\x89HDF": "an HDF5 file. Read it with Keras or h5py.",
    # A pickle that is long enough to have shown torch's magic number, or that reaches its closing ".".
    rb"\x80[\2-\5](.{24}|.*\.\Z)": "a plain pickle, not a torch.save file. If you trust it, use pickle.load.",
    rb"\Z": f"truncated: it is empty. {FETCH_AGAIN}",
    # It ends within torch's magic number, or within the length of a safetensors header.
    rb"(\x80.{0,25}|.{0,4}\0{0,4})\Z": f"truncated. {FETCH_AGAIN}",
}


class Shard(NamedTuple):
    """One file, and what to take from it."""

    path: Path
    format: Format
    keys: list[str] | None  # None means everything
    nbytes: int  # what will be read, or the file's size where that is not known


def identify(path: Path) -> Format:
    if path.suffix == ".distcp":
        raise CheckpointError(f"{path} is one part of a torch.distributed.checkpoint. Pass its folder.")
    head = _head(path)
    for format, pattern in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return format
    for pattern, refusal in _REFUSALS.items():
        if re.match(pattern, head, re.DOTALL):
            raise CheckpointError(f"{path} is {refusal}")
    raise CheckpointError(
        f"{path} has {path.stat().st_size:,} bytes and starts with {head[:16]!r}, unlike safetensors or torch.save. "
        "Read it with the library that wrote it, or check what the download fetched."
    )


def _head(path: Path) -> bytes:
    """The file's first bytes. For a zip file, "zip:" and the names of its members."""
    fix = "Pass a local checkpoint file, index or folder."
    try:
        with path.open("rb") as file:
            head = file.read(128)
            if head.startswith(b"PK\3\4"):
                return f"zip:{zipfile.ZipFile(file).namelist()}".encode()
            return head
    except zipfile.BadZipFile:
        raise CheckpointError(f"{path} is truncated: its end is missing. {FETCH_AGAIN}") from None
    except FileNotFoundError:
        raise CheckpointError(f"{path} does not exist, or is a link to a missing file. {fix}") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be opened ({error}). {fix}") from None


def read_index(path: Path) -> dict[str, str]:
    """The name of each key's shard."""
    try:
        # Given bytes, json detects a byte-order mark and UTF-16.
        index = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or not a valid index: {error}. {FETCH_AGAIN}") from None
    match index:
        case {"weight_map": dict(homes)} if set(map(type, homes.values())) == {str}:
            return homes
    raise CheckpointError(
        f'{path} is not a checkpoint index: it has no "weight_map" from keys to file names. '
        "Pass the .index.json file or its folder."
    )


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    for key, value in pairs:
        if merged[key] is not value and merged[key] != value:
            raise ValueError(f"{key!r} is given twice, as {value!r} and {merged[key]!r}")
    return merged


def locate(names: Iterable[str], index: Path) -> dict[str, Path]:
    """The file for each of these names from an index. All must be there."""
    files = {}
    missing = []
    for name in dict.fromkeys(names):
        if file := _find_beside(index, name):
            files[name] = file
        else:
            missing.append(name)
    if missing:
        fix = "Download them again, or put them beside it."
        if sys.getfilesystemencoding() != "utf-8" and not missing[0].isascii():
            fix = "This locale cannot spell them: set PYTHONUTF8=1."
        raise CheckpointError(f"{index} names shards that are missing: {some(missing)}. {fix}")
    return files


def _find_beside(index: Path, name: str) -> Path | None:
    # Judged by name, not by where links lead: the Hugging Face cache links every shard to another folder.
    # A Windows path understands both separators, and drive letters.
    relative = PureWindowsPath(name)
    if relative.anchor or ".." in relative.parts:
        raise CheckpointError(f"{index} points outside its folder, to {name!r}. Keep shards beside it.")
    name = relative.as_posix()
    # A copy through macOS can change how an accent is encoded.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if os.path.isfile(index.parent / spelling):
            return index.parent / spelling
    return None


def require_keys(keys: Iterable[str], present: Collection[Any], path: Path) -> None:
    unknown = [key for key in keys if key not in present]
    if not unknown:
        return
    names = [str(key) for key in present]
    closest = difflib.get_close_matches(str(unknown[0]), names)
    if closest:
        raise CheckpointError(f"{path} has no key {some(unknown)}. Did you mean {some(closest)}?")
    raise CheckpointError(f"{path} has no key {some(unknown)}. It has {some(names)}.")


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    if len(names) > 5:
        return f"{some(names[:5])} and {len(names) - 5:,} more"
    return ", ".join(map(repr, names)) or "nothing"
