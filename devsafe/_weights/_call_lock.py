"""Keeps the calls on one publisher or subscriber apart from each other, and from its closing."""

import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from devsafe._core._errors import DevsafeError
from devsafe._ipc import _system

Result = TypeVar("Result")


class CallLock:
    """`title` names the publisher or subscriber in errors."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._release: Callable[[], None] | None = (
            None  # set by `close`, which may have to leave it for later
        )
        self._reset()
        _system.after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        # A generator, since Python knows whether that is running. A flag could be left set by Ctrl-C.
        self._call: Generator[Any, None, None] | None = None

    def run(self, call: Callable[[], Result]) -> Result:
        with self._lock:
            self.require_open()
            if self._is_inside_call():
                raise DevsafeError(f"{self._title} was called from inside one of its own calls.")
            try:
                self._call = _calling(call)
                (result,) = self._call
                return result
            finally:
                self._call = None
                if self._release:
                    self._release()

    def _is_inside_call(self) -> bool:
        return self._call is not None and inspect.getgeneratorstate(self._call) == inspect.GEN_RUNNING

    def require_open(self) -> None:
        if self._release:
            raise DevsafeError(f"{self._title} is closed.")

    def close(self, release: Callable[[], None], interrupt: Callable[[], None] | None = None) -> None:
        """Refuse further calls, and `release` once the one under way has ended. It may be called again.

        `interrupt` makes that call end sooner.
        """
        self._release = release
        if interrupt:
            interrupt()
        with self._lock:
            # A signal handler gets here in the middle of its own thread's call, which will do the releasing.
            if not self._is_inside_call():
                release()


def _calling(call: Callable[[], Result]) -> Generator[Result, None, None]:
    yield call()
