"""Hooks on all that orders work: events, streams, devices and backward passes."""

from collections.abc import Callable
from typing import Any

import torch

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._operators import tensors_in
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import HOST, Tracker
from devsafe.sanitizer.report._sites import backward_calls, here
from devsafe.sanitizer.rules._backward import Backward
from devsafe.sanitizer.rules._order import Clock, Stream

Call = Callable[[], Any]


def install() -> None:
    """Safe to repeat: a backend may be registered after the check has begun."""
    _wrap_classes(torch.Stream, torch.Event)
    wrap(*_private.SYNCHRONIZE, _synchronize)
    wrap(*_private.BACKWARD, _backward, pause=False)
    wrap(torch.accelerator, "set_device_index", _set_device)
    for function in _private.SET_STREAM:
        wrap(*function, _switch_stream)
    _wrap_scope(torch.Stream)
    for name in ("empty_cache", "mem_get_info", "ipc_collect"):
        wrap(torch.cuda, name, _may_make_context)
    if accelerator := torch.accelerator.current_accelerator():
        backend = getattr(torch, accelerator.type, None)
        _wrap_classes(getattr(backend, "Stream", None), getattr(backend, "Event", None))
        wrap(backend, "synchronize", _synchronize)
        wrap(*_private.CUDA_SYNCHRONIZE, _synchronize)  # Reached by `from torch.cuda import synchronize`.
        wrap(backend, "set_device", _set_device)
        wrap(backend, "set_stream", _switch_stream)
        _wrap_scope(getattr(backend, "StreamContext", None))


def _wrap_scope(scope: type | None) -> None:
    wrap(scope, "__enter__", _switch_stream)
    wrap(scope, "__exit__", _switch_stream)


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
    wrap(event, "ipc_handle", _share_event)
    wrap(event, "from_ipc_handle", _open_event)


def _device(device: Any = None) -> torch.device:
    kind = (torch.accelerator.current_accelerator() or torch.device("cpu")).type
    device = getattr(device, "idx", device)  # torch.cuda.device(n) is accepted too.
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.device(
        kind, torch.accelerator.current_device_index() if index is None or index < 0 else index
    )


def current_stream(tracker: Tracker) -> Stream:
    card = tracker.card(_device())
    return tracker.stream(card) if card and card is not HOST else tracker.order.stream("cpu", 0)


def _stream(tracker: Tracker, stream: Any = None) -> Stream:
    if stream is None:
        return current_stream(tracker)
    if tracker.backward and (card := tracker.card(stream.device)) and card is not HOST:
        tracker.stream(card)  # Autograd may have moved to another stream since the last operator.
    return tracker.order.stream(str(stream.device), stream.stream_id)


def _state(tracker: Tracker, event: object) -> dict[str, Any]:
    """Where an event's clock is kept. Native events take neither attributes nor safe weak references."""
    return vars(event) if hasattr(event, "__dict__") else tracker.events.setdefault(id(event), {})


def _mark(tracker: Tracker, event: object) -> tuple[Clock, Stream | None]:
    """What the event stands for, and the stream on which it was recorded."""
    owner, clock, stream = _state(tracker, event).get("_devsafe_mark", (None, {}, None))
    return (clock, stream) if owner is tracker.order else ({}, None)


def _host_wait(tracker: Tracker, result: object, clock: Clock, flaw: str) -> Any:
    if result is not False:  # A query that answers True is as good as a wait.
        with tracker.lock:
            tracker.host_wait(clock)
            tracker.order.remember_wait(flaw, here())
    return result


def _synchronize(tracker: Tracker, call: Call, device: Any = None) -> Any:
    result = _may_make_context(tracker, call)  # First, so that torch's own error meets a bad device.
    name = str(_device(device))
    with tracker.lock:
        clock = tracker.order.device_clock(name)
    return _host_wait(tracker, result, clock, f"covers only {name}")


def _host_waits_for_stream(tracker: Tracker, call: Call, self: Any) -> Any:
    with tracker.lock:
        stream = _stream(tracker, self)
        clock = stream.clock()
    return _host_wait(tracker, _may_make_context(tracker, call), clock, f"covers only {stream.name}")


