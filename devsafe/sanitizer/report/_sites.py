"""Finds the user's line on the stack. It runs for every operator, so line numbers and text come later."""

import glob
import inspect
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

from devsafe.sanitizer.report._findings import Site
from devsafe.sanitizer.report._statements import statement_at

# A piece of code, and an instruction in it.
Line = tuple[CodeType, int]
# The innermost line of the user's code; that of each installed package that acted for it, from the innermost
# package outward; and that of torch which acted for them.
Place = tuple[Line | None, tuple[Line, ...], Line | None]
NOWHERE: Place = (None, (), None)

# The kinds of files. Each installed package has a number of its own, above these.
_PLUMBING, _TORCH, _SPAWNER, _USER = range(1, 5)
_DEVSAFE = str(Path(__file__).absolute().parents[2])
_TOOLS = (
    "sanitizer/",
    "sim/",
    "_tools/cli/",
    "_tools/inherit/",
    "_tools/pytest_",
)  # the rest of devsafe is the library
_GENERATED = ("<string>", "<frozen", "<eval_with_key", "<attrs", "<@beartype", "<decorator-gen")
# These parts of torch only pass a call on.
_THIN_LAYERS = (
    "_compile.py",
    "_dynamo/",
    "_library/",
    "_ops.py",
    "_tensor.py",
    "accelerator/",
    "autograd/",
    "cuda/",
    "distributed/_functional_collectives.py",
    "distributed/c10d_logger.py",
    "distributed/distributed_c10d.py",
    "nn/functional.py",
    "storage.py",
    "utils/_",
)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR  # Their callers change.
_kinds: dict[str, int] = {}
_packages: dict[str, int] = {}
# Autograd's own threads have no Python stack, so their work is put down to the call of backward().
backward_calls = [NOWHERE]
# Gives the parent's line that started this process, for what happens before any of the user's code runs in it.
process_start: Callable[[], Site | None] = lambda: None  # noqa: E731


class _Callers(tuple[Line | None, tuple[Line, ...]]):
    """The user's line and the other packages' above a frame, which cannot change while that frame runs.

    Holding a frame would keep its tensors alive, so this is kept on the frame, in the slot for a tracer of its own.
    """

    __slots__ = ()

    def __call__(self, *event: object) -> None:
        """Python calls it if tracing is turned on later."""


def here(frame: Any = None) -> Place:
    """The place of the running code. A thread with none of the user's code gets the line that gave it its work."""
    frame = frame or sys._getframe(1)
    packages: tuple[Line, ...] = ()
    user = inner = first = None
    package = 0
    while frame is not None:
        code = frame.f_code
        kind = _kinds.get(code.co_filename) or _learn(code.co_filename)
        if kind <= _TORCH:
            if not package and kind == _TORCH and inner is None:
                inner = code, frame.f_lasti
        elif kind > _USER:
            if kind != package:
                package, first = kind, first or frame
                packages += ((code, frame.f_lasti),)
            if type(frame.f_trace) is _Callers:
                user, outer = frame.f_trace
                packages += outer
                break
        else:
            if kind == _USER:  # Whatever else has launched this process did not ask for the work.
                user = code, frame.f_lasti
            break
        frame = frame.f_back
    if first is not None and first.f_trace is None and not first.f_code.co_flags & _RESUMABLE:
        first.f_trace = _Callers((user, packages[1:]))
    if user:
        return user, packages, inner
    cause = getattr(threading.current_thread(), "_devsafe_cause", None) or backward_calls[-1]
    return cause[0], packages or cause[1], inner or cause[2]


def is_inductors(place: Place) -> bool:
    return place[2] is not None and _short(place[2]).startswith("torch/_inductor/")


def raised_at(error: BaseException) -> Place:
    """The place of an error that has been caught. Its frames have moved on, so stand-ins are walked."""
    step = error.__traceback__
    frame: Any = step.tb_frame.f_back if step else None
    while step is not None:
        frame = SimpleNamespace(
            f_code=step.tb_frame.f_code, f_lasti=step.tb_lasti, f_back=frame, f_trace=None
        )
        step = step.tb_next
    return here(frame)


def was_raised_by_user(error: BaseException) -> bool:
    """Whether the program raised it by itself, however much its text may look like torch's."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return True
    frame, line = frames[-1]
    return linecache.getline(frame.f_code.co_filename, line).lstrip().startswith("raise ") and (
        _learn(frame.f_code.co_filename) == _USER
    )


def blame(thread: threading.Thread, place: Place) -> None:
    """Name `place` for what `thread` does while none of the user's code is on its stack."""
    vars(thread)["_devsafe_cause"] = place


