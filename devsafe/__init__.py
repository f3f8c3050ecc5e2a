"""Move tensors safely between processes, cards and the host."""

from importlib import import_module
from typing import TYPE_CHECKING

from devsafe._errors import (
    CheckpointError,
    DeviceMismatchError,
    DeviceResolutionError,
    DevsafeError,
    PeerGoneError,
    SharedMemoryError,
    StagingWarning,
    WeightMismatchError,
)

if TYPE_CHECKING:
    from devsafe._check import check_device
    from devsafe._devices import device_id
    from devsafe._load import load
    from devsafe._move import Transfer, move, move_async, synchronize
    from devsafe._publisher import WeightPublisher
    from devsafe._resolve import DeviceChoice, explain_device, resolve_device
    from devsafe._share import Parcel, share
    from devsafe._subscriber import WeightSubscriber

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DeviceChoice",
    "DeviceMismatchError",
    "DeviceResolutionError",
    "DevsafeError",
    "Parcel",
    "PeerGoneError",
    "SharedMemoryError",
    "StagingWarning",
    "Transfer",
    "WeightMismatchError",
    "WeightPublisher",
    "WeightSubscriber",
    "check_device",
    "device_id",
    "explain_device",
    "load",
    "move",
    "move_async",
    "resolve_device",
    "share",
    "synchronize",
]

# Loaded on first use: the command line and the pytest plugin must start without importing torch.
_HOMES = {
    "DeviceChoice": "_resolve",
    "Parcel": "_share",
    "Transfer": "_move",
    "WeightPublisher": "_publisher",
    "WeightSubscriber": "_subscriber",
    "check_device": "_check",
    "device_id": "_devices",
    "explain_device": "_resolve",
    "load": "_load",
    "move": "_move",
    "move_async": "_move",
    "resolve_device": "_resolve",
    "share": "_share",
    "synchronize": "_move",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("sim", "sanitizer"):
            return import_module(f"devsafe.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'devsafe' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"devsafe.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
