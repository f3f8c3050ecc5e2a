"""What importing casebook changes in a Jupyter kernel: Stop is quiet and safe, and lines keep their numbers."""

import os
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from devsafe import lab

# Stop waits for these modules and functions. Half of torch cannot be imported a second time, nor half of the
# simulator installed or half of a connection to Ray made, and a process that is half launched would be lost.
_MUST_FINISH = {"importlib._bootstrap", "devsafe.sim.adapter", "ray._private.worker", "_execute_child"}
# It does not wait for these: IPython running a cell, and two long waits inside the above that end cleanly.
_MAY_STOP = {"run_code", "devsafe.sim.build", "fork_server.client"}
_retries: list[threading.Timer] = []  # the next try of a Stop that has had to wait


class SetupError(Exception):
    """Something that the reader has to change. It is shown as one line."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def shell() -> Any:
    """IPython's shell in a notebook. None in an experiment, which is spared the import."""
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def set_up() -> None:
    if hasattr(shell(), "kernel"):
        shell().input_transformers_cleanup.insert(0, _keep_leading_blank_lines)
        shell().events.register("pre_run_cell", _handle_stop)  # The kernel resets the handler for each cell.
        shell().events.register("post_run_cell", _stop_if_still_due)
        _handle_stop()


def _keep_leading_blank_lines(lines: list[str]) -> list[str]:
    """IPython drops them, and a finding would then cite another line than the reader sees."""
    for blank, line in enumerate(lines):
        if line.startswith(("%", " ")) and line.strip():  # IPython needs a magic or an indent to come first.
            break
        if line.strip():
            return ["#\n"] * blank + lines[blank:]
    return lines


def _handle_stop(cell: object = None) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _stop)


def _stop(number: int, frame: FrameType | None) -> None:
    _cancel_retry()
    if _can_stop(frame):
        raise lab.Stopped
    _retries.append(threading.Timer(0.05, os.kill, [os.getpid(), number]))
    _retries[-1].start()


def _cancel_retry() -> None:
    while _retries:
        _retries.pop().cancel()


def _stop_if_still_due(cell: Any) -> None:
    """A cell may end before it could be stopped. It fails all the same, so that Run All goes no further."""
    if _retries:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _cancel_retry()
        if cell.success:
            cell.error_in_exec = lab.Stopped()
            shell().showtraceback((lab.Stopped, cell.error_in_exec, None))


def _can_stop(innermost: FrameType | None) -> bool:
    for frame, _ in traceback.walk_stack(innermost):
        names = {frame.f_globals.get("__name__"), frame.f_code.co_name}
        if names & (_MUST_FINISH | _MAY_STOP):
            return not names & _MUST_FINISH
    return False
