"""How autograd orders the streams of a backward pass, with events that Python cannot see.

Each node runs on the stream that its forward ran on, after the nodes before it. A stream that a hook or a custom
function selects by itself gets no such help. Nothing here looks at torch.
"""

import threading
from collections.abc import Iterable

from devsafe.sanitizer.rules._order import Stream


class Backward:
    def __init__(self) -> None:
        self._latest: dict[str, Stream] = {}  # for each GPU, where autograd last ran a node
        # By thread and GPU: selected by the program's own code.
        self._chosen: dict[tuple[int, str], Stream] = {}

    def join(self, callers: Iterable[Stream]) -> None:
        """A pass starts after the caller's current streams, and they go on after it."""
        for stream in callers:
            self._chosen.pop((threading.get_ident(), stream.device), None)
            self._move_to(stream)

    def notice(self, current: Stream) -> None:
        """If the current stream has changed and the program did not change it, autograd did."""
        key = (threading.get_ident(), current.device)
        if self._chosen.get(key) is not current:
            self._chosen.pop(key, None)
            self._move_to(current)

    def choose(self, stream: Stream) -> None:
        key = (threading.get_ident(), stream.device)
        if self.runs_on(stream):
            self._chosen.pop(key, None)
        else:
            self._chosen[key] = stream

    def runs_on(self, stream: Stream) -> bool:
        return self._latest.get(stream.device) is stream

    def _move_to(self, stream: Stream) -> None:
        before = self._latest.get(stream.device, stream)
        if before is not stream:
            stream.wait(before.clock())
        self._latest[stream.device] = stream
