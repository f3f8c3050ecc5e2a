"""Turns the sanitizer on and off in this process."""

import contextlib
import sys
from collections.abc import Iterator
from functools import cache

import torch

from devsafe._inherit import when_imported
from devsafe.sanitizer import _hooks, _ipc, _reads, _threads, _waits
from devsafe.sanitizer._journal import Journal
from devsafe.sanitizer._tracker import Tracker

_undo = contextlib.ExitStack()


def start(journal: Journal) -> None:
    """Watch from now on."""
    _hooks.tracker = Tracker(journal, on_new_card=_install)
    _undo.callback(_hooks.stop)
    journal.enrol()
    _install()
    _run_eagerly()
    _await_imports()
    _undo.enter_context(_hooks.mode)


@contextlib.contextmanager
def watching(journal: Journal) -> Iterator[None]:
    tracker = _hooks.tracker
    with contextlib.ExitStack() as undo:
        if tracker is None:
            undo.callback(_undo.close)
            start(journal)
        else:
            # Inside another check: keep what is known about copies under way, and redirect the findings.
            undo.callback(forget_rank)
            undo.callback(setattr, tracker, "journal", tracker.journal)
            tracker.journal = journal
            journal.enrol()
            forget_rank()
            if not _hooks.mode.is_on():
                undo.enter_context(_hooks.mode)
        yield


def forget_rank() -> None:
    """Look at the environment afresh at the next allocation."""
    if _hooks.tracker:
        _hooks.tracker.ranks.verdicts.clear()


def _install() -> None:
    if _hooks.tracker:
        for hooks in (_waits, _reads, _ipc, _threads):
            hooks.install()


def _run_eagerly() -> None:
    """Compiled kernels would hide their reads and writes."""
    if _hooks.tracker and "torch._dynamo" in sys.modules:
        _undo.push(torch.compiler.set_stance("force_eager"))


@cache
def _await_imports() -> None:
    for name, action in (("safetensors.torch", _install), ("torch._dynamo", _run_eagerly)):
        if name not in sys.modules:
            when_imported(name, action)
