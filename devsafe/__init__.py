"""Move tensors safely between processes, GPUs and the host.

- `WeightPublisher` and `WeightSubscriber` sync a model from a trainer to its workers, and `fingerprint` checks
  the result of any sync.
- `share` sends a batch to another process.
- `move`, `move_async`, `check_device` and `synchronize` work on nested batches in one process.
- `resolve_device`, `explain_device` and `device_id` say which GPU is this process's.
- `load` reads a checkpoint onto one GPU.

"GPU" means any accelerator: CUDA, ROCm, an Ascend NPU or Apple's MPS.

Example:
    >>> import torch, devsafe
    >>> device = devsafe.resolve_device()
    >>> devsafe.move({"ids": torch.tensor([1, 2]), "prompt": "hi"}, device)
    {'ids': tensor([1, 2], device='cuda:0'), 'prompt': 'hi'}
"""

import os
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

from devsafe._core._errors import (
    CheckpointError,
    DeviceMismatchError,
    DeviceResolutionError,
    DevsafeError,
    PeerGoneError,
    SharedMemoryError,
    StagingWarning,
    WeightMismatchError,
)

# It notes the environment now, before a child of multiprocessing can set its own LOCAL_RANK.
from devsafe._core.placement import _inherited  # noqa: F401

if TYPE_CHECKING:
    from devsafe._core._backend import device_id
    from devsafe._core.batches._check import check_device
    from devsafe._core.batches._move import Transfer, move, move_async
    from devsafe._core.batches._synchronize import synchronize
    from devsafe._core.checkpoints._load import load
    from devsafe._core.placement._resolve import DeviceChoice, explain_device, resolve_device
    from devsafe._sharing._share import Parcel, share
    from devsafe._weights._fingerprint import fingerprint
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
    "fingerprint",
    "load",
    "move",
    "move_async",
    "resolve_device",
    "share",
    "synchronize",
]

# Loaded on first use: the command line and the pytest plugin must start without importing torch.
_HOMES = {
    "DeviceChoice": "_core.placement._resolve",
    "Parcel": "_sharing._share",
    "Transfer": "_core.batches._move",
    "WeightPublisher": "_weights._publisher",
    "WeightSubscriber": "_weights._subscriber",
    "check_device": "_core.batches._check",
    "device_id": "_core._backend",
    "explain_device": "_core.placement._resolve",
    "fingerprint": "_weights._fingerprint",
    "load": "_core.checkpoints._load",
    "move": "_core.batches._move",
    "move_async": "_core.batches._move",
    "resolve_device": "_core.placement._resolve",
    "share": "_sharing._share",
    "synchronize": "_core.batches._synchronize",
}
_PACKAGES = {"lab": "_tools.lab", "sanitizer": "sanitizer", "sim": "sim"}

# A fork waits for a first use in another thread. The child would inherit import locks that nobody releases.
_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        with _importing:
            if name in _PACKAGES:
                return import_module(f"devsafe.{_PACKAGES[name]}")
            if name in _HOMES:
                globals()[name] = getattr(import_module(f"devsafe.{_HOMES[name]}"), name)
                return globals()[name]
        raise AttributeError(f"module 'devsafe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext devsafe` calls this, and gets the `%%devsafe` cell magic."""
    shell.register_magics(import_module("devsafe._tools.lab._magic").DevsafeMagics)
