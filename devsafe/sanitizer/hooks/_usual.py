"""The short way for the usual operator: a kernel on plain tensors that only the current stream has used.

Such a kernel cannot race, so it is only jotted down on each storage. `Tracker.memory_of` files the jottings when
anything else looks at that storage. Most of the sanitizer's time is spent here, so the steps are written in line.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from devsafe.sanitizer.hooks._operators import Operator
from devsafe.sanitizer.hooks._private import current_stream
from devsafe.sanitizer.hooks._tracker import JOTTINGS, Tracker, region
from devsafe.sanitizer.report._sites import here
from devsafe.sanitizer.rules._order import REGIONS_KEPT

UNUSUAL = object()


def run(tracker: Tracker, operator: Operator, args: Any, kwargs: Any, caller: Any) -> Any:
    """The operator's result, or UNUSUAL if it has not been run. `caller` is the frame that has called it."""
    stream = origin = None
    uses: list[tuple[dict[object, object], object]] = []
    for position, keyword, write in operator.touched:
        value = args[position] if position < len(args) else kwargs.get(keyword)
        for tensor in value if type(value) is list else (value,):
            kind = type(tensor)
            if kind is not Tensor and kind is not Parameter:
                if tensor is None or kind is float or kind is int:
                    continue
                return UNUSUAL
            try:
                storage = tensor.untyped_storage()
                user, _, source, accesses = storage.__dict__[JOTTINGS]
                # An expanded tensor may be as large as its storage without covering it.
                if tensor.nbytes == storage.nbytes() and (write or 0 not in tensor.stride()):
                    uses.append((accesses, write))
                elif len(accesses) < REGIONS_KEPT:
                    uses.append((accesses, (write, region(tensor))))
                else:
                    return UNUSUAL
            except (KeyError, RuntimeError):  # Sparse and nested tensors have no storage, or no strides.
                return UNUSUAL
            if stream is None:
                stream, origin = user, source
            elif user is not stream:
                return UNUSUAL
    if stream not in tracker.numbers or stream.freed:
        return UNUSUAL
    index, number = tracker.numbers[stream]
    if current_stream(index).stream_id != number or (
        tracker.backward and not tracker.backward.runs_on(stream)
    ):
        return UNUSUAL

    result = operator.run(*args, **kwargs)
    place = here(caller)
    with tracker.lock:
        stream.tick += 1
        work = stream.tick, place
        for accesses, key in uses:
            accesses[key] = work
        if operator.allocates:
            for tensor in result if type(result) in (tuple, list) else (result,):
                if type(tensor) is not Tensor or tensor.get_device() != index:
                    tracker.adopt(tensor, place)
                    continue
                try:
                    attributes = tensor.untyped_storage().__dict__
                except RuntimeError:
                    continue
                if not attributes:
                    attributes[JOTTINGS] = stream, place, origin or place, {True: work}
    return result
