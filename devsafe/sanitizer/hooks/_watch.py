"""Turns the sanitizer on and off in this process."""

import contextlib
import sys
from collections.abc import Iterator
from functools import cache

from devsafe._tools.inherit import when_imported
from devsafe.sanitizer.hooks import (
    _graphs,
    _ipc,
    _outcomes,
    _patches,
    _processes,
    _reads,
    _storages,
    _threads,
    _unseen,
    _waits,
    _works,
)
from devsafe.sanitizer.hooks._dispatch import mode
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._journal import Journal

_undo = contextlib.ExitStack()


def start(journal: Journal) -> None:
    """Watch from now on."""
    _patches.tracker = Tracker(journal, on_new_card=_install)
    _undo.callback(_patches.stop)
    journal.enrol()
    _install()
    _await_imports()
    _turn_on(_undo)


@contextlib.contextmanager
def watching(journal: Journal) -> Iterator[None]:
    tracker = _patches.tracker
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
            if not mode.is_on():
                _turn_on(undo)
        yield


def forget_rank() -> None:
    """Look at the environment afresh at the next allocation."""
    if _patches.tracker:
        _patches.tracker.ranks.forget()


def _install() -> None:
    if _patches.tracker:
        for hooks in (
            _waits,
            _graphs,
            _unseen,
            _works,
            _reads,
            _storages,
            _ipc,
            _threads,
            _processes,
            _outcomes,
        ):
            hooks.install()


def _turn_on(undo: contextlib.ExitStack) -> None:
    mode.turn_on()
    undo.callback(mode.turn_off)


@cache
def _await_imports() -> None:
    for name in ("safetensors.torch", "pytest", "unittest.case", _storages.COMPILED_CODE, _unseen.TRITON):
        if name not in sys.modules:
            when_imported(name, _install)
