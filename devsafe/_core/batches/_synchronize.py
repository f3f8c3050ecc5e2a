"""Waits for the devices that tensors, names, streams or events stand for."""

from collections.abc import Iterator
from typing import Any

import torch

from devsafe._core._backend import (
    HOST,
    DeviceLike,
    existing,
    is_card,
    wait_for_cards,
    wait_for_device,
    wait_on,
)
from devsafe._core.batches._walk import Walk


def synchronize(*things: Any) -> None:
    """Wait for the GPU work that these things may depend on. `torch.cuda.synchronize()` waits for one GPU only.

    It makes no context on a GPU that the process has not used, unless you name that GPU.

    Args:
        *things: For a GPU, its name or index, or a tensor on it, all streams of that GPU are waited for. For
            anything else (a batch, a module, a host tensor), or with no argument, every GPU that this process has
            used is. Streams and events, alone or in a container, are waited for as well.

    Raises:
        DeviceResolutionError: An argument names a device that this process does not see.

    Example:
        >>> import torch, devsafe
        >>> values = torch.arange(3.0, device="cuda:1")
        >>> on_host = values.to("cpu", non_blocking=True)
        >>> devsafe.synchronize(values)
        >>> on_host
        tensor([0., 1., 2.])
    """
    devices = set()
    for thing in things:
        if isinstance(thing, DeviceLike):
            devices.add(existing(thing))
        elif isinstance(thing, torch.Tensor):
            devices.add(thing.device)
        else:
            devices.add(HOST)
            _wait_for_events_in(thing)
    # The host stands for whichever GPU may be filling its memory.
    if not things or HOST in devices:
        wait_for_cards()
    for card in filter(is_card, devices):
        wait_for_device(card)


def _wait_for_events_in(thing: Any) -> None:
    """And for streams. An event may be another process's, and then no wait for a device includes it."""
    if isinstance(thing, Iterator):
        thing = list(thing)
    walk = Walk(thing)
    for node in walk.nodes:
        if hasattr(type(node.obj), "synchronize") and hasattr(type(node.obj), "query"):
            wait_on(node.obj, getattr(node.obj, "device", None) or HOST)
