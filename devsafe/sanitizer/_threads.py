"""Carries the dispatch mode, which torch keeps for each thread, into new threads."""

import threading
from collections.abc import Callable

from devsafe.sanitizer._hooks import mode, wrap
from devsafe.sanitizer._sites import blame, here
from devsafe.sanitizer._tracker import Tracker


def install() -> None:
    wrap(threading.Thread, "start", _start)


def _start(tracker: Tracker, call: Callable[[], None], thread: threading.Thread) -> None:
    run = thread.run

    def watched_run() -> None:
        vars(thread).pop("run", None)
        mode.turn_on()
        try:
            run()
        finally:
            mode.turn_off()

    blame(thread, here())
    vars(thread)["run"] = watched_run
    call()
