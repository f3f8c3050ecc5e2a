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
from devsafe.sanitizer.report import _silence
from devsafe.sanitizer.report._journal import Journal, new_journal

_POLL_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON: to FILE, or to stdout (the command's output then goes to stderr)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[:FILE[:LINE]]",
        help="silence a known finding; may be repeated",
    )
    sim.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    try:
        ignore = _silence.patterns(args.ignore)
        _check_writable(args.json)
    except ValueError as error:
        _say(str(error))
        return 2
    env = dict(os.environ)
    with holding_signals() as signals, _machine(args, env), new_journal(env, ignore) as journal:
        with _announcing(Journal(str(journal.folder))), _stdout_to_stderr(args.json == "-"):
            status = execute(args.command, env, signals)
        report = journal.take()
        _write(report, status, args.json)
    return 1 if report.findings else status


def _say(text: str) -> None:
    print(f"devsafe check: {text}", file=sys.stderr, flush=True)


def _check_writable(target: str | None) -> None:
    """Before the run, not after it."""
    if target not in (None, "-"):
        path = Path(str(target))
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ValueError(f"Cannot write the report to {target}. Give --json a file in a writable folder.")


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


def _write(report: Report, status: int, target: str | None) -> None:
    if report.processes:
        print(f"\n{report}", file=sys.stderr)
    else:
        _say("nothing was checked: no process imported torch, or Python ignored PYTHONPATH (-E, -I).")
    text = json.dumps({**report.to_dict(), "command_status": status}, indent=1)
    if target == "-":
        print(text)
    elif target:
        Path(target).write_text(text + "\n")
