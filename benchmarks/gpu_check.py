"""Runs the conformance suite, the library's tests and the benchmarks on a real card, and records the results."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from typing import Any

import torch

import devsafe
from benchmarks.record import DATA, save
from devsafe._tools.verify.record import commit

COMMAND = "make gpu-check"
# Each benchmark's options, and the package that it compares with or takes its model from.
BENCHMARKS = {
    "move": ("--device cuda", "accelerate"),
    "load": ("--device cuda --rounds 7", "safetensors"),
    "weights": ("--device cuda --workers 1", "transformers"),
    "sharded": ("--device cuda", "safetensors"),
    "sanitizer": ("", "transformers"),
}


def python(*arguments: object) -> int:
    env = {**os.environ, "PYTHONPATH": str(DATA.parent), "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=DATA.parent, env=env).returncode


def tests(folder: Path) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        status = python(
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "tests/device",
            "--confcutdir=tests/device",
            f"--junitxml={report}",
        )
        files: dict[str, dict[str, list[str]]] = {}
        for case in ElementTree.parse(report).iter("testcase"):
            outcome = next(
                (part.tag for part in case if part.tag in ("failure", "error", "skipped")), "passed"
            )
            files.setdefault(case.attrib["classname"], {}).setdefault(outcome, []).append(case.attrib["name"])
    save(
        folder / "tests.json",
        [{"file": name, **outcomes} for name, outcomes in files.items()],
        command=COMMAND,
    )
    return status


def race(trials: int = 50) -> list[dict[str, Any]]:
    """Read a result straight after copying it to the host, behind an ordinary matrix product."""
    ways = {
        'to("cpu", non_blocking=True)': lambda tensor: tensor.to("cpu", non_blocking=True),
        "devsafe.move": lambda tensor: devsafe.move(tensor, "cpu"),
    }
    work, rows = torch.ones(4096, 4096, device="cuda"), []
    for name, fetch in ways.items():
        stale = wrong = 0
        for step in range(1, trials + 1):
            seen = fetch((work @ work)[0] * 0 + step)[-1].item()
            torch.cuda.synchronize()
            wrong, stale = wrong + (seen != step), stale + (seen == step - 1)
        print(f"{name}: {wrong} of {trials} reads were wrong, {stale} of them the previous step's value")
        rows.append({"way": name, "trials": trials, "wrong": wrong, "previous_step": stale})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DATA / "hardware")
    folder = parser.parse_args().out.resolve()
    if os.environ.get("DEVSAFE_SIM") or not torch.cuda.is_available():
        sys.exit(
            "gpu-check needs a real CUDA card, and this process has none. `make test` runs the suite simulated."
        )
    if commit() is None:
        sys.exit(
            "A record names the commit that it measured, and git cannot tell it here. Set DEVSAFE_COMMIT."
        )
    failed = ["tests"] if tests(folder) else []
    if python("-m", "devsafe", "doctor", "--verify", "--out", folder / "verify.json"):
        failed.append("verify")
    naive, safe = rows = race()
    save(folder / "race.json", rows, command=COMMAND)
    failed += ["race"] if safe["wrong"] or not naive["wrong"] else []
    for name, (options, package) in BENCHMARKS.items():
        if importlib.util.find_spec(package) is None:
            print(f"The {name} benchmark is left out: it needs {package}.")
        elif python("-m", f"benchmarks.{name}", *options.split(), "--out", folder / f"{name}.json"):
            failed.append(name)
    print(f"FAILED: {', '.join(failed)}" if failed else f"Passed on {torch.cuda.get_device_name()}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
