"""Names the tensors of a batch that are on the wrong device."""

import re
from collections import Counter
from collections.abc import Iterator

import torch

from devsafe._core._backend import HOST, DeviceLike, indexed
from devsafe._core._errors import DeviceMismatchError
from devsafe._core.batches._patterns import Selection, parse
from devsafe._core.batches._walk import Walk

_LISTED = 20


def check_device(batch: object, device: DeviceLike | None = None, *, skip: Selection = ()) -> None:
    """Raise DeviceMismatchError unless every tensor in `batch` is on `device`.

    With no `device`, those that differ from the majority are named. `skip` is as in `move`.
    """
    walk = Walk(batch, parse(skip, "skip"))
    counts = Counter(tensor.device for tensor in walk.found)
    if device is not None:
        expected = indexed(device)
    else:
        # In a tie the host tensors are the likelier strays.
        expected = max(counts, key=lambda found: (counts[found], found.type != "cpu"), default=HOST)
    if counts.keys() <= {expected}:
        return
    places = list(walk.places())
    strays = [(walk.path(node, at), tensor) for node, at, tensor in places if tensor.device != expected]
    verb, pronoun = "are", "them"
    if len(strays) == 1:
        verb, pronoun = "is", "it"
    heading = f"{len(strays):,} of {len(places):,} tensors {verb} not on {expected}"
    advice = f'Move {pronoun} with devsafe.move(batch, "{expected}").'
    raise DeviceMismatchError("\n".join([heading, *_listing(strays), advice]))


def _listing(strays: list[tuple[str, torch.Tensor]]) -> Iterator[str]:
    width = max(len(path) for path, _ in strays[:_LISTED])
    for path, tensor in strays[:_LISTED]:
        shape = "(ragged)"
        if not tensor.is_nested:
            shape = str(tuple(tensor.shape))
        dtype = str(tensor.dtype).removeprefix("torch.")
        yield f"  {path:{width}}  {tensor.device}  {dtype} {shape}"
    # One line for each key, so that a long list does not hide another key's strays.
    rest = Counter((re.sub(r"\[\d+\]", "[*]", path), tensor.device) for path, tensor in strays[_LISTED:])
    for (path, device), count in rest.items():
        yield f"  {path}  {device}  {count:,} more"
