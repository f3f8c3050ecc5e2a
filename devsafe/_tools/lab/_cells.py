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
    """Write a cell's text to a file, so that another process can run it and quote its lines.

    Args:
        number: The cell's execution count.
        source: The cell's text. It replaces what an earlier call wrote for this number.

    Returns:
        The path of `cell_NUMBER.py`, in a temporary folder that lasts as long as this process.

    Example:
        >>> from devsafe import lab
        >>> path = lab.cell_file(7, "total = 1 + 1")
        >>> path.name, path.read_text()
        ('cell_7.py', 'total = 1 + 1')
    """
    path = Path(_folder(), f"cell_{number}.py")
    # A program that is running may be reading it.
    if not path.exists() or path.read_text(encoding="utf-8") != source:
        path.write_text(source, encoding="utf-8")
    return path


def shorten_paths(text: str) -> str:
    """Take the folders of cells, of installed packages and of other releases out of the paths in a text.

    Args:
        text: Such as a traceback or a sanitizer's report.

    Returns:
        The text, with those paths relative to their folders.

    Example:
        >>> import torch
        >>> from devsafe import lab
        >>> lab.shorten_paths(f"{lab.cell_file(7, '')}:4, inside {torch.nn.__file__}")
        'cell_7.py:4, inside ...torch/nn/__init__.py'
    """
    for folder in (_folder(), sysconfig.get_path("purelib")):
        text = text.replace(folder + os.sep, "")
    return re.sub(re.escape(f"{_releases.cache()}{os.sep}") + r"[^/\\]+[/\\]", "", text)
