"""Names the tensors of a batch that are on the wrong device."""

import re
from collections import Counter

from devsafe._core._backend import HOST, DeviceLike, indexed
from devsafe._core._errors import DeviceMismatchError
from devsafe._core.batches._patterns import Selection, parse
from devsafe._core.batches._walk import Walk, path

_LISTED = 20


def check_device(batch: object, device: DeviceLike | None = None, *, skip: Selection = ()) -> None:
    """Check that every tensor in `batch` is on `device`. It reads no values and never waits for a GPU.

    Args:
        batch: Anything that `move` takes.
        device: Where the tensors belong. By default, where most of them are.
        skip: Entries to leave unchecked, as for `move`.

    Raises:
        DeviceMismatchError: Some tensors are elsewhere. The message gives the paths of 20, and counts the rest.

    Example:
        >>> import torch, devsafe
        >>> batch = {"returns": [torch.ones(4, device="cuda:1"), torch.ones(2)]}
        >>> devsafe.check_device(batch)
        Traceback (most recent call last):
        devsafe...DeviceMismatchError: 1 of 2 tensors is not on cuda:1
          returns[1]  cpu  float32 (2,)
        Move it with devsafe.move(batch, "cuda:1").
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
    strays = [(path(place), tensor) for place, tensor in walk.places().items() if tensor.device != expected]
    verb, pronoun = "are", "them"
    if len(strays) == 1:
        verb, pronoun = "is", "it"
    lines = [f"{len(strays):,} of {len(walk.found):,} tensors {verb} not on {expected}"]
    width = max(len(where) for where, _ in strays[:_LISTED])
    for where, tensor in strays[:_LISTED]:
        shape = "(ragged)" if tensor.is_nested else tuple(tensor.shape)
        lines.append(
            f"  {where:{width}}  {tensor.device}  {str(tensor.dtype).removeprefix('torch.')} {shape}"
        )
    # One line for each key, so that a long list does not hide another key's strays.
    rest = Counter((re.sub(r"\[\d+\]", "[*]", where), tensor.device) for where, tensor in strays[_LISTED:])
    for (where, found), count in rest.items():
        lines.append(f"  {where}  {found}  {count:,} more")
    lines.append(f'Move {pronoun} with devsafe.move(batch, "{expected}").')
    raise DeviceMismatchError("\n".join(lines))
