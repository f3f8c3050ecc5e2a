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
    """Raised when a program that a cell started fails, or outlasts its timeout.

    A notebook shows it without the kernel's traceback.

    Example:
        >>> from devsafe import lab
        >>> try:
        ...     lab.Program(["sleep", "60"], name="sleep").wait(timeout=0.1)
        ... except lab.ProgramError as error:
        ...     print(error)
        sleep was stopped after 0.1 s.
    """

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the kernel's stack, which has no part in the fault."""
        return [f"ProgramError: {self}"]


class Stopped(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `Program.wait` raises on Stop. A notebook shows it as one line.

    Example:
        >>> import os
        >>> from devsafe import lab
        >>> presses_stop = ["sh", "-c", f"sleep 1; kill -INT {os.getpid()}; exec sleep 60"]
        >>> try:
        ...     lab.Program(presses_stop, name="a job").wait()
        ... except lab.Stopped:
        ...     print("stopped")
        stopped
    """

    def _render_traceback_(self) -> list[str]:
        return ["Stopped. The processes that the cell started have ended, and you can run it again."]


class Program:
    """A command that runs in a new process, with its output shown in the cell.

    It starts at once. Call `wait` or `stop` afterwards: both end every process that it has started.

    Args:
        command: The program and its arguments.
        name: What the status line and errors call it.
        env: Its environment. The default is this process's.
        releases: Such as `"tensordict==0.9.1"`, to use in place of the installed ones.
        stderr: A file for its errors. By default they are shown with its output.

    Raises:
        ValueError: A release is not of the form `PACKAGE==VERSION`.
        ReleaseError: A release could not be installed.
        OSError: The command could not be started.

    Attributes:
        name: The name that it was given.

    Example:
        >>> import sys
        >>> from devsafe import lab
        >>> status = lab.Program([sys.executable, "-c", "print(6 * 7)"], name="the answer").wait()
        42
        >>> status
        0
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
        """Print its output until it ends. However this call ends, no process is left.

        Text that a carriage return would overwrite, such as a progress bar, goes to a status line.

        Args:
            timeout: The most seconds that it may run, counted from its start. `None` sets no limit.

        Returns:
            Its exit status.

        Raises:
            ProgramError: It ran for longer than `timeout`.
            Stopped: This process was interrupted, as by JupyterLab's Stop button.
        """
        status = StatusLine()
        try:
            while self._process.poll() is None:
                self._print_lines(self._output.read())
                seconds = time.monotonic() - self._started
                if timeout is not None and seconds > timeout:
                    raise ProgramError(f"{self.name} was stopped after {timeout} s.")
                if seconds > _SECONDS_BEFORE_STATUS:
                    status.show(f"Running {self.name}, {seconds:.0f} s. {_visible(self._unfinished_line)}")
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            raise Stopped from None
        finally:
            self.stop()
            status.clear()
        return self._process.returncode

    def stop(self) -> None:
        """End it and all that it started, and print the rest of its output. A second call does nothing."""
        if self._output.closed:
            return
        try:
            try:
                self._print_lines(self._output.read())
            finally:
                _family.end(self._process)
            # Its last words may be a sanitizer's report. A traceback of the interrupt itself is only noise.
            if b"KeyboardInterrupt" not in (last_words := self._output.read()):
                self._print_lines(last_words)
            if last := _visible(self._unfinished_line.rpartition("\r")[2]):
                print(last)
        finally:
            self._output.close()
            self._folder.cleanup()

    def _print_lines(self, output: bytes) -> None:
        text = self._unfinished_line + self._decoder.decode(output)
        *lines, self._unfinished_line = text.split("\n")
        if lines:
            print("\n".join(map(_visible, lines)), flush=True)


def _visible(line: str) -> str:
    """The last thing that was written on the line."""
    return shorten_paths(line.rstrip("\r").rpartition("\r")[2])
