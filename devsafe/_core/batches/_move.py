"""Moves a whole batch to a device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, NoReturn, TypeVar

import torch

from devsafe._core._backend import DeviceLike, existing, wait_for_copies_into
from devsafe._core.batches._kinds import ndarray
from devsafe._core.batches._patterns import Selection, parse
from devsafe._core.batches._rebuild import Moved, mark_leaving, rebuild
from devsafe._core.batches._tensorize import make_tensors
from devsafe._core.batches._walk import Walk
from devsafe._core.tensors._crossing import Crossing

Batch = TypeVar("Batch")


class Transfer(Generic[Batch]):
    """A move that is under way. It keeps both ends alive, and only `wait` gives the batch."""

    def __init__(self, finish: Callable[[], Batch]) -> None:
        self._finish: Callable[[], Batch] | None = finish  # holds both ends; None once it has given the batch
        self._batch: Any = None

    def wait(self) -> Batch:
        """Wait for the copies and return the moved batch. From then on the source may be overwritten."""
        if self._finish is not None:
            self._batch = self._finish()
            self._finish = None
        return self._batch

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Transfer cannot be pickled or copied. Send the batch that its wait() returns.")


def move(
    batch: Batch,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    skip: Selection = (),
    tensorize: Selection = (),
) -> Batch:
    """A copy of `batch` with every tensor on `device`, complete on return. `batch` is unchanged.

    A tensor that cannot be moved raises an error that names its path. `dtype` casts floats only.
    `skip` and `tensorize` take key names or dotted glob paths: `skip` leaves those entries as they are, and
    `tensorize` turns the number lists and NumPy arrays under them into tensors.
    """
    walk = Walk(batch, parse(skip, "skip"), parse(tensorize, "tensorize"))
    return _start(walk, existing(device), dtype, overlap=False).wait()


def move_async(
    batch: Batch,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    skip: Selection = (),
    tensorize: Selection = (),
) -> Transfer[Batch]:
    """Start `move` on a side stream. Do not write to the batch's tensors until `wait()` has returned."""
    walk = Walk(batch, parse(skip, "skip"), parse(tensorize, "tensorize"))
    return _start(walk, existing(device), dtype, overlap=True)


def _start(walk: Walk, device: torch.device, dtype: torch.dtype | None, overlap: bool) -> Transfer[Any]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype casts floats only, so it must be one such as torch.bfloat16, not {dtype!r}.")
    arrive = _send(walk, device, dtype, overlap)

    def finish() -> Any:
        batch, swaps = rebuild(walk, arrive(), device)
        if swaps:
            # An own `to` has run, and may have made tensors anywhere.
            again = Walk(batch, walk.root.skip, swaps=swaps)
            moved = _send(again, device, dtype, overlap=False)()
            batch, _ = rebuild(again, moved, device)
        return batch

    return Transfer(finish)


def _send(walk: Walk, device: torch.device, dtype: torch.dtype | None, overlap: bool) -> Callable[[], Moved]:
    """Start the copies. Gives a function that waits for them and returns the new tensors."""
    wait_for_copies_into(chain(walk.tensors.values(), _behind_arrays(walk)))
    made = make_tensors(walk, device, dtype)
    moving = _not_in_place(walk.tensors.values(), device, dtype)
    if not moving and not made:
        return dict  # There is nothing to wait for, and there are no new tensors.
    mark_leaving(walk, made.union(map(id, moving)))
    return Crossing(moving, device, dtype, name=walk.path_of, overlap=overlap).finish


def _not_in_place(
    tensors: Iterable[torch.Tensor], device: torch.device, dtype: torch.dtype | None
) -> list[torch.Tensor]:
    if dtype is not None:
        return [x for x in tensors if x.device != device or (x.dtype != dtype and x.is_floating_point())]
    # Asking is_cpu is quicker than comparing devices.
    if device.type == "cpu":
        return [x for x in tensors if not x.is_cpu]
    return [x for x in tensors if x.is_cpu or x.device != device]


def _behind_arrays(walk: Walk) -> Iterator[torch.Tensor]:
    """The tensors whose memory the batch's NumPy arrays show, as those from `.numpy()` do."""
    numbers = (node.parts.values[position] for node, position in walk.numbers)
    for found in chain(numbers, (node.obj for node in walk.nodes)):
        while isinstance(found, ndarray()):
            found = found.base
        if isinstance(found, torch.Tensor):
            yield found
