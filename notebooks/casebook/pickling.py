"""Carries functions and classes that were defined in cells to other processes, which cannot import them."""

import io
import linecache
import marshal
import pickle
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from casebook import kernel
from devsafe import lab


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle drops the name of the code's file, without which a finding cannot quote the line.
        if isinstance(obj, CodeType):
            path = _file_of_cell(obj.co_filename) or obj.co_filename
            return marshal.loads, (marshal.dumps(_in_file(obj, path)),)
        return super().reducer_override(obj)


def _in_file(code: CodeType, path: str) -> CodeType:
    constants = list(code.co_consts)
    for index, constant in enumerate(constants):
        if isinstance(constant, CodeType):
            constants[index] = _in_file(constant, path)
    return code.replace(co_filename=path, co_consts=tuple(constants))


def _file_of_cell(name: str) -> str | None:
    """IPython keeps a cell's text in memory, under the name of a file that does not exist."""
    shell = kernel.shell()
    if shell is None or not (label := shell.compile.format_code_name(name)):
        return None
    number = int(label[1].removeprefix("In[").removesuffix("]"))
    return str(lab.cell_file(number, "".join(linecache.getlines(name))))


def dumps(obj: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(obj)
    return stream.getvalue()


def extend_to_multiprocessing() -> None:
    """Let this process hand a cell's definitions to its workers. Ray can do that already."""

    def by_value(pickler: ForkingPickler, obj: Any) -> Any:
        if isinstance(obj, FunctionType | type) and obj.__module__ == "__main__":
            return pickle.loads, (dumps(obj),)
        return NotImplemented

    ForkingPickler.reducer_override = by_value
