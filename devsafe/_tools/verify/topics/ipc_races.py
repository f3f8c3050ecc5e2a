"""What two processes compute on one buffer, when a message says "done" before the GPU is."""

import pickle
from multiprocessing.reduction import ForkingPickler

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

WAITS = ("waits", "does not wait")
_REFUSED = "not tried, since the import is refused, as under --platform container"
# What the other process keeps between calls.
_held: dict[str, torch.Tensor] = {}


def _open(rig: Rig, pickled: bytes) -> bool:
    try:
        _held["bucket"] = pickle.loads(pickled)
    except RuntimeError as error:
        if "pidfd_getfd" not in str(error):
            raise
        return False
    _held["copy"] = torch.zeros_like(_held["bucket"])
    rig.stall()  # Loading a kernel for the first time waits.
    rig.wait()
    return True


def _start_reading(rig: Rig, waits: bool) -> None:
    rig.stall()
    _held["copy"].copy_(_held["bucket"])
    if waits:
        rig.wait()


def _first_value(name: str) -> float:
    return _held[name][0].item()


@check(WAITS, backends=CUDA_LIKE, platforms=("linux",))
def a_refill_overtakes_the_other_process(rig: Rig, reader: str) -> str | None:
    """A reader that frees a shared buffer without waiting for its own kernel gets the next contents."""
    bucket = torch.ones(256, device=rig.card)
    with peer() as other:
        if not other.call(_open, rig, bytes(ForkingPickler.dumps(bucket))):
            return _REFUSED
        other.call(_start_reading, rig, reader == "waits")
        bucket.fill_(2)
        rig.wait()
        expect("what was read", other.call(_first_value, "copy"), 1 if reader == "waits" else 2)
    return None


@check(WAITS, backends=CUDA_LIKE, platforms=("linux",))
def a_read_overtakes_the_other_process(rig: Rig, writer: str) -> str | None:
    """A writer that announces a shared buffer without waiting for its own kernel leaves the old contents."""
    bucket = torch.ones(256, device=rig.card)
    with peer() as other:
        if not other.call(_open, rig, bytes(ForkingPickler.dumps(bucket))):
            return _REFUSED
        rig.stall()
        bucket.fill_(2)
        if writer == "waits":
            rig.wait()
        expect("what was read", other.call(_first_value, "bucket"), 2 if writer == "waits" else 1)
    return None
