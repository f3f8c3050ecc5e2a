"""Finds the model among a folder's files, by their names alone."""

import os
import re
from pathlib import Path

from devsafe._core._errors import CheckpointError, some

# What download tools add to a file's name, or put beside the file, until it is complete.
_UNFINISHED = r".*\.(part|partial|incomplete|crdownload|download|aria2)"
# The first of these that matches any name decides, and it must match only one.
_RULES = (
    rf"model\.safetensors(\.index\.json)?|model(-\d+-of-\d+)?\.safetensors{_UNFINISHED}",
    r"model-\d+-of-\d+\.safetensors",  # Their index is missing, and a pytorch_model.bin may be older.
    rf"pytorch_model\.bin(\.index\.json)?|pytorch_model(-\d+-of-\d+)?\.bin{_UNFINISHED}",
    r"diffusion_pytorch_model\.safetensors(\.index\.json)?",
    r"\.metadata",
    r"[^.].*\.index(\.[\w-]+)?\.json",  # also a variant's, such as model.safetensors.index.fp16.json
    r"(?!\.|LICENSE|README|.*\.(jsonl?|txt|md|ya?ml|toml|csv|log|py|jinja)$).*",
)
# A part of a checkpoint. A file that is "-00001-of-00001" is whole.
_PART = re.compile(rf"{_UNFINISHED}|.*-\d+-of-(?!0*1\.)\d+\..*|.*\.distcp")


def find_model(folder: Path) -> Path:
    names = sorted(os.listdir(folder))
    for rule in _RULES:
        found = [name for name in names if re.fullmatch(rule, name)]
        if found:
            break
    if len(found) != 1 or _PART.fullmatch(found[0]) or (folder / found[0]).is_dir():
        raise CheckpointError(
            f"{folder} does not hold exactly one whole model. It has {some(found or names)}. Pass the file, index or "
            "subfolder to load. Shards need their index or .metadata, and a download must be finished."
        )
    return folder / found[0]
