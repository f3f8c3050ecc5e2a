"""Finds the user's line on the stack. It runs for every operator, so line numbers and text come later."""

import glob
import linecache
import os
import sys
import sysconfig
import threading
from functools import cache
from types import CodeType, FrameType

from devsafe.sanitizer._findings import Site

# (the user's code, its instruction, the code of the package that acted for it, its instruction)
Place = tuple[CodeType | None, int, CodeType | None, int]
NOWHERE: Place = (None, 0, None, 0)

_USER, _PACKAGE, _PLUMBING = range(3)
_DEVSAFE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_TOOLS = ("sanitizer", "sim", "cli", "_inherit", "site")  # the rest of devsafe is the library
_kinds: dict[str, int] = {}
# Autograd's own threads have no Python stack, so their work is put down to the call of backward().
backward_calls = [NOWHERE]


def here() -> Place:
    """The innermost line of the user's own code, else the line that gave this thread its work."""
    frame: FrameType | None = sys._getframe(1)  # on autograd's threads there may be no deeper frame
    package, package_at = None, 0
    while frame is not None:
        code = frame.f_code
        kind = _kinds.get(code.co_filename)
        if kind is None:
            kind = _kinds[code.co_filename] = _classify(code.co_filename)
        if kind == _USER:
            return code, frame.f_lasti, package, package_at
        if kind == _PACKAGE and package is None:
            package, package_at = code, frame.f_lasti
        frame = frame.f_back
    cause = getattr(threading.current_thread(), "_devsafe_cause", None) or backward_calls[-1]
    return cause[0], cause[1], package or cause[2], package_at if package else cause[3]


def blame(thread: threading.Thread, place: Place) -> None:
    """Name `place` for what `thread` does while none of the user's code is on its stack."""
    vars(thread)["_devsafe_cause"] = place


def site(role: str, place: Place) -> Site:
    user, user_at, package, package_at = place
    if user is None:
        user, user_at, package = package, package_at, None
    if user is None:
        return Site(role, "<inside torch or Python>", 0)
    line = _line(user, user_at)
    inside = package and f"{_within_packages(package.co_filename)}:{_line(package, package_at)}"
    return Site(role, user.co_filename, line, linecache.getline(user.co_filename, line).strip(), inside)


def _line(code: CodeType, instruction: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return next(lines, None) or code.co_firstlineno


def _classify(file: str) -> int:
    if file.startswith("<"):
        return _PLUMBING if file.startswith(("<frozen", "<eval_with_key")) else _USER
    file = os.path.abspath(file)
    if _is_under(file, os.path.join(_DEVSAFE, "_notebooks")):
        return _USER  # an installed package carries the notebooks' own code
    if _is_under(file, _DEVSAFE):
        return _PLUMBING if os.path.basename(os.path.dirname(file)) in _TOOLS else _PACKAGE
    if _is_under(file, os.path.dirname(sys.modules["torch"].__file__ or "")):
        return _PLUMBING
    if _within_packages(file) != file:
        return _PACKAGE
    return _PLUMBING if _is_under(file, sysconfig.get_path("stdlib")) else _USER


def _within_packages(file: str) -> str:
    """The path from the folder where the file was installed, or the path unchanged."""
    folders = [os.path.dirname(_DEVSAFE)] if _is_under(file, _DEVSAFE) else []
    folders += filter(_holds_packages, map(os.path.abspath, sys.path))
    return next((os.path.relpath(file, folder) for folder in folders if _is_under(file, folder)), file)


@cache
def _holds_packages(folder: str) -> bool:
    # Not only site-packages: `pip install --target` makes such folders too.
    return bool(glob.glob(os.path.join(glob.escape(folder), "*.dist-info")))


def _is_under(file: str, folder: str) -> bool:
    return file.startswith(os.path.join(folder, ""))
