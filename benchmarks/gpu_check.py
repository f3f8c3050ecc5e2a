"""Runs the benchmarks, the device tests and `doctor --verify` on a real GPU, in stages.

Each stage is a process with a time limit, and writes STAGE.json. All output is added to gpu-check.log.
"""

import argparse
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.record import DATA, HARDWARE, is_hardware_folder
from devsafe._tools.verify.record import commit

ROOT = DATA.parent
LOG = "gpu-check.log"
GRACE_SECONDS = 5
SHOWN_LINES = 30
PR_SET_CHILD_SUBREAPER = 36


class Stage(NamedTuple):
    seconds: float
    arguments: list[str]  # Python's. `--out=FILE` is added.
    rehearsal: list[str]


def stage(seconds: float, arguments: str, *, smaller: str = "") -> Stage:
    """A stage that is rehearsed on one simulated GPU, with the options `smaller` added."""
    simulator = ["-m", "devsafe", "sim", "--devices", "1", "--", sys.executable]
    return Stage(seconds, arguments.split(), [*simulator, *arguments.split(), *smaller.split()])


# The most valuable come first. The limits of each group fit a command of ten minutes.
STAGES = {
    "weights": stage(300, "-m benchmarks.weights --device cuda --workers 1"),
    "load": stage(120, "-m benchmarks.load --device cuda --rounds 7", smaller="--rounds 1"),
    "race": stage(45, "-m benchmarks.race", smaller="--width 64"),
    "move": stage(90, "-m benchmarks.move --device cuda"),
    # The second group.
    "tests": stage(
        570,
        "-m pytest tests/device --confcutdir=tests/device -p benchmarks.outcomes "
        "-q --tb=short --no-summary --continue-on-collection-errors",
    ),
    # The third group.
    "verify": stage(330, "-m devsafe doctor --verify"),
    "sharded": stage(120, "-m benchmarks.sharded --device cuda"),
    # Where there is no GPU, this one starts the simulator itself and takes a small batch.
    "sanitizer": Stage(105, ["-m", "benchmarks.sanitizer"], ["-m", "benchmarks.sanitizer"]),
    # The fourth group.
    "findings": stage(300, "-m benchmarks.findings"),
}


def children() -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # It has just ended.
            if f"\nPPid:\t{os.getpid()}\n".encode() in status.read_bytes():
                found.append(int(status.parent.name))
    return found


def end_descendants() -> None:
    """Orphans become this process's children, so each round finds the next generation."""
    while pids := children():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def run(arguments: list[str], seconds: float, log: Path) -> str:
    """Run Python and return the outcome. Nothing that it started is left to hold the GPU."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
        return f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        return "OVERRAN its time limit"
    finally:
        try:
            if process.poll() is None:
                # An interrupt lets it free its shared memory, and its traceback shows where it hung.
                os.killpg(process.pid, signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
        finally:
            end_descendants()


def announce(line: str, log: Path) -> None:
    print(line, flush=True)
    with log.open("a") as output:
        print(line, file=output)


def run_stages(stages: dict[str, Stage], folder: Path, *, rehearse: bool) -> list[str]:
    """Run each stage, whatever became of the others. Return the names of those that did not pass."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("This kernel cannot hand a stage's orphans to gpu-check, which must end them. Use Linux.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder.mkdir(parents=True, exist_ok=True)
    log, failed = folder / LOG, []
    for name, (seconds, arguments, rehearsal) in stages.items():
        announce(f"== {name}: {'rehearsing' if rehearse else 'running'} for at most {seconds:g} s", log)
        offset, started = log.stat().st_size, time.monotonic()
        outcome = run([*(rehearsal if rehearse else arguments), f"--out={folder / name}.json"], seconds, log)
        lines = log.read_bytes()[offset:].decode(errors="replace").splitlines()
        print(*lines[-SHOWN_LINES:], sep="\n")
        announce(f"== {name}: {outcome}, after {time.monotonic() - started:.0f} s", log)
        if outcome != "passed":
            failed.append(name)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--out", type=Path, default=HARDWARE, metavar="FOLDER", help="default data/hardware")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each stage, in place of its own")
    parser.add_argument("--rehearse", action="store_true", help="run on the simulator; needs --out")
    options = parser.parse_args()
    stages = {}
    for name in options.stages or STAGES:
        if name not in STAGES:
            parser.error(f"There is no stage called {name}. Choose from {', '.join(STAGES)}.")
        stages[name] = STAGES[name]._replace(seconds=options.limit or STAGES[name].seconds)
    if options.rehearse:
        if is_hardware_folder(options.out):
            parser.error("A rehearsal is no record of hardware. Give --out a folder outside data/hardware.")
    elif os.environ.get("DEVSAFE_SIM") or not torch.cuda.is_available():
        parser.error("This process has no real CUDA GPU. To try the stages without one: make gpu-rehearsal")
    elif commit() is None:
        parser.error(
            "A record names the commit that it measured, and git cannot tell it. Set DEVSAFE_COMMIT."
        )
    failed = run_stages(stages, options.out.resolve(), rehearse=options.rehearse)
    if failed:
        print(f"FAILED: {', '.join(failed)}. All output is in {options.out / LOG}.")
        return 1
    print(f"Passed on {'the simulator' if options.rehearse else torch.cuda.get_device_name()}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
