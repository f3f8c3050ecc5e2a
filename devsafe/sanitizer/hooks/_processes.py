"""Carries what a child process needs to name its parent's lines: where it was started, or forked."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _outcomes, _patches
from devsafe.sanitizer.hooks._groups import Groups
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._ranks import Ranks
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report import _sites
from devsafe.sanitizer.report._findings import Site
from devsafe.sanitizer.rules._shared import Shared


def install() -> None:
    wrap(multiprocessing.process.BaseProcess, "start", _start, pause=False)
    _sites.process_start = _started_at


def _key(process: Any) -> object:
    """A child is given these two before anything is unpickled in it."""
    return "started", process.name, bytes(process.authkey)


def _start(tracker: Tracker, call: Callable[[], None], process: Any) -> None:
    with tracker.lock:
        tracker.journal.note(_key(process), _sites.site("started", _sites.here()))
    call()


def _started_at() -> Site | None:
    note = _patches.tracker and _patches.tracker.journal.find(_key(multiprocessing.current_process()))
    return note["site"] if note else None


def _after_fork() -> None:
    tracker = _patches.tracker
    if tracker is None:
        return
    tracker.lock = threading.RLock()
    tracker.forked = _sites.here()
    tracker.asserted = []  # The parent's blocks never end here.
    tracker.shared, tracker.ranks = Shared(tracker.report), Ranks(tracker.report)
    tracker.groups = Groups(tracker.order, tracker.report)
    tracker.report_to(tracker.journal)
    tracker.journal.enrol()
    # Every use of a GPU comes here first. Elsewhere that would cost time for nothing.
    for backend in ("cuda", "xpu", "npu"):
        wrap(getattr(torch, backend, None), "_lazy_init", _outcomes.watch)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