def sites(*parts: tuple[str, Place | None]) -> tuple[Site, ...]:
    """The sites of one finding, from their roles and places. Where two would look alike, torch's lines are given."""
    known = [(role, place) for role, place in parts if place]
    plain = tuple(site(role, place) for role, place in known)
    if len({(entry.file, entry.line, entry.calls) for entry in plain}) == len(plain):
        return plain
    return tuple(site(role, place, with_torch=True) for role, place in known)


def site(role: str, place: Place, with_torch: bool = False) -> Site:
    user, packages, inner = place
    # A package may call another and be called back. Its innermost line is the one that acted.
    acting: dict[int, str] = {}
    for line in packages:
        acting.setdefault(_kinds[line[0].co_filename], _short(line))
    calls = list(reversed(acting.values()))
    if inner and (with_torch or not (user or packages)):
        calls.append(_short(inner))
    inside = _short(packages[0]) if packages else next(iter(calls), None)
    if user:
        found = _site_at(role, user)
    elif start := process_start():
        ending = ", started at" if role.endswith("process") else " in the process started at"
        found = replace(start, role=role + ending)
    elif innermost := next(iter(packages), inner):
        found = _site_at(role, innermost)
        if len(calls) == 1:
            return found
    else:
        found = Site(role, "<inside torch or Python>", 0)
    return replace(found, inside=inside, calls=tuple(calls))


def line_that_says(word: str, place: Place) -> str | None:
    """The innermost line of a package, or else the user's, whose statement has that word."""
    user, packages, _ = place
    for line in filter(None, (*packages, user)):
        found = _site_at("", line)
        if word in statement_at(found).text:
            return f"{os.path.basename(found.file)}:{found.line}" if line is user else _short(line)
    return None


def _site_at(role: str, line: Line) -> Site:
    file, number = line[0].co_filename, _number(line)
    if file == "<string>":
        program = _command_line_program().splitlines()
        return Site(role, "<python -c>", number, "".join(program[number - 1 : number]).strip())
    return Site(role, file, number, linecache.getline(file, number).strip())


def _short(line: Line) -> str:
    return f"{within_packages(line[0].co_filename)}:{_number(line)}"


def _number(line: Line) -> int:
    code, instruction = line
    numbers = (number for start, end, number in code.co_lines() if start <= instruction < end)
    return next(numbers, None) or code.co_firstlineno


def _command_line_program() -> str:
    """The text that the user gave to `python -c`, which multiprocessing starts its children with too."""
    if sys.argv[:1] != ["-c"] or "--multiprocessing-fork" in sys.orig_argv or "-c" not in sys.orig_argv[:-1]:
        return ""
    return sys.orig_argv[sys.orig_argv.index("-c") + 1]


def _learn(file: str) -> int:
    _kinds[file] = _classify(file)
    return _kinds[file]


def _package(name: str) -> int:
    return _packages.setdefault(name, _USER + 1 + len(_packages))


def _classify(file: str) -> int:
    if file == "<string>" and _command_line_program():
        return _USER
    if file.startswith(_GENERATED) or f"{os.sep}torchinductor_" in file:
        return _PLUMBING
    if file.startswith("<"):
        return _USER
    file = os.path.abspath(file)
    if part := _below(file, _DEVSAFE):
        if part.startswith(("_notebooks/", "_examples/")):
            return _USER  # an installed package carries the notebooks' own code
        return _PLUMBING if part.startswith(_TOOLS) else _package("devsafe")
    if part := _below(file, os.path.dirname(sys.modules["torch"].__file__ or "")):
        return _PLUMBING if part.startswith(_THIN_LAYERS) else _TORCH
    if within_packages(file) != file:
        return _package(within_packages(file).partition("/")[0])
    if part := _below(file, sysconfig.get_path("stdlib")):
        return _SPAWNER if part == "multiprocessing/spawn.py" else _PLUMBING
    return _USER


@cache
def within_packages(file: str) -> str:
    """The path from the folder where the file was installed, or the path unchanged."""
    folders = [os.path.dirname(_DEVSAFE)] if _below(file, _DEVSAFE) else []
    folders += filter(_holds_packages, map(os.path.abspath, sys.path))
    return next(filter(None, (_below(file, folder) for folder in folders)), file)


@cache
def _holds_packages(folder: str) -> bool:
    # Not only site-packages: `pip install --target` makes such folders too.
    return bool(glob.glob(os.path.join(glob.escape(folder), "*.dist-info")))


def _below(file: str, folder: str) -> str:
    """The file's path from the folder, with forward slashes. Empty if it lies elsewhere."""
    folder = os.path.join(folder, "")
    return file.removeprefix(folder).replace(os.sep, "/") if file.startswith(folder) else ""
