"""Removes files, sooner or later: Windows refuses for as long as any process has one open or mapped."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from typing import Any

from devsafe._ipc import _remover


def remove(path: str) -> bool:
    """False if the system refuses for now. A small process then keeps trying, even after this one's exit."""
    try:
        os.unlink(path)
    except PermissionError:
        with contextlib.suppress(OSError):  # With no process to do it, a later sweep does.
            _remove_later(path)
        return False
    except OSError:
        pass  # It has gone already, or never will.
    return True


@functools.lru_cache(maxsize=1024)
def _remove_later(path: str) -> None:
    # Names are never reused, so a late removal cannot hit another file.
    _remover_process().stdin.write(json.dumps(path).encode() + b"\n")


@functools.cache
def _remover_process() -> Any:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", _remover.__file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
