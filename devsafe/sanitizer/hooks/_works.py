"""Hooks on process groups, and on the Work and Future objects through which a collective is waited for."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from devsafe.sanitizer.hooks import _collectives, _private
from devsafe.sanitizer.hooks._operators import collective_kind
from devsafe.sanitizer.hooks._patches import paused, wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.report._sites import here, site
from devsafe.sanitizer.rules._ledger import Call as Entry
from devsafe.sanitizer.rules._order import Stream

Call = Callable[..., Any]


def install() -> None:
    if not dist.is_available():
        return
    for name in list(vars(dist.ProcessGroup)):
        if collective_kind(name):
            wrap(dist.ProcessGroup, name, _launch, pause=False)
    wrap(dist.ProcessGroup, _private.END_BATCH, _end_batch)
    wrap(dist.ProcessGroup, "shutdown", _shutdown)
    wrap(*_private.NEW_DEFAULT_GROUP, _new_default_group)
    wrap(dist.Work, "wait", _wait)
    wrap(dist.Work, "synchronize", _wait)
    wrap(dist.Work, "block_current_stream", _wait)
    wrap(dist.Work, "is_completed", _is_completed)
    wrap(dist.Work, "get_future", _get_future)
    wrap(_private.FUTURE, "wait", _wait_for_future)
    wrap(_private.FUTURE, "then", _then, pause=False)
    wrap(_private.FUTURE, "add_done_callback", _then, pause=False)
    wrap(*_private.COLLECT_FUTURES, _collect)


def _launch(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    outer, handle = _collectives.caller.handle, Stream()
    _collectives.caller.handle = handle
    try:
        work = call()
    finally:
        _collectives.caller.handle = outer
    if isinstance(work, dist.Work):
        tracker.groups.handles[work] = [handle]
    return work


def _end_batch(tracker: Tracker, call: Call, process_group: Any, *args: Any, **kwargs: Any) -> Any:
    """One Work stands for all the calls of a batch. If there is none, the backend has waited by itself."""
    work = call()
    with tracker.lock:
        group = tracker.groups.known(process_group)
        handles = [_snapshot(stream) for stream in group.streams.values()] if group else []
        if work is not None:
            tracker.groups.handles[work] = handles
        else:
            for handle in handles:
                _join(tracker, handle)
    return work


def _join(tracker: Tracker, handle: Stream, blocks_host: bool = False) -> None:
    """Waiting holds back the current stream of the collective's GPU. A backend on the host holds back the host."""
    if handle.device and not blocks_host:
        card = tracker.card(torch.device(handle.device))
        if card:
            tracker.stream(card).wait(handle.seen)
    else:
        tracker.host_wait(handle.seen)


def _handles(tracker: Tracker, work: object) -> list[Stream]:
    """Empty for a collective that C++ has started, which has counted as a blocking one."""
    return tracker.groups.handles.get(work, [])


def _snapshot(stream: Stream) -> Stream:
    handle = Stream(stream.device)
    handle.wait(stream.clock())
    return handle


def _wait(tracker: Tracker, call: Call, work: object, timeout: object = None) -> Any:
    result = call()
    blocks_host = bool(timeout) or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
    with tracker.lock:
        for handle in _handles(tracker, work):
            _join(tracker, handle, blocks_host)
    return result


def _is_completed(tracker: Tracker, call: Call, work: object) -> bool:
    if completed := call():
        with tracker.lock:
            for handle in _handles(tracker, work):
                tracker.host_wait(handle.seen)
    return completed


class _Promise:
    """What waiting for a Future stands for. A callback adds its own work when it has run."""

    def __init__(self, handles: list[Stream], parents: "tuple[_Promise, ...]" = (), for_ddp: bool = False):
        self.handles, self.parents = handles, parents
        self.for_ddp = for_ddp  # DDP waits for the futures of its hooks in C++, where nothing can be seen.

    def join(self, tracker: Tracker) -> None:
        for parent in self.parents:
            parent.join(tracker)
        for handle in self.handles:
            _join(tracker, handle)


def _get_future(tracker: Tracker, call: Call, work: object) -> Any:
    future = call()
    with tracker.lock:
        promise = tracker.groups.futures[future] = _Promise(
            _handles(tracker, work), (), _private.in_backward()
        )
        if promise.for_ddp:
            promise.join(tracker)
    return future


def _wait_for_future(tracker: Tracker, call: Call, future: object) -> Any:
    result = call()
    with tracker.lock:
        if promise := tracker.groups.futures.get(future):
            promise.join(tracker)
    return result


def _then(tracker: Tracker, call: Call, future: object, callback: Call) -> Any:
    promise = tracker.groups.futures.get(future)
    if promise is None:
        return call()
    outcome, given = _Promise([], (promise,), promise.for_ddp), here()

    def after_the_collective(done: object) -> Any:
        # torch runs it on a stream of its own, which has waited for the collective.
        with tracker.lock:
            tracker.groups.futures.setdefault(done, promise)
            promise.join(tracker)
        if promise.for_ddp:
            with tracker.lock:
                if tracker.known_cards():
                    tracker.cannot_see("a callback that runs after a collective of a backward pass", given)
            with paused():
                return callback(done)
        try:
            return callback(done)
        finally:
            with tracker.lock:
                outcome.handles += [_snapshot(tracker.stream(card)) for card in tracker.known_cards()]

    following = call.func(future, after_the_collective)  # type: ignore[attr-defined]
    if following is not None:
        tracker.groups.futures[following] = outcome
    return following


def _collect(tracker: Tracker, call: Call, futures: list[object]) -> Any:
    collected = call()
    known = tracker.groups.futures
    if promises := tuple(known[future] for future in futures if future in known):
        known[collected] = _Promise([], promises)
    return collected


def _new_default_group(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> None:
    call()
    with tracker.lock:
        tracker.ranks.change_group()


def _shutdown(tracker: Tracker, call: Call, process_group: Any) -> None:
    """A rank that leaves while another makes a collective has skipped it, unless an error is driving it out."""
    with tracker.lock:
        group = tracker.groups.known(process_group)
        for key, ledger in group.ledgers.items() if group and sys.exception() is None else ():
            if isinstance(key, str):
                tracker.groups.compare(key, ledger, Entry("destroy_process_group", site("", here())))
    call()
    with tracker.lock:
        for stream in group.streams.values() if group else ():
            tracker.host_wait(stream.clock())
