"""Hooks on all that orders work: events, streams, devices, collectives and backward passes."""

from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer import _private
from devsafe.sanitizer._hooks import wrap
from devsafe.sanitizer._order import Clock, Stream
from devsafe.sanitizer._sites import backward_calls, here
from devsafe.sanitizer._tracker import HOST, Tracker

Call = Callable[[], Any]


def install() -> None:
    """Safe to repeat: a backend may be registered after the check has begun."""
    _wrap_classes(torch.Stream, torch.Event)
    wrap(*_private.SYNCHRONIZE, _synchronize)
    wrap(*_private.BACKWARD, _backward, pause=False)
    wrap(torch.accelerator, "set_device_index", _set_device)
    wrap(getattr(torch.distributed, "Work", None), "wait", _collective_wait, pause=False)
    if accelerator := torch.accelerator.current_accelerator():
        backend = getattr(torch, accelerator.type, None)
        _wrap_classes(getattr(backend, "Stream", None), getattr(backend, "Event", None))
        wrap(backend, "synchronize", _synchronize)
        wrap(*_private.CUDA_SYNCHRONIZE, _synchronize)  # Reached by `from torch.cuda import synchronize`.
        wrap(backend, "set_device", _set_device)
        wrap(getattr(backend, "CUDAGraph", None), "capture_end", _capture_end)


def _wrap_classes(stream: type | None, event: type | None) -> None:
    wrap(stream, "synchronize", _host_waits_for_stream)
    wrap(stream, "query", _host_waits_for_stream)
    wrap(stream, "wait_event", _wait_event)
    wrap(stream, "wait_stream", _wait_stream)
    wrap(stream, "record_event", _record_event)
    wrap(event, "synchronize", _host_waits_for_event)
    wrap(event, "query", _host_waits_for_event)
    wrap(event, "record", _record)
    wrap(event, "wait", _event_wait)


def _device(device: Any = None) -> torch.device:
    kind = (torch.accelerator.current_accelerator() or torch.device("cpu")).type
    device = getattr(device, "idx", device)  # torch.cuda.device(n) is accepted too.
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.device(
        kind, torch.accelerator.current_device_index() if index is None or index < 0 else index
    )


def _stream(tracker: Tracker, stream: Any = None) -> Stream:
    if stream is None:
        return tracker.stream(tracker.card(_device()) or HOST)
    return tracker.order.stream(str(stream.device), stream.stream_id)


def _state(tracker: Tracker, event: object) -> dict[str, Any]:
    """Where an event's clock is kept. Native events take neither attributes nor safe weak references."""
    return vars(event) if hasattr(event, "__dict__") else tracker.events.setdefault(id(event), {})


def _mark(tracker: Tracker, event: object) -> tuple[Clock, str]:
    owner, clock, where = _state(tracker, event).get("_devsafe_mark", (None, {}, ""))
    return (clock, where) if owner is tracker.order else ({}, "was never recorded")


def _host_wait(tracker: Tracker, call: Call, clock: Clock, covers: str) -> Any:
    result = call()
    if result is not False:  # A query that answers True is as good as a wait.
        with tracker.lock:
            tracker.host_wait(clock)
            tracker.order.remember_wait(covers, here())
    return result


def _synchronize(tracker: Tracker, call: Call, device: Any = None) -> Any:
    result = call()  # First, so that torch's own error meets a bad device.
    name = str(_device(device))
    with tracker.lock:
        clock = tracker.order.device_clock(name)
    return _host_wait(tracker, lambda: result, clock, f"covers only {name}")


def _host_waits_for_stream(tracker: Tracker, call: Call, self: Any) -> Any:
    with tracker.lock:
        stream = _stream(tracker, self)
        clock = stream.clock()
    return _host_wait(tracker, call, clock, f"covers only {stream.name}")


def _host_waits_for_event(tracker: Tracker, call: Call, self: object) -> Any:
    clock, where = _mark(tracker, self)
    return _host_wait(tracker, call, clock, f"is for an event that {where}")


def _note_record(tracker: Tracker, event: object, stream: Any) -> None:
    with tracker.lock:
        on = _stream(tracker, stream)
        where = f"covers only what {on.name} had been given when it was recorded"
        _state(tracker, event)["_devsafe_mark"] = (tracker.order, on.clock(), where)


def _record(tracker: Tracker, call: Call, self: object, stream: Any = None) -> None:
    call()
    _note_record(tracker, self, stream)


def _record_event(tracker: Tracker, call: Call, self: Any, event: object = None) -> object:
    recorded = call()
    _note_record(tracker, recorded, self)
    return recorded


def _stream_waits(tracker: Tracker, stream: Any, clock: Clock) -> None:
    with tracker.lock:
        _stream(tracker, stream).wait(clock)
        tracker.order.remember_wait("holds back a stream, not the host", here())


def _event_wait(tracker: Tracker, call: Call, self: object, stream: Any = None) -> None:
    call()
    _stream_waits(tracker, stream, _mark(tracker, self)[0])


def _wait_event(tracker: Tracker, call: Call, self: Any, event: object) -> None:
    _event_wait(tracker, call, event, self)


def _wait_stream(tracker: Tracker, call: Call, self: Any, stream: Any) -> None:
    call()
    with tracker.lock:
        _stream_waits(tracker, self, _stream(tracker, stream).clock())


def _collective_wait(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    """A handle does not say which collective it is for, so it stands for all of them so far."""
    result = call()
    with tracker.lock:
        if tracker.collectives.seen:
            _stream(tracker).wait(tracker.collectives.seen)
    return result


def _capture_end(tracker: Tracker, call: Call, self: object) -> None:
    """Captured work does not run on the stream that captured it."""
    call()
    with tracker.lock:
        tracker.host_wait(_stream(tracker).clock())


def _set_device(tracker: Tracker, call: Call, device: Any) -> None:
    call()
    tracker.ranks.select(_device(device).index)


def _backward(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    """A backward pass starts after the caller's current streams, and they go on after it."""
    with tracker.lock:
        callers = [tracker.stream(card) for card in tracker.cards.values() if card and card is not HOST]
        tracker.backward = tracker.backward or Stream("", "")
        backward_calls.append(place := here())
        for stream in callers:
            tracker.backward.wait(stream.clock())
    try:
        return call()
    finally:
        with tracker.lock:
            for stream in callers:
                stream.wait(tracker.backward.clock())
            backward_calls.remove(place)
            if len(backward_calls) == 1:
                tracker.backward = None
