"""Which GPUs a process or a thread has: masks, the current GPU, contexts and forks."""

import multiprocessing
import os
import threading

import torch

from devsafe._core import _torch_private
from devsafe._tools.verify.checks import CAN_FORK, CUDA_LIKE, WITH_STREAMS, check, expect, raises
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

# How many GPUs each mask leaves. No machine has a GPU 99.
CUDA_MASKS = {"0": 1, "": 0, "-1": 0, "0,0": 0, " 0": 1, "0x": 1, "0,": 1, "0,99": 1, "99,0": 0}
ASCEND_MASKS = {"0,1": 2, "1,0": 0, "0,0": 0, "0, 1": 1}


def _count_under(kind: str, variable: str, mask: str) -> int:
    os.environ[variable] = mask
    if not torch.get_device_module(kind).is_available():
        return 0
    return torch.accelerator.device_count()


def _expect_counts(rig: Rig, variable: str, counts: dict[str, int]) -> None:
    found = {}
    for mask in counts:
        with peer() as other:
            found[mask] = other.call(_count_under, rig.kind, variable, mask)
    expect("the GPUs that each mask leaves", found, counts)


# Windows cannot hold an empty variable.
@check(backends=("cuda",), platforms=CAN_FORK)
def cuda_visibility_masks(rig: Rig) -> None:
    """In CUDA_VISIBLE_DEVICES a bad entry cuts the list, a repeat empties it, and a UUID's prefix works."""
    prefix = f"GPU-{rig.api.get_device_properties(0).uuid}"[:12]
    _expect_counts(rig, "CUDA_VISIBLE_DEVICES", {**CUDA_MASKS, prefix: 1})


@check(backends=("npu",), cards=2)
def ascend_visibility_masks(rig: Rig) -> None:
    """ASCEND_RT_VISIBLE_DEVICES must ascend."""
    _expect_counts(rig, "ASCEND_RT_VISIBLE_DEVICES", ASCEND_MASKS)


@check(backends=WITH_STREAMS)
def a_missing_card_is_an_error(rig: Rig) -> None:
    """A GPU that does not exist is an error."""
    with raises(RuntimeError, rig.cuda_says("invalid device ordinal")):
        torch.ones(1, device=torch.device(rig.kind, rig.count))


@check(backends=(*CUDA_LIKE, "npu"))
def a_new_thread_starts_on_card_0_and_the_default_stream(rig: Rig) -> None:
    """A new thread starts on GPU 0 and the default stream."""
    seen = []
    with rig.api.stream(rig.api.Stream(rig.count - 1)):
        thread = threading.Thread(target=lambda: seen.append(rig.api.current_stream()))
        thread.start()
        thread.join()
    expect("its stream", seen, [rig.api.default_stream(0)])


def _use_the_card(rig: Rig) -> None:
    with raises(RuntimeError, rig.cuda_says("Cannot re-initialize CUDA in forked subprocess")):
        torch.ones(1, device=rig.card)


@check(backends=WITH_STREAMS, platforms=CAN_FORK)
def a_forked_child_cannot_use_the_card(rig: Rig) -> None:
    """A child that was forked after the runtime started cannot use it."""
    rig.api.init()
    child = multiprocessing.get_context("fork").Process(target=_use_the_card, args=(rig,))
    child.start()
    child.join(30)
    child.kill()
    expect("the child was refused", child.exitcode == 0, True)


@check(backends=CUDA_LIKE)
def a_card_that_has_been_used_has_a_context(rig: Rig) -> None:
    """A GPU that has been used has a context."""
    torch.ones(1, device=rig.card)
    expect("it has one", _torch_private.has_context(rig.card), True)
