"""A program that a cell has started. Its output appears as it comes, and Stop ends all its processes."""

import codecs
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from devsafe._core._errors import DevsafeError
from devsafe._tools.lab import _family
from devsafe._tools.lab._cells import shorten_paths
from devsafe._tools.lab._releases import release_folder
from devsafe._tools.lab._status import StatusLine

_POLL_SECONDS = 0.05
_SECONDS_BEFORE_STATUS = 2


class ProgramError(DevsafeError):
    """A program that a cell started has failed."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the kernel's stack, which has no part in the fault."""
        return [f"ProgramError: {self}"]


class Stopped(KeyboardInterrupt):
    """The reader has pressed Stop."""

    def _render_traceback_(self) -> list[str]:
        return [f"Stopped: {self}"]


class Program:
    """Starts `command` at once. Call `wait()` or `stop()` afterwards.

    name: what the status line calls it.
    releases: such as "tensordict==0.9.1", to stand in for the installed ones.
    stderr: a file for its errors. By default they are shown with its output.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        name: str,
        env: Mapping[str, str] = os.environ,
        releases: Sequence[str] = (),
        stderr: IO[bytes] | None = None,
    ) -> None:
        self.name = name
        paths = [*map(str, map(release_folder, releases)), env.get("PYTHONPATH")]
        env = {**env, "PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        # A file, unlike a pipe, never holds up a program that nobody is waiting for yet.
        self._folder = tempfile.TemporaryDirectory(prefix="devsafe-", ignore_cleanup_errors=True)
        path = Path(self._folder.name, "output")
        with path.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=stderr or output,
                start_new_session=True,  # so that it hears of an interrupt once, from stop()
            )
        self._output = path.open("rb")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished_line = ""
        self._started = time.monotonic()

    def wait(self, timeout: float | None = None) -> int:
        """Print its output until it ends, and give its exit status. However this ends, no process is left.

        Text that a carriage return would overwrite, such as a progress bar, goes to the status line.
        """
        status = StatusLine()
        try:
            while self._process.poll() is None:
                self._print_new_lines()
                seconds = time.monotonic() - self._started
                if timeout is not None and seconds > timeout:
                    raise ProgramError(f"{self.name} was stopped after {timeout} s.")
                if seconds > _SECONDS_BEFORE_STATUS:
                    status.show(f"Running {self.name}, {seconds:.0f} s. {_visible(self._unfinished_line)}")
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            raise Stopped(f"{self.name} has been ended, with every process that it started.") from None
        finally:
            self.stop()
            status.clear()
        return self._process.returncode

    def stop(self) -> None:
        """End it and all that it started, and print the rest of its output."""
        if self._output.closed:
            return
        try:
            _family.end(self._process)
            self._print_new_lines()
            if last := _visible(self._unfinished_line.rpartition("\r")[2]):
                print(last)
        finally:
            self._output.close()
            self._folder.cleanup()

    def _print_new_lines(self) -> None:
        text = self._unfinished_line + self._decoder.decode(self._output.read())
        *lines, self._unfinished_line = text.split("\n")
        if lines:
            print("\n".join(map(_visible, lines)), flush=True)


def _visible(line: str) -> str:
    """The last thing that was written on the line."""
    return shorten_paths(line.rstrip("\r").rpartition("\r")[2])
