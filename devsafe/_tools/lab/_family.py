"""Ends a process together with everything that it started."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil

_GRACE_SECONDS = 5


def end(leader: subprocess.Popen[bytes]) -> None:
    """Interrupt `leader`, which has a session of its own, let it clean up, and kill whatever is left."""
    family = _family(leader)  # now, because orphans are harder to find
    try:
        if sys.platform != "win32":
            leader.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                leader.wait(_GRACE_SECONDS)
    finally:  # a second Stop only cuts the wait short
        for process in family | _family(leader):
            with contextlib.suppress(psutil.Error):
                process.kill()
        leader.wait()


def _family(leader: subprocess.Popen[bytes]) -> set[psutil.Process]:
    """The processes of the leader's session, and their descendants in other sessions."""
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if _belongs(pid, leader):
                process = psutil.Process(pid)
                found.update([process, *process.children(recursive=True)])
    return found


def _belongs(pid: int, leader: subprocess.Popen[bytes]) -> bool:
    if sys.platform == "win32":
        return pid == leader.pid
    return os.getsid(pid) == leader.pid
