"""What the library raises and warns."""

import sys
import warnings


class DevsafeError(RuntimeError):
    """The base of every error that devsafe raises."""


class DeviceMismatchError(DevsafeError):
    """Tensors are not on the device where they belong."""


class DeviceResolutionError(DevsafeError):
    """The environment does not name a device that this process can use."""


class CheckpointError(DevsafeError):
    """A checkpoint is missing, damaged or too big for the device."""


class WeightMismatchError(DevsafeError):
    """A target's keys, shapes, dtypes or values differ from what was published."""


class PeerGoneError(DevsafeError):
    """The publisher or the sender has closed or died."""

    closed = False  # True if a publisher has ended by `close()`, so that no restart is to be expected


class SharedMemoryError(DevsafeError):
    """There is too little shared memory, or its folder cannot be used."""


class StagingWarning(UserWarning):
    """Device tensors travel through host memory, because device handles are not safe here."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's program that has led into devsafe."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("devsafe."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    if len(names) > 20:
        return f"{', '.join(names[:20])} and {len(names) - 20:,} more"
    return ", ".join(names) or "nothing"
