"""Prints reports for a reader, with no path of the machine that ran them."""

import os
import re
import textwrap

from casebook.folders import NOTEBOOKS
from devsafe import lab

_WIDTH = 110


def without_paths(text: object) -> str:
    text = re.sub(r"\S*/ipykernel_\d+/\d+\.py", "cell.py", str(text))  # a cell that ran in the kernel itself
    return lab.shorten_paths(text).replace(f"{NOTEBOOKS}{os.sep}", "")


def report(text: object) -> None:
    """Print a sanitizer's report, a warning or an error. cell_7.py is the cell that ran as number 7."""
    for line in without_paths(text).splitlines():
        print(textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False))
