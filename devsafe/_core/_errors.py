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


class SharedMemoryError(DevsafeError):
    """There is too little shared memory, or its folder cannot be used."""


class MissingDtypeError(DevsafeError):
    """The device has no such dtype. Not public: it lets `load` replace the advice that `move` gives."""


class StagingWarning(UserWarning):
    """Device tensors travel through host memory, because device handles are not safe here."""


class Caller:
    """The line of the user's program that has led into devsafe. It can be warned later, from any thread."""

    def __init__(self) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("devsafe."):
            frame = frame.f_back
        self._file, self._line, self._globals = frame.f_code.co_filename, frame.f_lineno, frame.f_globals

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        module, said = self._globals.get("__name__"), self._globals.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, category, self._file, self._line, module, said)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    Caller().warn(message, category)
