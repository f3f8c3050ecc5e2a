"""Throwaway processes, for a check that may crash its own and for one that needs a second."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

_TIMEOUT_SECONDS = 120


class NoAnswer(Exception):
    """The process died, hung or raised."""


class Peer:
    """Another process, which calls module-level functions on request and keeps their module's state."""

    def __init__(self) -> None:
        context: Any = multiprocessing.get_context("spawn")
        if sys.platform == "linux":
            # Importing torch takes seconds, and starts no driver.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Tensors among the arguments and in the result travel as multiprocessing sends them."""
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(_TIMEOUT_SECONDS):
                self.kill()
                raise NoAnswer(f"no answer within {_TIMEOUT_SECONDS} s")
            succeeded, answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise NoAnswer(f"the process ended with status {self._process.exitcode}") from None
        if not succeeded:
            raise NoAnswer(answer)
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self.kill()


@contextlib.contextmanager
def peer() -> Iterator[Peer]:
    with contextlib.closing(Peer()) as other:
        yield other


def _serve(pipe: Any) -> None:
    os.dup2(2, 1)  # Drivers print, and the standard output may be meant for JSON.
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            pipe.poll(None)
            pipe.send(_answer(pipe))


def _answer(pipe: Any) -> tuple[bool, Any]:
    try:
        function, arguments = pipe.recv()  # Opening a tensor's handle can raise too.
        return True, function(*arguments)
    except EOFError:
        raise
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"
