"""Finds, in a receiver, the physical card that a tensor was on in its sender."""

import os
from typing import NamedTuple

import torch

from devsafe._devices import device_id


class Card(NamedTuple):
    """A device as its sender saw it."""

    device: torch.device
    uuid: str | None
    mask: str

    def __str__(self) -> str:
        identity = f"card {self.uuid}" if self.uuid else "a card with no known UUID"
        return f"The sender's {self.device} is {identity}, under {self.mask}"


def describe(device: torch.device) -> Card:
    return Card(device, device_id(device), "" if device.type == "cpu" else mask())


def mask() -> str:
    names = sorted(name for name in os.environ if name.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK")))
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "no visibility mask"


def visible(kind: str) -> list[torch.device]:
    module = getattr(torch, kind, None)
    count = module.device_count() if module and module.is_available() else 0
    return [torch.device(kind, index) for index in range(count)]


def find(card: Card) -> torch.device | None:
    """This process's name for `card`. None if the card is hidden or cannot be told from the others."""
    if card.device.type in ("cpu", "meta"):
        return card.device
    devices = visible(card.device.type)
    if card.uuid is not None:
        return next((device for device in devices if device_id(device) == card.uuid), None)
    # A backend with no notion of a current device, such as MPS, has only one on any machine.
    return devices[0] if devices and not hasattr(getattr(torch, card.device.type), "current_device") else None


def why_not_found(card: Card) -> str:
    return f"{card}. This process, under {mask()}, has no card that matches."
