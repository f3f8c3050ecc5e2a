"""Move tensors safely between processes, cards and the host."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    from devsafe._backend import device_id
    from devsafe._batches._check import check_device
    from devsafe._batches._move import Transfer, move, move_async
    from devsafe._batches._synchronize import synchronize
    from devsafe._checkpoints._load import load
    from devsafe._placement._resolve import DeviceChoice, explain_device, resolve_device
    from devsafe._sharing._share import Parcel, share
    from devsafe._weights._publisher import WeightPublisher
    from devsafe._weights._subscriber import WeightSubscriber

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
    "DeviceChoice": "_placement._resolve",
    "Parcel": "_sharing._share",
    "Transfer": "_batches._move",
    "WeightPublisher": "_weights._publisher",
    "WeightSubscriber": "_weights._subscriber",
    "check_device": "_batches._check",
    "device_id": "_backend",
    "explain_device": "_placement._resolve",
    "load": "_checkpoints._load",
    "move": "_batches._move",
    "move_async": "_batches._move",
    "resolve_device": "_placement._resolve",
    "share": "_sharing._share",
    "synchronize": "_batches._synchronize",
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


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext devsafe` calls this, and gets the `%%devsafe` cell magic."""
    shell.register_magics(import_module("devsafe.lab._magic").DevsafeMagics)
