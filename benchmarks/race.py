"""Reads a result straight after copying it to the host, behind an ordinary matrix product.

It fails unless the non-blocking copy loses that race at least once, and `devsafe.move` never does.
"""

import argparse
import sys
from typing import Any

import torch

import devsafe
from benchmarks.record import save

TRIALS = 50
WAYS = {
    'to("cpu", non_blocking=True)': lambda tensor: tensor.to("cpu", non_blocking=True),
    "devsafe.move": lambda tensor: devsafe.move(tensor, "cpu"),
}


def race(width: int) -> list[dict[str, Any]]:
    work, rows = torch.ones(width, width, device="cuda"), []
    for name, fetch in WAYS.items():
        stale = wrong = 0
        for step in range(1, TRIALS + 1):
            seen = fetch((work @ work)[0] * 0 + step)[-1].item()
            torch.cuda.synchronize()
            wrong, stale = wrong + (seen != step), stale + (seen == step - 1)
        print(f"{name}: {wrong} of {TRIALS} reads were wrong, {stale} of them the previous step's value")
        rows.append({"way": name, "trials": TRIALS, "wrong": wrong, "previous_step": stale})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096, help="of the matrices")
    parser.add_argument("--out", required=True)
    options = parser.parse_args()
    naive, safe = race(options.width)
    save(options.out, [naive, safe], command="make gpu-check STAGES=race")
    return int(safe["wrong"] > 0 or naive["wrong"] == 0)


if __name__ == "__main__":
    sys.exit(main())
