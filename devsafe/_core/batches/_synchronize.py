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
    """Wait for the GPU work that these things may depend on, whichever GPU is current.

    Args:
        things: A GPU, its name or index, or a tensor on it waits for all streams of that GPU. Anything else,
            or no argument, waits for every GPU that this process has used, and for the streams and events
            that are given.

    Raises:
        DeviceResolutionError: An argument names a device that this process does not see.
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
