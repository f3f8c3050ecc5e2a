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
from devsafe._core.tensors._layout import require_float

Batch = TypeVar("Batch")


class Transfer(Generic[Batch]):
    """A move that `move_async` has started. Only `wait` gives the batch.

    It keeps the source and the result alive. It cannot be pickled or copied.

    Example:
        >>> import torch, devsafe
        >>> transfer = devsafe.move_async(torch.ones(2), "cuda:1")
        >>> transfer.wait()
        tensor([1., 1.], device='cuda:1')
    """

    def __init__(self, finish: Callable[[], Batch]) -> None:
        self._finish = finish

    def wait(self) -> Batch:
        """Wait for the copies, from any thread. From then on the source may be overwritten.

        After an upload it does not wait for compute that you have queued since `move_async`.

        Returns:
            The moved batch, ready for use on the calling thread's current stream. It is the same object each time.

        Raises:
            DevsafeError: An object with its own `to` cannot be copied, so calling that could change the input.

        Example:
            >>> import torch, devsafe
            >>> transfer = devsafe.move_async({"x": torch.ones(2, device="cuda:0")}, "cpu")
            >>> transfer.wait()
            {'x': tensor([1., 1.])}
        """
        batch = self._finish()
        self._finish = lambda: batch  # This lets go of the source.
        return batch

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
    """Call `.to(device)` on every tensor of a copy of `batch`. The input is unchanged.

    Every copy is complete on return, so you may read or pickle the result and overwrite the source. Containers and
    objects keep their types, and a tensor that appears twice stays one. Like `.to`, it reads a GPU tensor after the
    work on that GPU's current stream: if another stream is still writing it, call `synchronize` first.

    An object's own `to` runs on its copy, if it has a parameter named `device` or the object has `.device`.

    Args:
        batch: A tensor, or containers, TensorDicts and Python objects that hold tensors at any depth.
        device: Where they go. A bare `"cuda"` is the calling thread's current GPU.
        dtype: Casts the floating-point tensors. Token ids and masks keep their dtypes.
        skip: One pattern or several, whose entries stay as they are. `"routing"` and `"ref_*"` match a key or an
            attribute at any depth. `"meta.ids"` is a path from the top, in which `*` is one level, `**` is any
            number, and list positions such as `[3]` may be left out. A pattern need not match anything.
        tensorize: Patterns under which each NumPy array of numbers, and each innermost list or tuple of numbers,
            becomes a tensor. `skip` wins over it.

    Returns:
        The copy. It shares with `batch` whatever holds no tensor, and the tensors that were already in place.

    Raises:
        DevsafeError: A tensor cannot be moved without changing `batch`, as in a module or an optimizer, or `device`
            refuses it. The message gives its path.
        DeviceResolutionError: This process does not see `device`.
        TypeError: `dtype` is not a floating-point type, or a pattern is not a string.

    Example:
        >>> import torch, devsafe
        >>> rollout = {"tokens": [[11, 12, 13], [14]], "routing": torch.zeros(2)}
        >>> batch = devsafe.move(rollout, "cuda:1", skip="routing", tensorize="tokens")
        >>> batch["tokens"]
        [tensor([11, 12, 13], device='cuda:1'), tensor([14], device='cuda:1')]
        >>> batch["routing"].device, rollout["tokens"]
        (device(type='cpu'), [[11, 12, 13], [14]])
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
    """Start a `move` on a side stream, so that the copy overlaps with compute.

    Do not write to the source tensors until `wait()` has returned. Pin host tensors above 256 KiB yourself, or they
    are first copied on the host. Tensors that need gradients, and sparse, nested or subclassed ones, are copied
    before this returns. On a backend without streams, such as MPS, nothing overlaps.

    Args:
        batch: Anything that `move` takes.
        device: Where its tensors go.
        dtype: Casts the floating-point tensors.
        skip: Patterns for entries that stay as they are, as for `move`.
        tensorize: Patterns for lists and arrays that become tensors, as for `move`.

    Returns:
        A `Transfer`, whose `wait()` gives the moved batch.

    Raises:
        DevsafeError: A tensor cannot be moved. The message gives its path.
        DeviceResolutionError: This process does not see `device`.
        TypeError: `dtype` is not a floating-point type, or a pattern is not a string.

    Example:
        >>> import torch, devsafe
        >>> upcoming = devsafe.move_async({"x": torch.ones(2)}, "cuda:0")
        >>> loss = torch.ones(4, device="cuda:0").sum()  # The current step runs meanwhile.
        >>> upcoming.wait()
        {'x': tensor([1., 1.], device='cuda:0')}
    """
    walk = Walk(batch, parse(skip, "skip"), parse(tensorize, "tensorize"))
    return Transfer(_start(walk, existing(device), dtype, overlap=True))


def _start(walk: Walk, device: torch.device, dtype: torch.dtype | None, overlap: bool) -> Callable[[], Any]:
    """Start the copies. Gives a function that waits for them and returns the batch."""
    require_float(dtype)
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
