"""What the library raises and warns."""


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
    """There is too little shared memory."""


class StagingWarning(UserWarning):
    """Device tensors travel through host memory, because device handles are not safe here."""
