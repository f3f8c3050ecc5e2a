"""Finds, in a receiver, the physical GPU that a tensor was on in its sender."""

import os
from typing import NamedTuple, Self

import torch

from devsafe._core import _backend
from devsafe._core._errors import DeviceResolutionError
from devsafe._core.placement import _hardware, _masks


class SendersCard(NamedTuple):
    """A device as its sender saw it."""

    device: torch.device
    uuid: str | None
    mask: str  # the sender's CUDA_VISIBLE_DEVICES and its kin, for messages

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if not _backend.is_card(device):
            return cls(device, None, "")
        return cls(device, _backend.device_id(device), _mask())

    def find(self) -> torch.device | None:
        """This process's name for the GPU. None if it is hidden or cannot be told from the others."""
        if not _backend.is_card(self.device):
            return self.device
        for card in _backend.visible(self.device.type):
            if _backend.is_only_card(card) or (self.uuid and _backend.device_id(card) == self.uuid):
                return card
        return None

    def locate(self) -> torch.device:
        """`find`, for a handle, which cannot be opened anywhere else."""
        device = self.find()
        if device is None:
            raise DeviceResolutionError(
                f"Cannot open a device handle. {self.why_not_found()} Make that GPU visible here, or give the "
                'sender transport="host".'
            )
        return device

    def why_not_found(self) -> str:
        identity = f"GPU {self.uuid}" if self.uuid else "a GPU with no known UUID"
        return (
            f"The sender's {self.device} is {identity}, under {self.mask}. "
            f"This process, under {_mask()}, has no GPU that matches."
        )


def _mask() -> str:
    return _masks.describe(_hardware.backend(), os.environ)
