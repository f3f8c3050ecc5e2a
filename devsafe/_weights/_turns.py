"""Keeps the calls on one publisher or subscriber apart from each other, and from its closing."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar

from devsafe._core._errors import DevsafeError
from devsafe._ipc import _system

End = TypeVar("End")
Result = TypeVar("Result")


class Turns(Generic[End]):
    """Lends `end`, a channel's reader or writer, to one call at a time. `title` names its user in errors."""

    def __init__(self, end: End, close: Callable[[End], object], title: str) -> None:
        self._end: End | None = end
        self._close, self._title = close, title
        self._lock = threading.RLock()
        self._busy = self._closed = False
        _system.after_fork(self._forget_other_threads)

    def take(self, call: Callable[[End], Result]) -> Result:
        with self._lock:
            self.require_open()
            if self._is_reentered():
                raise DevsafeError(f"{self._title} was called from inside one of its own calls.")
            try:
                self._busy = True
                assert self._end is not None
                return call(self._end)
            finally:
                self._finish_turn()

    def _finish_turn(self) -> None:
        self._busy = False
        if self._closed and self._end is not None:
            end, self._end = self._end, None
            self._close(end)

    def _is_reentered(self) -> bool:
        """Whether this thread is in a call already. The flag alone could be left over from a Ctrl-C."""
        if not self._busy:
            return False
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
        return any(frame.f_code is Turns.take.__code__ and frame.f_locals["self"] is self for frame in frames)

    def require_open(self) -> None:
        if self._closed:
            raise DevsafeError(f"{self._title} is closed.")

    def close(self, interrupt: Callable[[End], None] | None = None) -> None:
        """Close once the call that is under way has ended. `interrupt` can make it end sooner."""
        self._closed = True
        if interrupt and (end := self._end):
            interrupt(end)
        with self._lock:
            # A signal handler gets here in the middle of its own thread's call, which will do the closing.
            if not self._is_reentered():
                self._finish_turn()

    def _forget_other_threads(self) -> None:
        self._lock, self._busy = threading.RLock(), False
