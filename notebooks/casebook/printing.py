"""Prints code and reports for a reader, with no path of the machine that ran them."""

import inspect
import os
import textwrap
from typing import Any

from casebook.folders import NOTEBOOKS
from devsafe import lab

_WIDTH = 110


def source(*definitions: Any) -> None:
    print("\n\n".join(map(inspect.getsource, definitions)), end="")


def without_paths(text: object) -> str:
    return lab.shorten_paths(str(text)).replace(f"{NOTEBOOKS}{os.sep}", "")


def report(text: object) -> None:
    """Print a sanitizer's report, a warning or an error. cell_7.py is the cell that ran as number 7."""
    for line in without_paths(text).splitlines():
        print(textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False))
