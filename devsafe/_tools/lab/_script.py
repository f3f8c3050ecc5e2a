"""Runs a cell's file as Python runs a script, and shows the value of its last line as a notebook does.

python -m devsafe._tools.lab._script FILE MARKER MACHINE creates MARKER if the cell ends without an error.
MACHINE is the kernel's own DEVSAFE_SIM, if it has one.
"""

import ast
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from devsafe.sim.model import masks
from devsafe.sim.model.machine import VARIABLE


def _execute(path: Path) -> None:
    source = path.read_text(encoding="utf-8")
    # A spawned worker finds the cell's functions by importing __main__'s file.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    sys.argv = [str(path)]
    tree = ast.parse(source, path)
    shown = []
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        shown.append(tree.body.pop())
    exec(compile(tree, path, "exec"), vars(module))
    exec(compile(ast.Interactive(shown), path, "single"), vars(module))


def _print_from_the_cell(error: BaseException, path: Path) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(path):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def main(path: Path, marker: Path, kernels_machine: str) -> int:
    # Only here is it known whether `devsafe check` found real GPUs, which the reader's mask is about.
    if os.environ.get(VARIABLE, "") != kernels_machine:
        masks.remove(os.environ)
    try:
        _execute(path)
    except SystemExit as request:
        if request.code:
            raise
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _print_from_the_cell(error, path)
        return 1
    marker.touch()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))
