"""What a finished operator has allocated, read, written and waited for."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from devsafe.sanitizer.hooks._operators import Operator, indexing_waits, tensors_in
from devsafe.sanitizer.hooks._tracker import HOST, Memory, Tracker, region
from devsafe.sanitizer.report._sites import Place
from devsafe.sanitizer.rules._order import Access, Stream
from devsafe.sanitizer.rules._regions import span, whole


def apply(
    tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any, place: Place
) -> None:
    if operator.copies:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        targets, sources = (result, args[0]) if operator.allocates else args[:2]
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=False):
            _copy(tracker, source, target, operator.allocates, non_blocking, place)
        return
    if operator.bookkeeping:
        _keep_books(tracker, operator.name, args, place)
        return
    uses = [
        (tensor, write)
        for position, keyword, write in operator.touched
        for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(keyword))
    ]
    stream = kernel(tracker, uses, tensors_in(result) if operator.allocates else (), place, operator.fills)
    waits = operator.waits and kwargs.get("output_size") is None
    if stream and (waits or (operator.indexes and indexing_waits(operator, args))):
        tracker.host_wait(stream.clock())


def kernel(
    tracker: Tracker,
    uses: Iterable[tuple[Tensor, bool]],
    results: Sequence[Tensor],
    place: Place,
    fills: bool = True,
) -> Stream | None:
    """Record one piece of work, given each argument and whether it is written. Gives the stream that it went to."""
    card, stream = HOST, None
    known = [(tensor, memory, write) for tensor, write in uses if (memory := tracker.memory(tensor))]
    parents = [memory for _, memory, _ in known]
    for tensor in results:
        memory = _allocated(tracker, tensor, parents, place)
        if memory and fills:
            known.append((tensor, memory, True))
    for tensor, memory, write in known:
        if memory.card is HOST:
            tracker.host_access(tensor, memory, write, place)
            continue
        if stream is None or memory.card is not card:
            card, stream = memory.card, tracker.stream(memory.card)
            stream.tick += 1
        tracker.stream_access(stream, tensor, memory, write, place)
    return stream


def _allocated(tracker: Tracker, tensor: Tensor, parents: list[Memory], place: Place) -> Memory | None:
    """The memory of an operator's result, unless the operator has only handed back an old one."""
    memory = tracker.memory(tensor, place)
    if memory is None or memory.created is not place or memory.home:
        return None
    if parent := next((parent for parent in parents if parent.card is memory.card), None):
        memory.origin = parent.origin or place
    else:  # Results follow their inputs, so only the first tensor on a wrong card is to blame.
        _check_card(tracker, tensor, memory, place)
    tracker.allocate(memory, place)
    if memory.home:
        tracker.allow_jottings(tensor, memory, memory.home)
    return memory


def _check_card(tracker: Tracker, tensor: Tensor, memory: Memory, place: Place) -> None:
    if memory.card is not HOST and tensor.numel():
        tracker.ranks.use(memory.card.number, "allocated", place)


def _keep_books(tracker: Tracker, name: str, args: Any, place: Place) -> None:
    if name == "record_stream":
        record_stream(tracker, *args)
    elif name == "set_":
        # Unpickling allocates a bare storage, which first shows when a tensor is pointed at it.
        memory = tracker.memory(args[0], place)
        if memory and memory.created is place:
            _check_card(tracker, args[0], memory, place)


def record_stream(tracker: Tracker, tensor: Tensor, stream: torch.Stream) -> None:
    if memory := tracker.memory(tensor):
        memory.recorded.add(tracker.order.stream(memory.card.name, stream.stream_id))


def resized(tracker: Tracker, storage: torch.UntypedStorage, nbytes_before: int, place: Place) -> None:
    """The storage has taken new memory, copied into it what fits, and freed the old."""
    old = tracker.memory_of(storage)
    if old is None or old.card is HOST:
        return
    new = tracker.replace(storage, old.card, place)  # `old` is freed when this function ends.
    if storage.nbytes():
        tracker.allocate(new, place)
    else:
        new.emptied = place
    if new.home and (kept := min(nbytes_before, storage.nbytes())):
        new.home.tick += 1
        tracker.order.stream_check(new.home, old, whole(kept), False, place)
        tracker.order.stream_access(new.home, new, whole(kept), True, place)


def _copy(
    tracker: Tracker, source: Tensor, target: Tensor, fresh: bool, non_blocking: bool, place: Place
) -> None:
    origin = tracker.memory(source)
    if fresh:
        _allocated(tracker, target, [origin] if origin else [], place)
    destination = tracker.memory(target)
    if not origin or not destination or not target.numel() or target.is_nested:
        return
    if origin.card is destination.card:
        kernel(tracker, [(source, False), (target, True)], (), place)
        return
    if origin.card is HOST:
        stream, far = tracker.stream(destination.card), None
    else:
        stream = tracker.stream(origin.card)
        far = None if destination.card is HOST else tracker.stream(destination.card)
    # torch runs a copy between cards on the source's current stream, and orders the target's around it.
    if far:
        stream.wait(far.clock())
    stream.tick += 1
    if origin.card is HOST:
        _read_for_upload(tracker, stream, source, origin, non_blocking and _is_direct(source, target), place)
    else:
        tracker.stream_access(stream, source, origin, False, place)
    tracker.stream_access(stream, target, destination, True, place)
    if far:
        far.wait(stream.clock())
        return
    if destination.card is HOST:
        tracker.arrays.forget(destination)
        non_blocking = non_blocking and (fresh or _is_direct(target, source))
    if not non_blocking:
        tracker.host_wait(stream.clock())


def _is_direct(host: Tensor, on_card: Tensor) -> bool:
    """Whatever non_blocking says, the host takes part in a copy of memory that has gaps or is pageable."""
    return span(region(host)) is not None and (on_card.is_mps or host.is_pinned())


def _read_for_upload(
    tracker: Tracker, stream: Stream, source: Tensor, memory: Memory, late: bool, place: Place
) -> None:
    bytes_read = region(source)
    if late:
        tracker.stream_access(stream, source, memory, False, place)
        copy = Access(stream, False, stream.tick, place)
        tracker.arrays.watch(source.untyped_storage(), memory, bytes_read, copy)
    elif span(bytes_read) is None:  # The host packs it first.
        tracker.host_access(source, memory, False, place)
    else:  # The driver has taken the bytes by the time that the call returns.
        tracker.order.stream_check(stream, memory, bytes_read, False, place)
