"""Turns the sanitizer on and off in this process."""

import contextlib
import sys
from collections.abc import Iterator
from functools import cache

from devsafe._tools.inherit import when_imported
from devsafe.sanitizer.hooks import (
    _hooks,
    _ipc,
    _outcomes,
    _processes,
    _reads,
    _storages,
    _threads,
    _waits,
    _works,
)
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._journal import Journal

_undo = contextlib.ExitStack()


def start(journal: Journal) -> None:
    """Watch from now on."""
    _hooks.tracker = Tracker(journal, on_new_card=_install)
    _undo.callback(_hooks.stop)
    journal.enrol()
    _install()
    _await_imports()
    _turn_on(_undo)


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
            undo.callback(tracker.report_to, tracker.journal)
            undo.callback(setattr, tracker, "asserted", tracker.asserted)
            tracker.report_to(journal)
            tracker.asserted = []
            journal.enrol()
            forget_rank()
            if not _hooks.mode.is_on():
                _turn_on(undo)
        yield


def forget_rank() -> None:
    """Look at the environment afresh at the next allocation."""
    if _hooks.tracker:
        _hooks.tracker.ranks.forget()


def _install() -> None:
    if _hooks.tracker:
        for hooks in (_waits, _works, _reads, _storages, _ipc, _threads, _processes, _outcomes):
            hooks.install()


def _turn_on(undo: contextlib.ExitStack) -> None:
    _hooks.mode.turn_on()
    undo.callback(_hooks.mode.turn_off)


@cache
def _await_imports() -> None:
    for name in ("safetensors.torch", "pytest", "unittest.case", _storages.COMPILED_CODE):
        if name not in sys.modules:
            when_imported(name, _install)
