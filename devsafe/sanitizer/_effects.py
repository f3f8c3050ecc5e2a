"""What a finished operator has allocated, read, written and waited for."""

from typing import Any, NamedTuple

import torch

from devsafe.sanitizer import _wording
from devsafe.sanitizer._operators import Operator, indexing_waits, tensors_in
from devsafe.sanitizer._order import Access, Buffer, Stream
from devsafe.sanitizer._regions import span
from devsafe.sanitizer._sites import Place, here
from devsafe.sanitizer._tracker import HOST, Card, Memory, Tracker, region

# (tensor, its memory, is written)
Use = tuple[torch.Tensor, Memory, bool]


class _End(NamedTuple):
    """The source or the target of a copy."""

    tensor: torch.Tensor
    buffer: Buffer
    card: Card


def apply(tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    place = here()
    if operator.copies:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        targets, sources = (result, args[0]) if operator.allocates else args[:2]
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=False):
            _copy(tracker, source, target, operator.allocates, non_blocking, place)
    elif operator.name == "record_stream":
        if memory := tracker.memory(args[0]):
            user = tracker.order.stream(memory.card.name, args[1].stream_id)
            memory.buffer.recorded = tuple({*memory.buffer.recorded, user})
    elif operator.name == "set_":
        # Unpickling allocates a bare storage, which first shows when a tensor is pointed at it.
        memory = tracker.memory(args[0], place)
        if memory and memory.buffer.created is place:
            _check_card(tracker, args[0], memory.card, place)
    elif stream := _run(tracker, _uses(tracker, operator, args, kwargs, result, place), place):
        if operator.collective:
            tracker.collectives.wait(stream.clock())
        waits = operator.waits and kwargs.get("output_size") is None
        if waits or (operator.indexes and indexing_waits(operator, args)):
            tracker.host_wait(stream.clock())


def _uses(
    tracker: Tracker, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any, place: Place
) -> list[Use]:
    inputs, outputs = [], []
    for position, keyword, write in operator.touched:
        for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(keyword)):
            if memory := tracker.memory(tensor):
                inputs.append((tensor, memory, write))
    for tensor in tensors_in(result) if operator.allocates else ():
        if (memory := _allocated(tracker, tensor, inputs, place)) and operator.fills:
            outputs.append((tensor, memory, True))
    return inputs + outputs


def _run(tracker: Tracker, uses: list[Use], place: Place) -> Stream | None:
    """Record one piece of work, and give the stream that it went to."""
    card, stream = HOST, None
    for tensor, memory, write in uses:
        if memory.card is HOST:
            tracker.host_access(tensor, memory.buffer, write, place)
            continue
        if stream is None or memory.card is not card:
            card, stream = memory.card, tracker.stream(memory.card)
            stream.tick += 1
        tracker.stream_access(stream, tensor, memory.buffer, write, place)
    return stream


def _allocated(tracker: Tracker, tensor: torch.Tensor, inputs: list[Use], place: Place) -> Memory | None:
    """The memory of an operator's result, unless the operator has only handed back an old one."""
    memory = tracker.memory(tensor, place)
    if memory is None or memory.buffer.created is not place:
        return None
    for _, parent, _ in inputs:
        if parent.card is memory.card:
            memory.buffer.origin = parent.buffer.origin or place
            break
    else:  # Results follow their inputs, so only the first tensor on a wrong card is to blame.
        _check_card(tracker, tensor, memory.card, place)
    if memory.card is not HOST:
        stream = memory.buffer.home = tracker.stream(memory.card)
        if stream.freed:
            tracker.order.allocate(stream, place)
    return memory


def _check_card(tracker: Tracker, tensor: torch.Tensor, card: Card, place: Place) -> None:
    if card is not HOST and tensor.numel() and (objection := tracker.ranks.objection(card.number)):
        tracker.journal.add(_wording.wrong_card(card.name, *objection, place))


def _copy(
    tracker: Tracker,
    source: torch.Tensor,
    target: torch.Tensor,
    fresh: bool,
    non_blocking: bool,
    place: Place,
) -> None:
    origin = tracker.memory(source)
    if fresh:
        _allocated(tracker, target, [(source, origin, False)] if origin else [], place)
    destination = tracker.memory(target)
    if not origin or not destination or not target.numel() or target.is_nested:
        return
    ends = _End(source, origin.buffer, origin.card), _End(target, destination.buffer, destination.card)
    if origin.card is destination.card:
        _run(tracker, [(source, origin, False), (target, destination, True)], place)
    elif origin.card is HOST:
        _upload(tracker, *ends, non_blocking, place)
    elif destination.card is HOST:
        _download(tracker, *ends, non_blocking and (fresh or _lands_late(source, target)), place)
    else:
        _copy_between_cards(tracker, *ends, place)


def _upload(tracker: Tracker, source: _End, target: _End, non_blocking: bool, place: Place) -> None:
    stream, bytes_read = tracker.stream(target.card), region(source.tensor)
    stream.tick += 1
    if span(bytes_read) is None:  # The host packs it first.
        tracker.host_access(source.tensor, source.buffer, False, place)
    elif non_blocking and (target.tensor.is_mps or source.tensor.is_pinned()):
        tracker.stream_access(stream, source.tensor, source.buffer, False, place)
        copy = Access(stream, False, stream.tick, place)
        tracker.arrays.watch(source.tensor.untyped_storage(), source.buffer, bytes_read, copy)
    else:  # The driver has taken the bytes by the time that the call returns.
        tracker.order.stream_check(stream, source.buffer, bytes_read, False, place)
    tracker.stream_access(stream, target.tensor, target.buffer, True, place)
    if not non_blocking:
        tracker.host_wait(stream.clock())


def _lands_late(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whatever non_blocking says, the host scatters into gaps itself, and CUDA waits for pageable memory."""
    return span(region(target)) is not None and (not source.is_cuda or target.is_pinned())


def _download(tracker: Tracker, source: _End, target: _End, late: bool, place: Place) -> None:
    stream = tracker.stream(source.card)
    stream.tick += 1
    tracker.stream_access(stream, source.tensor, source.buffer, False, place)
    tracker.stream_access(stream, target.tensor, target.buffer, True, place)
    tracker.arrays.forget(target.buffer)
    if not late:
        tracker.host_wait(stream.clock())


def _copy_between_cards(tracker: Tracker, source: _End, target: _End, place: Place) -> None:
    """torch runs it on the source's current stream, and orders the target's around it."""
    stream, far = tracker.stream(source.card), tracker.stream(target.card)
    stream.wait(far.clock())
    stream.tick += 1
    tracker.stream_access(stream, source.tensor, source.buffer, False, place)
    tracker.stream_access(stream, target.tensor, target.buffer, True, place)
    far.wait(stream.clock())
