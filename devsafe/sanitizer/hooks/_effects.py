"""What an operator has allocated, read, written and waited for."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._operators import Operator, indexing_waits, is_dense, tensors_in, uses_of
from devsafe.sanitizer.hooks._tracker import HOST, MEMORY, UNSEEN_READS, Memory, Tracker, region
from devsafe.sanitizer.report._sites import Place
from devsafe.sanitizer.rules._order import Access, Part, Stream, Work
from devsafe.sanitizer.rules._regions import span, whole

Use = tuple[Tensor, bool]  # and whether it is written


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
    results = tensors_in(result) if operator.allocates else ()
    stream = kernel(tracker, uses_of(operator, args, kwargs), results, place, operator.fills)
    waits = operator.waits and kwargs.get("output_size") is None
    if stream and (waits or (operator.indexes and indexing_waits(operator, args))):
        tracker.host_wait(stream.clock())


def attempted(tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any], place: Place) -> None:
    """An operator has raised, perhaps at values that had not arrived. It leaves no work behind."""
    # These do not look at values themselves.
    if operator.copies or operator.collective or operator.composite:
        return
    for tensor, write in uses_of(operator, args, kwargs):
        memory = tracker.memory(tensor) if is_dense(tensor) else None
        if memory and memory.card is HOST:
            tracker.order.host_check(memory, region(tensor), write, place)
        elif memory and not tracker.capturing:
            tracker.order.stream_check(tracker.stream(memory.card), memory, region(tensor), write, place)


def kernel(
    tracker: Tracker, uses: Sequence[Use], results: Sequence[Tensor], place: Place, fills: bool = True
) -> Stream | None:
    """Record one piece of work. Gives the stream that it went to. Most of the sanitizer's time is spent here."""
    card, work, parent = HOST, None, None
    for tensor, write in uses:
        try:
            storage = tensor.untyped_storage()
            memory = storage.__dict__.get(MEMORY)
            if memory is None or memory.order is not tracker.order:
                memory = tracker.memory_of(storage)
                if memory is None:
                    continue
            size = tensor.nbytes
            # An expanded tensor may be as large as its storage without covering it.
            covers = size and size == storage.nbytes() and (write or 0 not in tensor.stride())
            part = None if covers else region(tensor)
        except RuntimeError:
            _opaque(tracker, tensor, place)
            continue
        if memory.card is HOST:
            parent = parent or memory
            tracker.host_access(memory, part, write, place)
            continue
        if work is None or memory.card is not card:
            card, work, parent = memory.card, tracker.stream(memory.card).issue(place), memory
        if memory.sole_user is work[0] and not tracker.capturing:
            memory.record(work, part, write)
        else:
            tracker.access(work, storage, memory, part, write)
    for tensor in results:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:
            _opaque(tracker, tensor, place)
            continue
        if work and not storage.__dict__ and tensor.get_device() == card.number:  # spares making a device
            memory = tracker.adopt(storage, card, place)
        else:
            memory = tracker.memory_of(storage, place)
            if memory is None or memory.created is not place or memory.origin:
                continue  # The operator has handed back an old tensor.
        if parent and parent.card is memory.card:
            memory.origin = parent.origin or place
        else:  # Results follow their inputs, so only the first tensor on a wrong GPU is to blame.
            memory.origin = place
            _check_card(tracker, tensor, memory, place)
        if memory.card is HOST:
            if tracker.capturing:  # torch gives a graph a pool of pinned memory too.
                memory.pool = weakref.ref(tracker.capturing[-1].pool)
            continue
        if work is None or memory.card is not card:
            card, work = memory.card, tracker.stream(memory.card).issue(place)
        tracker.allocate(memory, work[0], place)
        if fills and tracker.capturing:
            tracker.access(work, storage, memory, None, True)
        elif fills:  # Nothing else can have used it yet.
            memory.record(work, None, True)
            memory.sole_user = work[0]
    return work[0] if work else None


def _opaque(tracker: Tracker, tensor: Tensor, place: Place) -> None:
    if not _private.is_fake(tensor) and tracker.card(tensor.device) not in (HOST, None):
        tracker.cannot_see("an operator on a sparse or nested tensor", place)


