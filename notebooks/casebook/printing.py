"""Prints code and reports for a reader, with no path of the machine that ran them."""

import inspect
import os
import re
from typing import Any

from casebook.folders import NOTEBOOKS


def source(*definitions: Any) -> None:
    print("\n\n".join(map(inspect.getsource, definitions)), end="")


def report(text: object) -> None:
    """Print a sanitizer's report or an error. Code that ran in a cell is put down to `<cell>`."""
    relative = str(text).replace(f"{NOTEBOOKS}{os.sep}", "")
    print(re.sub(r"\S*ipykernel_\d+/\d+\.py", "<cell>", relative))
