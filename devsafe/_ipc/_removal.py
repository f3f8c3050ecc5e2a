"""Removes files, sooner or later: Windows refuses for as long as any process has one open or mapped."""

import atexit
import contextlib
import os
import threading
import time

from devsafe._ipc import _keeper, _system

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0

# Finalizers call `remove`, and may run while it holds this.
_lock = threading.RLock()
_refused: set[str] = set()  # Names are never reused, so a late removal cannot hit another file.
_is_retrying = _is_exiting = False


def remove(path: str) -> bool:
    """False if the system refuses for now. A thread then keeps trying, and after this process a keeper."""
    global _is_retrying
    if _unlink(path):
        return True
    if _is_exiting:
        _keeper.remove_after_exit(path)
        return False
    with _lock:
        _refused.add(path)
        if not _is_retrying:
            _is_retrying = True
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                threading.Thread(target=_retry_until_done, name="devsafe-removal", daemon=True).start()
    return False


def retry() -> None:
    """Try again now, after letting go of a mapping."""
    for path in list(_refused):
        if _unlink(path):
            _refused.discard(path)


def _unlink(path: str) -> bool:
    try:
        os.unlink(path)
    except PermissionError:
        return False
    except OSError:
        pass  # It has gone already, or never will.
    return True


def _retry_until_done() -> None:
    global _is_retrying
    pause = _FIRST_PAUSE_SECONDS
    while True:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        retry()
        with _lock:
            if not _refused:
                _is_retrying = False
                return


def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    for path in list(_refused):
        remove(path)


def _after_fork() -> None:
    global _lock, _is_retrying
    _lock, _is_retrying = threading.RLock(), False
    _refused.clear()


_system.after_fork(_after_fork)
atexit.register(_at_exit)
