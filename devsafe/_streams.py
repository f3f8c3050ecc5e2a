"""Waits and side streams on any backend, found by what its device module offers and not by its name."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


def is_card(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def has_streams(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    return is_card(device) and all(hasattr(module, name) for name in ("Stream", "stream", "current_stream"))


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device.type).current_stream(device)


def wait_for_device(device: torch.device) -> None:
    module = torch.get_device_module(device.type)
    # A backend with no notion of a current device has only one, and takes no argument.
    if hasattr(module, "current_device"):
        module.synchronize(device)
    else:
        module.synchronize()


def wait_for_stream(device: torch.device) -> None:
    """Wait for this thread's stream on `device`, which need not be the current device."""
    if has_streams(device):
        current_stream(device).synchronize()
    else:
        wait_for_device(device)


@functools.cache
def side_stream(device: torch.device, purpose: str) -> Any:
    """Kept for good, because the allocator caches memory per stream."""
    return torch.get_device_module(device.type).Stream(device)


@contextlib.contextmanager
def on_side_stream(device: torch.device, purpose: str) -> Iterator[Any]:
    module, stream = torch.get_device_module(device.type), side_stream(device, purpose)
    # Without the device guard, leaving the stream would make a context on the card that was current.
    with module.device(device), module.stream(stream):
        yield stream
