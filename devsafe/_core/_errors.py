"""What the library raises and warns."""

import sys
import warnings


class DevsafeError(RuntimeError):
    """The base of devsafe's errors, and a `RuntimeError`.

    It is also raised itself, for input that devsafe refuses. The message names the cause and the fix.

    Example:
        >>> import torch, devsafe
        >>> devsafe.move({"model": torch.nn.Linear(2, 2)}, "cuda:0")
        Traceback (most recent call last):
        devsafe...DevsafeError: Cannot move the tensor at model.weight: model is a Linear, ...
    """


class DeviceMismatchError(DevsafeError):
    """Raised by `check_device` when tensors are on the wrong device. The message lists them.

    Example:
        >>> import torch, devsafe
        >>> devsafe.check_device({"mask": torch.ones(2)}, "cuda:0")
        Traceback (most recent call last):
        devsafe...DeviceMismatchError: 1 of 1 tensors is not on cuda:0
        ...
    """


class DeviceResolutionError(DevsafeError):
    """Raised when a device does not exist in this process, or nothing says which GPU the process should use.

    Example:
        >>> import devsafe
        >>> devsafe.explain_device(env={"LOCAL_RANK": "5"}, backend="cuda", physical_count=4)
        Traceback (most recent call last):
        devsafe...DeviceResolutionError: The answer would be beyond the 4 cuda device(s) ...
    """


class CheckpointError(DevsafeError):
    """Raised by `load` when a checkpoint is missing, damaged, unsafe to read or too big for the GPU.

    Example:
        >>> import devsafe
        >>> devsafe.load("missing.pt")
        Traceback (most recent call last):
        devsafe...CheckpointError: missing.pt does not exist, ...
    """


class WeightMismatchError(DevsafeError):
    """Raised when names, shapes, dtypes or values differ from what was published. The message lists them all.

    Example:
        >>> import torch, devsafe
        >>> with devsafe.WeightPublisher({"bias": torch.zeros(2)}) as publisher:
        ...     devsafe.WeightSubscriber(publisher.name, {"bias": torch.zeros(3)})
        Traceback (most recent call last):
        devsafe...WeightMismatchError: The target does not fit publisher ...
          bias: is float32 (3,), published as float32 (2,)
        ...
    """


class PeerGoneError(DevsafeError):
    """Raised when a publisher, one of its ranks or a parcel's sender has closed, died or never started.

    Attributes:
        closed (bool): True if a publisher ended by `close()`, so that no restart is to be expected.

    Example:
        >>> import torch, devsafe
        >>> with devsafe.WeightPublisher({"bias": torch.zeros(2)}) as publisher:
        ...     subscriber = devsafe.WeightSubscriber(publisher.name, {"bias": torch.zeros(2)})
        >>> try:
        ...     subscriber.pull(timeout=None)
        ... except devsafe.PeerGoneError as error:
        ...     print(error.closed)
        True
    """

    closed = False  # True if a publisher has ended by `close()`, so that no restart is to be expected


class SharedMemoryError(DevsafeError):
    """Raised when there is too little shared memory, its folder cannot be used, or a GPU buffer cannot be exported.

    The message gives the bytes needed and free. `DEVSAFE_SHM_DIR` names another folder than the default, which is
    `/dev/shm` on Linux.

    Example:
        >>> import torch, devsafe
        >>> petabyte = torch.zeros(1).expand(2**48)
        >>> devsafe.WeightPublisher({"weight": petabyte})
        Traceback (most recent call last):
        devsafe...SharedMemoryError: ... bytes of shared memory are needed and ... are free ...
    """


class StagingWarning(UserWarning):
    """Warns that GPU tensors go through host memory, or stay there, instead of reaching a GPU directly.

    `WeightPublisher(transport="auto")` gives it where GPU-to-GPU transfer does not work. `Parcel.open()` gives it
    when the receiver cannot see the sender's GPU, and then returns host tensors.

    Example:
        >>> import os, pickle, subprocess, sys, torch, devsafe
        >>> message = pickle.dumps(devsafe.share(torch.ones(2, device="cuda:1")))
        >>> receiver = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer).open()"]
        >>> env = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
        >>> print(subprocess.run(receiver, input=message, env=env, capture_output=True).stderr.decode())
        <string>:1: StagingWarning: The sender's cuda:1 is GPU ... Its tensors stay on the host. ...
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's program that has led into devsafe."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("devsafe."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    if len(names) > 20:
        return f"{names[:20]} and {len(names) - 20:,} more"
    return str(names)
