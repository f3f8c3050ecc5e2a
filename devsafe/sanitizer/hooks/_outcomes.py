"""Hooks on where torch's errors arise outside any operator, and on what becomes of them: shown, or asserted."""

import atexit
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _errors, _patches, _private
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import here, site

Call = Callable[[], Any]
# The context managers behind pytest.raises, in new and old releases, and behind unittest's assertRaises.
_ASSERTIONS = (
    ("_pytest.raises", "RaisesExc"),
    ("_pytest.python_api", "RaisesContext"),
    ("unittest.case", "_AssertRaisesContext"),
)


def install() -> None:
    wrap(torch.Generator, "set_state", watch)
    wrap(torch.serialization, "default_restore_location", watch_unpaused, pause=False)
    wrap(torch.serialization, "location_tag", _pickled)
    wrap(*_private.CUDA_INIT, _start_runtime)
    # All that prints or logs an error in Python goes through this, and so do the workers of pools and loaders.
    wrap(traceback.TracebackException, "__init__", _formatted)
    for module, name in _ASSERTIONS:
        context = getattr(sys.modules.get(module), name, None)
        wrap(context, "__enter__", _begin_assertion)
        wrap(context, "__exit__", _end_assertion)


def watch(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    """Every wrapper explains an error that passes through it."""
    return call()


def watch_unpaused(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    try:
        return call()
    except RuntimeError as error:
        with _patches.paused():
            _errors.raised(tracker, error, [])
        raise


def show(error: BaseException | None) -> None:
    if _patches.tracker:
        with _patches.paused():
            _errors.shown(_patches.tracker, error)


@atexit.register
def _show_last_error() -> None:
    show(getattr(sys, "last_value", None))


def _pickled(tracker: Tracker, call: Call, storage: Any) -> str:
    tag = call()
    if tag not in ("cpu", "meta"):
        with tracker.lock:
            where = site(f"a tensor on {tag} was last pickled", here())
            if where != tracker.pickled:
                tracker.pickled = where
                tracker.journal.note("pickled from a card", where)
    return tag


def _start_runtime(tracker: Tracker, call: Call) -> None:
    call()
    tracker.started_runtime = tracker.started_runtime or here()


def _formatted(tracker: Tracker, call: Call, self: object, *args: Any, **kwargs: Any) -> None:
    call()
    error = args[1] if len(args) > 1 else kwargs.get("exc_value")
    if isinstance(error, BaseException):
        _errors.shown(tracker, error)


def _begin_assertion(tracker: Tracker, call: Call, context: object) -> Any:
    result = call()
    tracker.asserted.append([])
    return result


def _end_assertion(
    tracker: Tracker, call: Call, context: object, kind: object, error: Any, *rest: Any
) -> Any:
    __tracebackhide__ = True
    held = tracker.asserted.pop() if tracker.asserted else []
    expected = False
    try:
        expected = call()
        return expected
    finally:
        with tracker.lock:
            if expected and tracker.journal.settings.keeps_asserted:
                _errors.shown(tracker, error)
            elif expected:
                _errors.excuse(error)
            else:
                for finding in held:
                    tracker.report(finding)