def _host_waits_for_event(tracker: Tracker, call: Call, self: object) -> Any:
    clock, stream = _mark(tracker, self)
    flaw = "is for an event that was never recorded"
    if stream:
        flaw = f"is for an event that covers only what {stream.name} had been given when it was recorded"
    return _host_wait(tracker, _may_make_context(tracker, call), clock, flaw)


def _note_record(tracker: Tracker, event: object, stream: Any) -> None:
    with tracker.lock:
        on = _stream(tracker, stream)
        _state(tracker, event)["_devsafe_mark"] = (tracker.order, on.clock(), on)
        if _state(tracker, event).get("_devsafe_shared"):
            tracker.shared.hand_over(on.clock())


def _record(tracker: Tracker, call: Call, self: object, stream: Any = None) -> None:
    _may_make_context(tracker, call)
    _note_record(tracker, self, stream)


def _record_event(tracker: Tracker, call: Call, self: Any, event: object = None) -> object:
    recorded = call()
    _note_record(tracker, recorded, self)
    return recorded


def _stream_waits(tracker: Tracker, stream: Any, clock: Clock, awaited: Stream | None) -> None:
    with tracker.lock:
        waiter, place = _stream(tracker, stream), here()
        waiter.wait(clock)
        if awaited:
            waiter.waits[awaited] = waiter.tick, place
        tracker.order.remember_wait("holds back a stream, not the host", place)


def _event_wait(tracker: Tracker, call: Call, self: object, stream: Any = None) -> None:
    call()
    _stream_waits(tracker, stream, *_mark(tracker, self))


def _wait_event(tracker: Tracker, call: Call, self: Any, event: object) -> None:
    _event_wait(tracker, call, event, self)


def _wait_stream(tracker: Tracker, call: Call, self: Any, stream: Any) -> None:
    call()
    with tracker.lock:
        awaited = _stream(tracker, stream)
        _stream_waits(tracker, self, awaited.clock(), awaited)


def _set_device(tracker: Tracker, call: Call, device: Any) -> None:
    call()
    with tracker.lock:
        tracker.ranks.select(_device(device).index)
        current_stream(tracker)  # Selecting a GPU counts as using one.


def _switch_stream(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    """Inside a backward pass, a stream that the program selects must be told from one that autograd does."""
    backward = tracker.backward
    if backward is None or not _private.in_backward():
        return call()
    with tracker.lock:
        for card in tracker.known_cards():
            tracker.stream(card)
    result = call()
    with tracker.lock:
        for card in tracker.known_cards():
            backward.choose(tracker.order.stream(card.name, _private.current_stream(card.number).stream_id))
    return result


def _backward(tracker: Tracker, call: Call, outputs: object, *args: Any, **kwargs: Any) -> Any:
    with tracker.lock, _private.no_torch_function():
        for memory in map(tracker.memory, tensors_in(args[0] if args else kwargs.get("grad_tensors"))):
            if memory:
                memory.is_gradient = True
        callers = [tracker.stream(card) for card in tracker.known_cards()]
        backward = tracker.backward = tracker.backward or Backward()
        backward.join(callers)
        backward_calls.append(place := here())
    try:
        return call()
    finally:
        with tracker.lock:
            backward.join(callers)
            backward_calls.remove(place)
            if len(backward_calls) == 1:
                tracker.backward = None


def _may_make_context(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    """A CUDA context takes hundreds of MiB of a GPU, though no tensor is there."""
    before = _cards_with_contexts()
    result = call()
    for index in _cards_with_contexts() - before:
        with tracker.lock:
            tracker.ranks.use(index, "made a CUDA context", here())
    return result


def _cards_with_contexts() -> set[int]:
    if not torch.cuda.is_initialized():
        return set()
    return set(filter(_private.has_context, range(torch.cuda.device_count())))


def _share_event(tracker: Tracker, call: Call, self: object) -> Any:
    handle = call()
    with tracker.lock:
        _state(tracker, self)["_devsafe_shared"] = True
        tracker.shared.hand_over(_mark(tracker, self)[0])
    return handle


def _open_event(tracker: Tracker, call: Call, *args: Any, **kwargs: Any) -> Any:
    event = call()
    _state(tracker, event)["_devsafe_shared"] = True
    return event
