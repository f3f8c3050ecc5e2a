"""Carries the dispatch mode, which torch keeps for each thread, into new threads."""

import sys
import threading
from collections.abc import Callable

from devsafe.sanitizer.hooks import _outcomes
from devsafe.sanitizer.hooks._dispatch import mode
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import blame, here


def install() -> None:
    wrap(threading.Thread, "start", _start)
    # Ray runs a threaded actor on threads made in C++. Each task begins with this call.
    ray_functions = getattr(sys.modules.get("ray._private.function_manager"), "FunctionActorManager", None)
    wrap(ray_functions, "get_execution_info", _begin_task, pause=False)


def _begin_task(tracker: Tracker, call: Callable[[], object], *args: object, **kwargs: object) -> object:
    tracker.ranks.forget()  # Each task has its own assignment.
    if not mode.is_on():
        mode.turn_on()
    return call()


def _start(tracker: Tracker, call: Callable[[], None], thread: threading.Thread) -> None:
    run = thread.run

    def watched_run() -> None:
        vars(thread).pop("run", None)
        mode.turn_on()
        try:
            run()
        except Exception as error:
            _outcomes.show(error)
            raise
        finally:
            mode.turn_off()

    blame(thread, here())
    vars(thread)["run"] = watched_run
    call()
