"""An event that two processes share orders their work on a shared buffer."""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

# What the other process keeps between calls.
_held: dict[str, Any] = {}


def _open(pickled: bytes) -> bool:
    try:
        _held.update(pickle.loads(pickled))
    except RuntimeError as error:
        if "pidfd_getfd" not in str(error):
            raise
        return False
    return True


def _read_between_events(rig: Rig) -> None:
    _held["written"].wait()
    rig.stall()
    _held["copy"] = _held["bucket"].clone()
    _held["read"].record()


def _what_was_read() -> float:
    return _held["copy"][0].item()


@check(backends=CUDA_LIKE, platforms=("linux",))
def shared_events_order_two_processes(rig: Rig) -> str | None:
    """A process that waits for a shared event finds the other's writes made, and its reads done."""
    bucket = torch.ones(256, device=rig.card)
    written, read = (rig.api.Event(interprocess=True) for _ in range(2))
    with peer() as other:
        if not other.call(
            _open, bytes(ForkingPickler.dumps({"bucket": bucket, "written": written, "read": read}))
        ):
            return "not tried, since the import is refused, as under --platform container"
        rig.stall()
        bucket.fill_(2)
        written.record()
        other.call(_read_between_events, rig)
        read.wait()
        bucket.fill_(3)
        rig.wait()
        expect("what was read", other.call(_what_was_read), 2)
    return None


@check(backends=CUDA_LIKE, platforms=("linux",))
def only_an_interprocess_event_has_a_handle(rig: Rig) -> None:
    """An event is shared only if it was made with `interprocess=True`."""
    expect("the handle's size", len(rig.api.Event(interprocess=True).ipc_handle()), 64)
    with raises(RuntimeError):
        rig.api.Event().ipc_handle()
