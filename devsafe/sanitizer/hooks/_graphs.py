"""Hooks on CUDA graphs. A replay is one kernel on the current stream, with the accesses that were captured."""

from collections.abc import Callable
from typing import Any, cast

import torch

from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Memory, Tracker
from devsafe.sanitizer.hooks._waits import current_stream
from devsafe.sanitizer.report import _wording
from devsafe.sanitizer.report._sites import Place, here, is_inductors
from devsafe.sanitizer.rules._graphs import Graph

Call = Callable[[], Any]
_GRAPH = "_devsafe_graph"  # on torch's object: (the check's order, its Graph)
_CLASSES = (("cuda", "CUDAGraph"), ("npu", "NPUGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph"))


def install() -> None:
    for module, name in _CLASSES:
        kind = getattr(getattr(torch, module, None), name, None)
        wrap(kind, "capture_begin", _begin)
        wrap(kind, "capture_end", _end)
        wrap(kind, "replay", _replay)
        wrap(kind, "reset", _reset)


def _graph_of(tracker: Tracker, owner: object) -> Graph | None:
    order, graph = vars(owner).get(_GRAPH, (None, None))
    return graph if order is tracker.order else None


def _begin(tracker: Tracker, call: Call, self: object, *args: Any, **kwargs: Any) -> None:
    call()
    with tracker.lock:
        graph = Graph(current_stream(tracker), here())
        vars(self)[_GRAPH] = tracker.order, graph
        tracker.capturing.append(graph)


def _end(tracker: Tracker, call: Call, self: Any) -> None:
    with tracker.lock:
        graph = _graph_of(tracker, self)
        if graph in tracker.capturing:
            tracker.capturing.remove(graph)
    call()
    if graph:
        graph.share(tracker.pools.setdefault(tuple(self.pool()), graph.pool))


def _reset(tracker: Tracker, call: Call, self: object) -> None:
    call()
    vars(self).pop(_GRAPH, None)


def _replay(tracker: Tracker, call: Call, self: object) -> None:
    # Before the call, which may raise at what it finds in freed memory.
    with tracker.lock:
        graph, place = _graph_of(tracker, self), here()
        # Inductor frees its graphs' memory on purpose, and its compiled call has counted as a kernel already.
        if is_inductors(place):
            pass
        elif graph is None:
            current_stream(tracker)  # The replay counts as a use of its GPU.
            tracker.cannot_see("a CUDA graph that was captured before the check began", place)
        elif graph not in tracker.capturing:
            _launch(tracker, graph, place)
    call()


def _launch(tracker: Tracker, graph: Graph, place: Place) -> None:
    card = tracker.card(torch.device(graph.stream.device))
    assert card is not None
    work = tracker.stream(card).issue(place)
    for memory in cast(list[Memory], list(graph.stand_ins)):
        if not memory.freed:
            for part, write, _ in graph.uses(memory):
                tracker.access(work, None, memory, part, write)
        elif memory.pool and memory.pool() in (graph.pool, *graph.pool.joined):
            del graph.stand_ins[memory]  # an intermediate result, whose memory is the graph's for good
        elif not (memory.pool and memory.pool()):
            _, write, captured = next(graph.uses(memory))
            tracker.report(_wording.stale_graph(write, place, memory.freed, captured, graph.began))