def touch(tracker: Tracker, work: Work, tensor: Tensor, memory: Memory, write: bool) -> None:
    """The work uses the tensor, which may be on the host."""
    tracker.access(work, tensor.untyped_storage(), memory, region(tensor), write)


def read(tracker: Tracker, tensor: Tensor, place: Place) -> None:
    """The host takes the tensor's values without an operator."""
    if is_dense(tensor) and tensor.numel() and (stream := kernel(tracker, [(tensor, False)], (), place)):
        tracker.host_wait(stream.clock())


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
        memory.recorded |= {tracker.order.stream(memory.card.name, stream.stream_id)}


def resized(tracker: Tracker, storage: torch.UntypedStorage, nbytes_before: int, place: Place) -> None:
    """The storage has taken new memory, copied into it what fits, and freed the old."""
    old = tracker.memory_of(storage)
    if old is None or old.card is HOST:
        return
    watch = tracker.forget(storage)
    new = tracker.adopt(storage, old.card, place)
    if storage.nbytes():
        tracker.allocate(new, tracker.stream(new.card), place)
    else:
        new.emptied = place
    if new.home and (kept := min(nbytes_before, storage.nbytes())):
        tracker.order.stream_check(new.home, old, whole(kept), False, place)
        tracker.access(new.home.issue(place), storage, new, whole(kept), True)
    del watch  # The old memory is freed only once the new has been taken.


def _copy(
    tracker: Tracker, source: Tensor, target: Tensor, fresh: bool, non_blocking: bool, place: Place
) -> None:
    if source.device == target.device:
        if fresh:
            kernel(tracker, [(source, False)], [target], place)
        elif not _is_same_view(source, target):  # torch launches nothing for that.
            kernel(tracker, [(source, False), (target, True)], (), place)
        return
    if fresh:
        kernel(tracker, (), [target], place, fills=False)
    if not (is_dense(source) and is_dense(target)):
        kernel(tracker, [(source, False), (target, True)], (), place)
        return
    origin, destination = tracker.memory(source), tracker.memory(target)
    if not origin or not destination or not target.numel():
        return
    if origin.card is HOST:
        stream, far = tracker.stream(destination.card), None
    else:
        stream = tracker.stream(origin.card)
        far = None if destination.card is HOST else tracker.stream(destination.card)
    # torch runs a copy between GPUs on the source's current stream, and orders the target's around it.
    if far:
        stream.wait(far.clock())
    work = stream.issue(place)
    if origin.card is HOST:
        _read_for_upload(tracker, work, source, origin, non_blocking and _is_direct(source, target))
    else:
        touch(tracker, work, source, origin, False)
    touch(tracker, work, target, destination, True)
    if far:
        far.wait(stream.clock())
        return
    if destination.card is HOST:
        non_blocking = non_blocking and (fresh or _is_direct(target, source))
        tracker.checksums.forget(destination)
        for array in (destination.plain_array, destination.unread_view) if non_blocking else ():
            if array and array.alive() is not None:
                tracker.cannot_see(UNSEEN_READS, array.taken)
    if not non_blocking:
        tracker.host_wait(stream.clock())


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    def view(tensor: Tensor) -> tuple[Part, torch.dtype, bool, bool]:
        return region(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()

    if not (is_dense(first) and is_dense(second)):
        return False
    return first.untyped_storage() is second.untyped_storage() and view(first) == view(second)


def _is_direct(host: Tensor, on_card: Tensor) -> bool:
    """Whatever non_blocking says, the host takes part in a copy of memory that has gaps or is pageable."""
    return span(region(host)) is not None and (on_card.is_mps or host.is_pinned())


def _read_for_upload(tracker: Tracker, work: Work, source: Tensor, memory: Memory, late: bool) -> None:
    stream, tick, place = work
    bytes_read = region(source)
    if late:
        touch(tracker, work, source, memory, False)
        if not tracker.capture_on(stream):
            copy = Access(stream, False, tick, place)
            tracker.checksums.watch(source.untyped_storage(), memory, bytes_read, copy)
    elif span(bytes_read) is None:  # The host packs it first.
        tracker.host_access(memory, bytes_read, False, place)
    else:  # The driver has taken the bytes by the time that the call returns.
        tracker.order.stream_check(stream, memory, bytes_read, False, place)
