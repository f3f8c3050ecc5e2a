"""Names the tensors of a batch that are on the wrong device."""

import re
from collections import Counter
from typing import Any

import torch

from devsafe._batches._patterns import Selection, parse
from devsafe._batches._walk import Walk
from devsafe._devices import DeviceLike, indexed
from devsafe._errors import DeviceMismatchError

_LISTED = 20


def check_device(batch: Any, device: DeviceLike | None = None, *, skip: Selection = ()) -> None:
    """Raise DeviceMismatchError unless every tensor in `batch` is on `device`.

    With no `device`, those that differ from the majority are named. `skip` is as in `move`.
    """
    expected = None if device is None else indexed(device)
    walk = Walk(batch, parse(skip, "skip"))
    counts = Counter(tensor.device for tensor in walk.tensors.values())
    if expected is None:
        # In a tie the host tensors are the likelier strays.
        expected = max(counts, key=lambda found: (counts[found], found.type != "cpu"), default=None)
    if counts.keys() <= {expected}:
        return
    strays = [(node.path(at), tensor) for node, at, tensor in walk.places() if tensor.device != expected]
    total = sum(1 for _ in walk.places())
    one = len(strays) == 1
    raise DeviceMismatchError(
        "\n".join(
            [
                f"{len(strays):,} of {total:,} tensors {'is' if one else 'are'} not on {expected}",
                *_table(strays[:_LISTED]),
                *_summary(strays[_LISTED:]),
                f'Move {"it" if one else "them"} with devsafe.move(batch, "{expected}").',
            ]
        )
    )


def _table(strays: list[tuple[str, torch.Tensor]]) -> list[str]:
    width = max(len(path) for path, _ in strays)
    return [
        f"  {path:{width}}  {tensor.device}  {str(tensor.dtype).removeprefix('torch.')} "
        f"{'(ragged)' if tensor.is_nested else tuple(tensor.shape)}"
        for path, tensor in strays
    ]


def _summary(strays: list[tuple[str, torch.Tensor]]) -> list[str]:
    """One line for each key, so that a long list does not hide another key's strays."""
    groups = Counter((re.sub(r"\[\d+\]", "[*]", path), tensor.device) for path, tensor in strays)
    return [f"  {path}  {device}  {count:,} more" for (path, device), count in groups.items()]
