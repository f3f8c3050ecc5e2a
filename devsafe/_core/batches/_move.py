"""Moves a whole batch to a device."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Generic, NoReturn, TypeVar

import torch

from devsafe._core._backend import DeviceLike, existing, wait_for_copies_into
from devsafe._core.batches._kinds import ndarray
from devsafe._core.batches._patterns import Selection, parse
from devsafe._core.batches._rebuild import mark_leaving, rebuild
from devsafe._core.batches._send import send
from devsafe._core.batches._tensorize import make_tensors
from devsafe._core.batches._walk import Walk

Batch = TypeVar("Batch")


class Transfer(Generic[Batch]):
    """A move that is under way. It keeps both ends alive, and only `wait` gives the batch."""

    def __init__(self, finish: Callable[[], Batch]) -> None:
        self._finish: Callable[[], Batch] | None = finish  # holds both ends; None once it has given the batch
        self._batch: Any = None

    def wait(self) -> Batch:
        """Wait for the copies, from any thread. From then on the source may be overwritten.

        Returns:
            The moved batch, which is the same object at every call.

        Raises:
            DevsafeError: An object's own `to` could change the input.
        """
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
    """Call `.to(device)` on every tensor of a copy of `batch`, and leave `batch` unchanged.

    An object's own `to` runs on its copy, if it has a parameter named `device` or the object has `.device`.

        batch = devsafe.move(rollout, "cuda:1", skip="routing", tensorize="tokens")

    Args:
        batch: A tensor, or containers and objects that hold tensors at any depth.
        device: Where they go. A bare "cuda" is this thread's current GPU.
        dtype: Casts the floating-point tensors, and no others.
        skip: Key names or dotted glob paths, whose entries stay as they are.
        tensorize: Key names or dotted glob paths, under which number lists and NumPy arrays become tensors.

    Returns:
        The copy, with every transfer complete. It shares with `batch` what holds no tensor, and the tensors
        that were in place.

    Raises:
        DevsafeError: A tensor cannot be moved, or not without changing `batch`. The message gives its path.
        DeviceResolutionError: This process does not see `device`.
    """
    walk = Walk(batch, parse(skip, "skip"), parse(tensorize, "tensorize"))
    return _start(walk, existing(device), dtype, overlap=False)()


def move_async(
    batch: Batch,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    skip: Selection = (),
    tensorize: Selection = (),
) -> Transfer[Batch]:
    """Start `move` on a side stream. Do not write to the batch's tensors until `wait()` has returned.

    Args:
        batch, device, dtype, skip, tensorize: As for `move`.

    Returns:
        A `Transfer`, whose `wait()` gives the moved batch.

    Raises:
        DevsafeError, DeviceResolutionError: As `move` does.
    """
    walk = Walk(batch, parse(skip, "skip"), parse(tensorize, "tensorize"))
    return Transfer(_start(walk, existing(device), dtype, overlap=True))


def _start(walk: Walk, device: torch.device, dtype: torch.dtype | None, overlap: bool) -> Callable[[], Any]:
    """Start the copies. Gives a function that waits for them and returns the batch."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype casts floats only, so it must be one such as torch.bfloat16, not {dtype!r}.")
    wait_for_copies_into(chain(walk.found, _behind_arrays(walk)))
    make_tensors(walk, device, dtype)
    found = walk.found
    # Asking is_cpu is several times quicker than comparing devices.
    if device.type == "cpu" and dtype is None:
        found = [x for x in found if not x.is_cpu]
    moving = {
        id(x): x
        for x in found
        if x.device != device or (dtype and x.dtype != dtype and x.is_floating_point())
    }
    mark_leaving(walk, moving)
    arrive = send(walk, moving, device, dtype, overlap)

    def finish() -> Any:
        batch, swaps = rebuild(walk, arrive(), device)
        if not swaps:
            return batch
        # An own `to` has run, and may have made tensors anywhere.
        return _start(Walk(batch, walk.root.skip, swaps=swaps), device, dtype, overlap=False)()

    return finish


def _behind_arrays(walk: Walk) -> Iterator[torch.Tensor]:
    """The tensors whose memory the batch's NumPy arrays show, as those from `.numpy()` do."""
    numbers = (node.values[position] for node, position in walk.numbers)
    for found in chain(numbers, (node.obj for node in walk.nodes)):
        while isinstance(found, ndarray()):
            found = found.base
        if isinstance(found, torch.Tensor):
            yield found
