"""Execute the notebooks into a folder."""

import argparse
import contextlib
import ctypes
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGE = Path(__file__).parents[2]
EXTRA = (
    "cloudpickle",
    "papermill",
    "psutil",
    "matplotlib",
    "pandas",
    "ray",
    "tensordict",
    "torchrl",
    "gymnasium",
    "transformers",
    "peft",
    "aiohttp",
)
NEEDS_LINUX = """\
The notebooks need Linux, because their simulated GPUs do. The library itself works here.
  On Windows: run `wsl --install`, and then install and run devsafe inside WSL2.
  On macOS: do so in a Linux virtual machine or container, such as `docker run -it --shm-size=2g python:3.11 bash`.
  To read them only: the files in notebooks/ have their outputs."""
_POLL_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default="build/notebooks", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="a notebook's number or name; may be repeated"
    )
    parser.add_argument(
        "-p",
        "--parameter",
        action="append",
        nargs=2,
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter (VALUE is YAML) in each chosen notebook that has it; may be repeated",
    )
    parser.add_argument(
        "--jobs", type=int, default=2, metavar="N", help="notebooks at a time (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        print(NEEDS_LINUX, file=sys.stderr)
        return 2
    if args.jobs < 1:
        args.parser.error("--jobs must be 1 or more.")
    if missing := [name for name in EXTRA if importlib.util.find_spec(name) is None]:
        args.parser.error(f"{', '.join(missing)} not installed. Install devsafe with its `notebooks` extra.")
    try:
        notebooks = _choose(args.only)
        parameters = _assign(dict(args.parameter), notebooks)
        folder = _prepare(Path(args.folder))
    except (ValueError, OSError) as error:
        args.parser.error(str(error))
    # A shell starts background jobs with SIGINT ignored, and the notebooks' processes would inherit that.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    began = time.monotonic()
    # Compiled here, a missing compiler is reported once and plainly, not from the middle of a notebook.
    if subprocess.run([sys.executable, "-m", "devsafe.sim.build"]).returncode:
        return 1
    _adopt_orphans()
    # A short path, since socket names must fit in 107 bytes.
    with tempfile.TemporaryDirectory(prefix="devsafe-", dir="/tmp") as scratch:
        try:
            failed = _execute(parameters, folder, scratch, args.jobs)
        finally:
            _end_descendants()
    print(f"{len(notebooks) - len(failed)} passed, {len(failed)} failed")
    print(f"{time.monotonic() - began:.0f} s in all. The executed notebooks are in {args.folder}.")
    if failed:
        print(f"FAILED: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _source() -> Path:
    packaged = PACKAGE / "_notebooks"
    return packaged if packaged.is_dir() else PACKAGE.parent / "notebooks"


def _choose(names: list[str] | None) -> list[Path]:
    every = sorted(_source().glob("*.ipynb"))
    prefixes = [Path(name).name.zfill(2) for name in names] if names else [""]
    for prefix in prefixes:
        if not any(path.name.startswith(prefix) for path in every):
            raise ValueError(
                f"No notebook is called {prefix!r}. There are: {', '.join(p.stem for p in every)}."
            )
    return [path for path in every if path.name.startswith(tuple(prefixes))]


def _assign(given: dict[str, str], notebooks: list[Path]) -> dict[Path, dict[str, object]]:
    """Each notebook's share of the parameters. papermill itself would only warn about a misspelt name."""
    if not given:
        return {path: {} for path in notebooks}
    import papermill
    import yaml  # type: ignore[import-untyped]

    known = {path: papermill.inspect_notebook(str(path)) for path in notebooks}
    names = sorted(set().union(*known.values()))
    if unknown := sorted(given.keys() - names):
        raise ValueError(
            f"No chosen notebook has the parameter {unknown[0]!r}. They have: {', '.join(names)}."
        )
    try:
        values = {name: yaml.safe_load(text) for name, text in given.items()}
    except yaml.YAMLError as error:
        raise ValueError(f"A parameter's value is not YAML, such as 3, text or [1, 2]: {error}") from None
    # Notebooks run in the output folder, so a path relative to here would not be found.
    values |= {
        name: os.path.abspath(v) for name, v in values.items() if isinstance(v, str) and os.path.isdir(v)
    }
    return {
        path: {name: value for name, value in values.items() if name in known[path]} for path in notebooks
    }


def _prepare(folder: Path) -> Path:
    if folder.resolve() == _source().resolve():
        raise ValueError(
            f"{folder} holds the source notebooks, which would be overwritten. Choose another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def _execute(notebooks: dict[Path, dict[str, object]], folder: Path, scratch: str, jobs: int) -> list[str]:
    """Run each notebook with its parameters, `jobs` at a time, and give the names of those that failed."""
    waiting, failed = list(notebooks), []
    running: dict[subprocess.Popen[bytes], tuple[str, float]] = {}  # each one's name and starting time
    while waiting or running:
        while waiting and len(running) < jobs:
            notebook = waiting.pop()  # The last are the longest, and would leave a core idle at the end.
            print(f"[{len(notebooks) - len(waiting)}/{len(notebooks)}] {notebook.stem}", flush=True)
            running[_start(notebook, notebooks[notebook], folder, scratch)] = notebook.stem, time.monotonic()
        time.sleep(_POLL_SECONDS)
        for process in [process for process in running if process.poll() is not None]:
            name, start = running.pop(process)
            outcome = "ok"
            if process.returncode:
                outcome = "FAILED"
                failed.append(name)
            print(f"      {name} {outcome} in {time.monotonic() - start:.0f} s", flush=True)
    return sorted(failed)


def _start(
    notebook: Path, parameters: dict[str, object], folder: Path, scratch: str
) -> subprocess.Popen[bytes]:
    command = [
        sys.executable,
        "-m",
        "devsafe._tools.cli.one_notebook",
        str(notebook),
        str(folder / notebook.name),
    ]
    command.append(json.dumps(parameters, default=str))
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_source()), os.environ.get("PYTHONPATH")])),
        "DEVSAFE_OUTPUT": str(folder),
        "DEVSAFE_STRICT": "1",  # a wrong verdict fails the notebook
        "TMPDIR": scratch,
    }
    return subprocess.Popen(command, env={**os.environ, **variables}, start_new_session=True)


def _adopt_orphans() -> None:
    """Keep Ray's daemons among this process's descendants even when their parent dies."""
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def _end_descendants() -> None:
    import psutil

    if not (family := psutil.Process().children(recursive=True)):
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number, grace in ((signal.SIGINT, 4), (signal.SIGKILL, 5), (signal.SIGKILL, 5)):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        psutil.wait_procs(family, timeout=grace)
        family = psutil.Process().children(recursive=True)
    from devsafe._ipc._regions import sweep

    sweep()
    signal.signal(signal.SIGINT, before)
