"""Runs a function in a fresh process: a process has one simulated machine and one release of each package."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from casebook.folders import NOTEBOOKS
from casebook.releases import installed


def run(
    function: Callable[..., Any],
    *args: Any,
    machine: str | None = None,
    releases: Sequence[str] = (),
    env: dict[str, str] | None = None,
    timeout: float = 600,
    **kwargs: Any,
) -> Any:
    """Return `function(*args, **kwargs)`, or raise with the process's output.

    `function` lives in a module, and takes and returns plain values. `machine` holds options of `devsafe sim`
    (None is the bare CPU). `releases`, such as "tensordict==0.9.1", stand in for the installed ones.
    """
    paths = [*(str(installed(release)) for release in releases), str(NOTEBOOKS), os.environ.get("PYTHONPATH")]
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    launcher = [] if machine is None else [sys.executable, "-m", "devsafe", "sim", *machine.split(), "--"]
    with tempfile.TemporaryDirectory(prefix="casebook-") as folder:
        letter, log = Path(folder, "letter"), Path(folder, "log")
        letter.write_bytes(pickle.dumps((function, args, kwargs)))
        with log.open("w") as output:
            command = [*launcher, sys.executable, "-m", __name__, str(letter)]
            status = _wait(command, variables | (env or {}), output, timeout)
        if status:
            raise RuntimeError(f"{function.__name__} ended with status {status}:\n{log.read_text()[-6000:]}")
        return pickle.loads(letter.read_bytes())


def start(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    """Begin `run(...)` and carry on. `.result()` waits for what it returns or raises."""
    thread = ThreadPoolExecutor(1)
    future = thread.submit(run, function, *args, **kwargs)
    thread.shutdown(wait=False)
    return future


def _wait(command: list[str], env: dict[str, str], output: Any, timeout: float) -> int:
    # In its own session, the child hears of an interrupt once, from here, and can clean up in peace.
    child = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        return child.wait(timeout)
    except BaseException:
        family = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
        child.send_signal(signal.SIGINT)
        psutil.wait_procs(family[:1], timeout=10)
        for process in psutil.wait_procs(family, timeout=0)[1]:
            process.kill()
        raise


if __name__ == "__main__":
    path = Path(sys.argv[1])
    function, args, kwargs = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(function(*args, **kwargs)))
    gc.freeze()  # saves a second of collecting at exit
