"""A checkpoint's files: what each one is, and where the ones that an index names are."""

import contextlib
import difflib
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from io import BufferedReader
from pathlib import Path, PureWindowsPath
from typing import Any

from devsafe._core._errors import CheckpointError, some

# Matched in order against a file's first bytes.
_FORMATS = {
    # The header's length as 8 little-endian bytes, then the header's opening brace.
    "safetensors": rb".{5}\0\0\0\{",
    # A zip file, or the magic number from before torch 1.6, as binary and as text pickles spell it.
    "torch.save": rb"PK\x03\x04|.*(\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L)",
    # A pickle whose first class comes from that package.
    "distributed": rb"\x80.*torch\.distributed\.checkpoint",
    # A JSON object, after any byte-order mark.
    "index": rb"[\s\0\xef\xbb\xbf\xfe\xff]*\{",
}
# Far more than any index has. A data set in JSON Lines starts as an index does, and may not fit in memory.
_INDEX_BYTES = 2**27


class File:
    """A file as it was when the load began. Its links are followed then, and never again."""

    def __init__(self, path: Path) -> None:
        # For messages, since a link's target may be named by a hash.
        self.path = path.parent.resolve() / path.name
        self.target = self.path.resolve()
        if not self.target.is_file():
            raise CheckpointError(
                f"{path} does not exist, is a link to a missing file, or is not a regular file. "
                "Pass a local checkpoint file, index or folder."
            )
        self.status = self.target.stat()

    @contextlib.contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """Raises at the end if what was read is not that file any more."""
        with self.target.open("rb") as stream:
            yield stream
            if _version(os.fstat(stream.fileno())) != _version(self.status):
                raise CheckpointError(
                    f"{self.path} changed while it was being loaded. Load it again once it is written. "
                    "Saving each checkpoint under a new name prevents this."
                )


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def identify(file: File) -> str:
    if file.path.suffix == ".distcp":  # It would pass for a torch.save file.
        raise CheckpointError(f"{file.path} is one part of a distributed checkpoint. Pass its folder.")
    with file.open() as stream:
        head = stream.read(128)
        if head.startswith(b"PK\3\4") and not zipfile.is_zipfile(stream):
            raise CheckpointError(f"{file.path} is truncated. Download or save it again.")
    for name, pattern in _FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return name
    raise CheckpointError(
        f"{file.path} is not a safetensors file, a torch.save file or a JSON index: it starts with {head[:32]!r}. "
        "Check that it is not truncated, and run `git lfs pull` if it is a Git LFS pointer. "
        "Read any other format with the library that wrote it."
    )


def read_index(file: File) -> dict[str, str]:
    """The name of each key's shard."""
    with file.open() as stream:
        try:
            index = json.loads(stream.read(_INDEX_BYTES), object_pairs_hook=_without_conflicts)
        except ValueError as error:
            raise CheckpointError(
                f"{file.path} is truncated or not a valid index: {error}. Pass a complete .index.json file."
            ) from None
    match index:
        case {"weight_map": dict(homes)} if set(map(type, homes.values())) == {str}:
            return homes
    raise CheckpointError(
        f'{file.path} is not a checkpoint index: it has no "weight_map" from keys to file names. '
        "Pass the .index.json file or its folder."
    )


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            raise ValueError(f"{key!r} is given twice")
        merged[key] = value
    return merged


def locate(names: Collection[str], index: File) -> dict[str, File]:
    """The file for each of these names from an index."""
    # The Hugging Face cache has the shards beside the link to the index. A `latest` link has them beside its target.
    files = _beside(index.path, names)
    others = _beside(index.target, names)
    if any(name in files and files[name].target != other.target for name, other in others.items()):
        raise CheckpointError(
            f"{index.path} is a link to {index.target}, and there are different shards beside each. "
            "Pass the index that it points to, or replace the link with a copy."
        )
    files = files or others
    missing = [name for name in names if name not in files]
    if missing:
        raise CheckpointError(
            f"{index.path} names shards that are missing: {some(missing)}. Download them, or put them beside it."
        )
    return files


def _beside(index: Path, names: Iterable[str]) -> dict[str, File]:
    files = {}
    for name in names:
        relative = PureWindowsPath(name)  # It understands both separators, and drive letters.
        if relative.anchor or ".." in relative.parts:
            raise CheckpointError(f"{index} points outside its folder, to {name!r}. Keep shards beside it.")
        path = index.parent / relative.as_posix()
        if path.is_file():
            files[name] = File(path)
    return files


def select(entries: dict[Any, Any], keys: list[str] | None, file: File) -> dict[Any, Any]:
    """The entries under `keys`. None means all."""
    if keys is None:
        return entries
    for key in keys:
        if key not in entries:
            closest = difflib.get_close_matches(str(key), list(map(str, entries)), cutoff=0)
            raise CheckpointError(
                f"{file.path} has no key {key!r}. The closest that it has: {some(closest)}."
            )
    return {key: entries[key] for key in keys}
