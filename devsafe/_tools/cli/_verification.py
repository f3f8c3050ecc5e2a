"""`devsafe doctor --verify`: runs the checks, prints how each went, and writes the record."""

import argparse
import collections
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from devsafe._tools.verify import record, runner
from devsafe._tools.verify.checks import Check, all_checks
from devsafe._tools.verify.processes import NoAnswer
from devsafe._tools.verify.runner import AGREES, DIFFERS, NOT_TRIED, Row


def run(args: argparse.Namespace) -> int:
    checks = _chosen(args)
    path = Path(args.out or "devsafe-verify.json")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        args.parser.error(
            f"Cannot write the record to {path}. Give --out a file in a folder that you can write."
        )
    # With --json, the standard output holds the record alone.
    log = sys.stderr if args.json else sys.stdout
    # Without NumPy, torch would warn once for each process.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Failed to initialize NumPy")
    try:
        rig, machine = runner.examine()
    except NoAnswer as error:
        print(f"The accelerator cannot be used: {error}\n`devsafe doctor` may say why.", file=sys.stderr)
        return 1
    machine["simulated"] = bool(os.environ.get("DEVSAFE_SIM"))
    if machine["simulated"]:
        machine["accelerator"], machine["driver"] = "simulated", None
    cards = f"{rig.count} x {machine['accelerator']} ({rig.backend})" if rig.count else "No accelerator"
    print(f"{cards} on {rig.platform}, torch {machine['torch']}", file=log, flush=True)
    rows: list[Row] = []
    for check in checks:
        if not rows or rows[-1]["topic"] != check.topic:
            print(f"\n{check.topic}", file=log)
        outcomes = list(runner.try_check(check, rig))
        print(*_lines(check, outcomes), sep="\n", file=log, flush=True)
        rows += outcomes
    options = [f"--only {topic}" for topic in args.only or ()]
    record.write(path, " ".join(["devsafe doctor --verify", *options]), machine, rows)
    counts = collections.Counter(row["outcome"] for row in rows)
    print(
        f"\n{counts[AGREES]} agree with the simulator, {counts[DIFFERS]} differ, and {counts[NOT_TRIED]} do not "
        f"apply here. The record is in {path}. Nothing has been sent anywhere.",
        file=log,
    )
    if args.json:
        print(path.read_text(), end="")
    return int(counts[DIFFERS] > 0)


def _chosen(args: argparse.Namespace) -> list[Check]:
    checks = all_checks()
    topics = sorted({check.topic for check in checks})
    for topic in args.only or ():
        if topic not in topics:
            args.parser.error(f"--only {topic}: there is no such topic. Choose from {', '.join(topics)}.")
    return [check for check in checks if check.topic in (args.only or topics)]


def _lines(check: Check, rows: list[Row]) -> Iterator[str]:
    outcome = rows[0]["outcome"]
    if any(row["outcome"] == DIFFERS for row in rows):
        outcome = DIFFERS.upper()
    yield f"  {outcome:<10} {check.statement}"
    for row in rows:
        if "detail" in row:
            yield " " * 15 + ": ".join(filter(None, (row["case"], row["detail"])))
