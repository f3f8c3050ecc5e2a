"""What torch's own pickling of a GPU's tensor does between processes."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

# What a receiver is told where it may not take a descriptor from the sender, as in many containers.
_REFUSAL = "pidfd_getfd"
_REFUSED = "the import is refused, as under --platform container"
_OCCASIONS = (
    "torch.cuda.ipc_collect()",
    "torch.empty(2**28, dtype=torch.uint8, device='cuda')",
    "others.clear()",
)


def _pickled(tensor: torch.Tensor) -> bytes:
    return bytes(ForkingPickler.dumps(tensor))


def _add_one(rig: Rig, pickled: bytes) -> list[float] | None:
    """The values that arrived. None if the import is refused."""
    try:
        tensor = pickle.loads(pickled)
    except RuntimeError as error:
        if _REFUSAL not in str(error):
            raise
        return None
    arrived = tensor.tolist()
    tensor.add_(1)
    rig.wait()
    with raises(RuntimeError, "received from another process"):
        ForkingPickler.dumps(tensor)
    return arrived


@check(backends=CUDA_LIKE, platforms=("linux",))
def processes_share_memory_by_handle(rig: Rig) -> str | None:
    """A handle shares memory and cannot be passed on, unless a container refuses the import."""
    tensor = torch.ones(4, device=rig.card)
    with peer() as other:
        arrived = other.call(_add_one, rig, _pickled(tensor))
    if arrived is None:
        return _REFUSED
    expect("what arrived", arrived, [1] * 4)
    expect("the sender's tensor after the receiver's write", tensor.tolist(), [2] * 4)
    return None


def _open_and_drop(pickled: bytes) -> bool:
    try:
        pickle.loads(pickled)
    except RuntimeError as error:
        if _REFUSAL not in str(error):
            raise
        return False
    return True


@check(_OCCASIONS, backends=("cuda",), platforms=("linux",))
def an_export_that_was_dropped_early_is_parked(rig: Rig, occasion: str) -> str | None:
    """An export dropped before its receiver lets go stays until `ipc_collect()`, a cache miss or another's drop."""
    nbytes = 2**25
    others = [torch.ones(4, device=rig.card)]
    rig.api.ipc_collect()
    before = rig.api.memory_allocated(0)
    with peer() as receiver:
        for pickled in (
            _pickled(others[0]),
            _pickled(torch.ones(nbytes, dtype=torch.uint8, device=rig.card)),
        ):
            if not receiver.call(_open_and_drop, pickled):
                return _REFUSED
    rig.api.empty_cache()
    expect("the bytes held after the receiver has let go", rig.api.memory_allocated(0) - before, nbytes)
    exec(occasion, {"torch": torch, "others": others})
    expect("they are freed", rig.api.memory_allocated(0) <= before, True)
    return None


def _values(pickled: bytes) -> list[float]:
    return pickle.loads(pickled).tolist()


@check(backends=("cuda",), platforms=("wsl2", "windows"))
def a_handle_gives_zeros_on_windows(rig: Rig) -> None:
    """On Windows and WSL2 a handle gives zeros, and zeroes the sender's tensor and its neighbour."""
    tensor, neighbour = torch.ones(4, device=rig.card), torch.ones(4, device=rig.card)
    with peer() as other:
        arrived = other.call(_values, _pickled(tensor))
    found = [arrived, tensor.tolist(), neighbour.tolist()]
    expect("what arrived, the sender's tensor and its neighbour", found, [[0] * 4] * 3)


@check(backends=("cuda",), platforms=("linux",))
def the_exporter_cannot_open_its_own_handle(rig: Rig) -> None:
    """The exporter cannot open its own handle."""
    pickled = _pickled(torch.ones(4, device=rig.card))
    with raises(RuntimeError, "invalid device context"):
        pickle.loads(pickled)


def swap_first_cards(rig: Rig) -> None:
    """Make this process, which has not started the runtime, see GPUs 0 and 1 the other way round."""
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = f"{entries[1]},{entries[0]}"


def _labelled_card(pickled: bytes) -> str:
    try:
        tensor = pickle.loads(pickled)
    except RuntimeError as error:
        return str(error)
    return str(torch.cuda.get_device_properties(tensor.device).uuid)


@check(backends=("cuda",), platforms=("linux",), cards=2)
def a_handle_carries_the_senders_index(rig: Rig) -> str | None:
    """Under another mask a handle's tensor is labelled with the wrong GPU, or fails without peer access."""
    tensor = torch.ones(4, device=rig.card)
    with peer() as other:
        other.call(swap_first_cards, rig)
        answer = other.call(_labelled_card, _pickled(tensor))
    if _REFUSAL in answer:
        return _REFUSED
    if "peer access" in answer:
        return "the import fails, as under --no-peer-access"
    expect("the GPU that its label names", answer, str(rig.api.get_device_properties(1).uuid))
    return None


@check(backends=("npu", "mps"))
def pickling_between_processes_raises(rig: Rig) -> None:
    """torch cannot pickle this backend's tensors between processes."""
    tensor = torch.ones(4, device=rig.card)
    with raises(RuntimeError):
        ForkingPickler.dumps(tensor)
