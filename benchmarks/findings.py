"""Runs the findings' scripts on this machine's GPUs, with the packages that are installed."""

import argparse
import json
import os
import subprocess
import sys
from typing import Any

import torch

from benchmarks.record import DATA, save
from devsafe._tools.verify.record import impersonal

OUTCOMES = {0: "absent", 3: "reproduced"}  # by exit status
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def findings() -> list[dict[str, Any]]:
    cases = json.loads((DATA / "cases.json").read_text(encoding="utf-8"))
    releases = [release for entry in cases["cases"] + cases["findings"] for release in entry["releases"]]
    return [release for release in releases if "script" in release]


def attempt(finding: dict[str, Any]) -> dict[str, Any]:
    if finding["gpus"] > torch.cuda.device_count():
        return {"outcome": "not tried", "output": [f"It needs {finding['gpus']} GPUs."]}
    command = [sys.executable, DATA / finding["script"]]
    done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
    output = done.stdout.splitlines()
    if done.returncode not in OUTCOMES:
        output += done.stderr.splitlines()[-1:]
    return {"outcome": OUTCOMES.get(done.returncode, "no verdict"), "output": list(map(impersonal, output))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    options = parser.parse_args()
    rows = []
    for finding in findings():
        row = {"name": finding["name"], **attempt(finding)}
        print(f"{row['name']}: {row['outcome']}", *row["output"], sep="\n  ", flush=True)
        rows.append(row)
    save(options.out, rows, command="make gpu-check STAGES=findings")


if __name__ == "__main__":
    main()
