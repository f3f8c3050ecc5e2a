"""Run a command under the sanitizer; exit status 1 on a finding."""

import argparse
import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from devsafe._tools.cli import sim
from devsafe._tools.cli._command import execute, holding_signals
from devsafe.sanitizer import Report
from devsafe.sanitizer.report import _baseline
from devsafe.sanitizer.report._journal import Journal, new_journal
from devsafe.sanitizer.report._sarif import sarif
from devsafe.sanitizer.report._settings import of_project

_POLL_SECONDS = 5
_NOTHING_CHECKED = 5  # as pytest's for no tests


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON: to FILE, or to stdout (the command's output then goes to stderr)",
    )
    parser.add_argument("--sarif", metavar="FILE", help="also write SARIF 2.1.0, for a code host to show")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[:FILE[:LINE]]",
        help="silence a known finding; may be repeated",
    )
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--baseline", metavar="FILE", help="fail only on findings that FILE does not list")
    baseline.add_argument(
        "--write-baseline", metavar="FILE", help="list today's findings in FILE, and exit 0"
    )
    parser.add_argument(
        "--allow-empty", action="store_true", help="exit 0, not 5, if the command succeeds and uses no GPU"
    )
    sim.add_arguments(parser, late=0)


def run(args: argparse.Namespace) -> int:
    try:
        settings = of_project(
            Path.cwd(), args.ignore, args.baseline, use_baseline=args.write_baseline is None
        )
        _check_writable("--json", None if args.json == "-" else args.json)
        _check_writable("--sarif", args.sarif)
        _check_writable("--write-baseline", args.write_baseline)
    except ValueError as error:
        _say(str(error))
        return 2
    env = dict(os.environ)
    with holding_signals() as signals, _machine(args, env), new_journal(env, settings) as journal:
        with _announcing(Journal(str(journal.folder))), _stdout_to_stderr(args.json == "-"):
            status = execute(args.command, env, signals)
        report = journal.take()
        _write(report, status, args)
        if not status and report.is_empty and not args.allow_empty:
            _say(
                f"exit status {_NOTHING_CHECKED}, as nothing used a GPU. Pass --allow-empty if that is expected."
            )
            status = _NOTHING_CHECKED
        if args.write_baseline is not None:
            return _write_baseline(report, status, Path(args.write_baseline))
    return 1 if report.findings else status


def _say(text: str) -> None:
    print(f"devsafe check: {text}", file=sys.stderr, flush=True)


def _check_writable(option: str, target: str | None) -> None:
    """Before the run, not after it."""
    if target is not None:
        path = Path(target)
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ValueError(f"Cannot write to {target}. Give {option} a file in a writable folder.")


def _machine(args: argparse.Namespace, env: dict[str, str]) -> contextlib.AbstractContextManager[object]:
    if sim.wanted(args):
        _say("running on the simulator, as its options were given.")
        return sim.simulated(args, env)
    import torch

    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        _say(f"running on the {accelerator.type} accelerator that torch finds here.")
        return contextlib.nullcontext()
    _say("running on the simulator, as torch finds no accelerator here.")
    return sim.simulated(args, env)


@contextlib.contextmanager
def _announcing(journal: Journal) -> Iterator[None]:
    """Give a line on each new finding meanwhile: the command may run for days, or hang."""
    over = threading.Event()

    def announce() -> None:
        said = set()
        while not over.wait(_POLL_SECONDS):
            for finding in journal.take().findings:
                line = f"{finding.rule} at {finding.sites[0].file}:{finding.sites[0].line}"
                if line not in said:
                    said.add(line)
                    _say(f"{line} (in full when the command ends)")

    thread = threading.Thread(target=announce, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def _stdout_to_stderr(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _write(report: Report, status: int, args: argparse.Namespace) -> None:
    if report.processes:
        print(f"\n{report}", file=sys.stderr)
    else:
        _say("nothing was checked: no process imported torch, or Python ignored PYTHONPATH (-E, -I).")
    text = json.dumps({**report.to_dict(), "command_status": status}, indent=1)
    if args.json == "-":
        print(text)
    elif args.json:
        Path(args.json).write_text(text + "\n")
    if args.sarif:
        Path(args.sarif).write_text(json.dumps(sarif(report, status), indent=1) + "\n")


def _write_baseline(report: Report, status: int, path: Path) -> int:
    if status:  # A run that was cut short would drop the findings that it did not reach.
        _say(f"{path} was left as it is: a baseline needs a command that succeeds and uses a GPU.")
    else:
        path.write_text(_baseline.text(report.findings))
        _say(
            f"wrote {len(report.findings)} known finding{'' if len(report.findings) == 1 else 's'} to {path}."
        )
    return status
