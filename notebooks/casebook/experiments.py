"""Runs a function in a process of its own: a process has one simulated machine and one release of each package."""

import os
import pickle
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import fork_server
from casebook import kernel, pickling, printing
from casebook.folders import NOTEBOOKS
from devsafe import lab

# The `env` for an experiment that imports SGLang, verl or Megatron, whose defaults report to outside hosts.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VERL_USE_EXTERNAL_PLUGINS": "none",  # verl runs as released, without devsafe's checkpoint engine.
}
_running: set[lab.Program] = set()


class Experiment:
    """A call that has begun in another process.

    function: from a cell or a module. What it prints appears in the cell that asks for the result.
    machine: options of `devsafe sim`. None is the machine that the notebook is on.
    releases: such as "tensordict==0.9.1", to stand in for the installed ones.
    sanitized: run it under the sanitizer. The result is then (what it returned, the report), with None for
        the first if the sanitizer stopped it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        machine: str | None = None,
        releases: Sequence[str] = (),
        sanitized: bool = False,
        env: dict[str, str] | None = None,
        timeout: float = 600,
        **kwargs: Any,
    ) -> None:
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory(prefix="casebook-")
        self._message, self._errors = Path(self._folder.name, "message"), Path(self._folder.name, "errors")
        self._message.write_bytes(pickling.dumps((partial(function, *args, **kwargs), sanitized)))
        command = [sys.executable, "-m", "casebook.experiment_main", str(self._message)]
        if machine is not None:
            command = [sys.executable, "-m", "devsafe", "sim", *shlex.split(machine), "--", *command]
        name = getattr(function, "__name__", "the experiment")
        variables = environment(simulated=machine is not None) | (env or {})
        with self._errors.open("ab") as errors, fork_server.serving():
            self._program = lab.Program(command, name=name, env=variables, releases=releases, stderr=errors)
        _running.add(self._program)

    def result(self) -> Any:
        """Wait for what the function returns. If it fails, raise with its process's errors."""
        try:
            status = self._program.wait(self._timeout)
        finally:
            _running.discard(self._program)
        if status:
            errors = printing.without_paths(self._errors.read_text(errors="replace"))
            raise lab.ProgramError(f"{self._program.name} ended with status {status}:\n{errors[-6000:]}")
        return pickle.loads(self._message.read_bytes())


start = Experiment


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`, from another process. Experiment lists the keywords that it keeps."""
    return start(function, *args, **kwargs).result()


def progress(text: str) -> None:
    """In an experiment, show `text` on the status line of the cell that waits for it."""
    print(text, end="\r", flush=True)


def environment(*, simulated: bool) -> dict[str, str]:
    """The reader's mask is about real GPUs, so a process on simulated ones does not get it."""
    paths = os.pathsep.join(filter(None, [str(NOTEBOOKS), os.environ.get("PYTHONPATH")]))
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": paths}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile the releases again.
    if simulated:
        return {name: value for name, value in variables.items() if not name.endswith("_VISIBLE_DEVICES")}
    return variables


def _stop_all_if_failed(cell: Any) -> None:
    """Stop may come while a cell waits for only one of the experiments that it has started."""
    if cell is None or not cell.success:
        while _running:
            _running.pop().stop()


if shell := kernel.shell():
    shell.events.register("post_run_cell", _stop_all_if_failed)
