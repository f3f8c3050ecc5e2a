"""Moves a whole batch to a device, and waits for the devices that a batch is on."""

from typing import Any, Generic, NoReturn, TypeVar

import torch

from devsafe import _streams
from devsafe._batches._bus import Crossing
from devsafe._batches._patterns import Selection, parse
from devsafe._batches._rebuild import Rebuild
from devsafe._batches._walk import Walk
from devsafe._devices import DeviceLike, existing

Batch = TypeVar("Batch")


class Transfer(Generic[Batch]):
    """A move that is under way. It keeps both ends alive, and only `wait` gives the batch."""

    def __init__(self, crossing: Crossing, rebuild: Rebuild) -> None:
        self._pending: tuple[Crossing, Rebuild] | None = crossing, rebuild
        self._batch: Any = None

    def wait(self) -> Batch:
        """Wait for the copies and return the moved batch. From then on the source may be overwritten."""
        if self._pending is not None:
            crossing, rebuild = self._pending
            self._batch = rebuild.run(crossing.finish())
            self._pending = None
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
    return _start(batch, device, dtype, skip, tensorize, overlap=False).wait()


def move_async(
    batch: Batch,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    skip: Selection = (),
    tensorize: Selection = (),
) -> Transfer[Batch]:
    """Start `move` on a side stream. Do not write to the batch's tensors until `wait()` has returned."""
    return _start(batch, device, dtype, skip, tensorize, overlap=True)


def _start(
    batch: Batch,
    device: DeviceLike,
    dtype: torch.dtype | None,
    skip: Selection,
    tensorize: Selection,
    overlap: bool,
) -> Transfer[Batch]:
    device = existing(device)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype casts floats only, so it must be one such as torch.bfloat16, not {dtype!r}.")
    walk = Walk(batch, parse(skip, "skip"), parse(tensorize, "tensorize"), dtype)
    moving = {
        identity: tensor
        for identity, tensor in walk.tensors.items()
        if tensor.device != device
        or (dtype is not None and tensor.dtype != dtype and tensor.is_floating_point())
    }
    made = {id(tensor) for _, tensor in walk.made.values()}
    rebuild = Rebuild(walk, moving.keys() | made if made else moving, device)
    return Transfer(Crossing(moving.values(), device, dtype, name=walk.path_of, overlap=overlap), rebuild)


def synchronize(*things: Any) -> None:
    """Wait for all work on each device that these tensors, batches, modules or devices are on.

    With no argument, wait for every card on which this process holds memory.
    """
    devices = set() if things else _cards_in_use()
    for thing in things:
        if isinstance(thing, torch.device | str | int):
            devices.add(existing(thing))
        elif isinstance(thing, list | tuple | set) and all(isinstance(item, torch.device) for item in thing):
            devices.update(map(existing, thing))
        else:
            devices.update(tensor.device for tensor in Walk(thing).tensors.values())
    for device in filter(_streams.is_card, devices):
        _streams.wait_for_device(device)


def _cards_in_use() -> set[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return set()
    module = torch.get_device_module(accelerator.type)
    # Waiting for any other card would make a context on it.
    reserved = getattr(module, "memory_reserved", lambda index: True)
    return {
        torch.device(accelerator.type, index) for index in range(module.device_count()) if reserved(index)
    }
