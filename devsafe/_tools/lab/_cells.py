"""Gives cells files, so that tracebacks and findings can quote their lines in any process."""

import atexit
import functools
import os
import re
import shutil
import sysconfig
import tempfile
from pathlib import Path

from devsafe._tools.lab import _releases


@functools.cache
def _folder() -> str:
    folder = os.path.realpath(tempfile.mkdtemp(prefix="devsafe-cells-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def cell_file(number: int, source: str) -> Path:
    """Write `source` to cell_NUMBER.py, in a folder that lasts as long as this process."""
    path = Path(_folder(), f"cell_{number}.py")
    # A program that is running may be reading it.
    if not path.exists() or path.read_text(encoding="utf-8") != source:
        path.write_text(source, encoding="utf-8")
    return path


def shorten_paths(text: str) -> str:
    """Take the folders of cells and of installed packages out of `text`."""
    for folder in (_folder(), sysconfig.get_path("purelib")):
        text = text.replace(folder + os.sep, "")
    return re.sub(re.escape(f"{_releases.cache()}{os.sep}") + r"[^/\\]+[/\\]", "", text)
