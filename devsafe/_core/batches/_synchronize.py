"""Waits for the devices that tensors, batches, names, streams or events stand for."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from devsafe._core._backend import HOST, DeviceLike, cards_in_use, existing, is_card, wait_for_device
from devsafe._core.batches._kinds import ndarray
from devsafe._core.batches._walk import Walk

_CARD_NAME = re.compile(r"(cuda|npu|xpu|mps|hpu|mtia)(:\d+)?")


def synchronize(*things: Any) -> None:
    """Wait for these devices, streams and events, and for each device that these tensors or batches are on.

    With no argument, or one that does not show its card, such as a host tensor, wait for every card that this
    process has used.
    """
    devices: set[torch.device] = set()
    for thing in things:
        if isinstance(thing, DeviceLike):
            devices.add(existing(thing))
        elif isinstance(thing, Iterator):
            devices |= _devices_behind(list(thing))
        else:
            devices |= _devices_behind(thing)
    # The host stands for whichever card may be filling its memory.
    if not things or HOST in devices:
        devices.update(cards_in_use())
    for card in filter(is_card, devices):
        wait_for_device(card)


def _devices_behind(thing: Any) -> set[torch.device]:
    """The devices that `thing` shows, and the host if it may hide one. Its streams and events are waited for."""
    walk = Walk(thing)
    devices = {tensor.device for tensor in walk.tensors.values()}
    for node in walk.nodes:
        if isinstance(node.obj, (ndarray(), Iterator)):
            devices.add(HOST)
        if hasattr(type(node.obj), "synchronize") and hasattr(type(node.obj), "query"):
            node.obj.synchronize()
        # In synchronize(["cuda:0", "cuda:1"]), the names are arguments. Deeper in a batch, they may be data.
        is_listed = node.obj is thing and not node.parts.keys and not node.parts.names
        for value in node.parts.values + node.parts.keys:
            is_name = isinstance(value, torch.device | str) and _CARD_NAME.fullmatch(str(value))
            if is_name and is_listed:
                devices.add(existing(value))
            elif is_name or (is_listed and isinstance(value, DeviceLike)):
                # It may be a device or only data, and waiting for an unused card would make a context on it.
                devices.add(HOST)
    return devices or {HOST}
