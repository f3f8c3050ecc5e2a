"""A GPU's capacity, and how it is counted."""

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, WITH_STREAMS, check, expect, raises
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

_LARGE = 2**26  # Such a tensor has a segment to itself.
_held: list[torch.Tensor] = []


@check(backends=WITH_STREAMS)
def capacity_is_finite_and_the_card_survives(rig: Rig) -> None:
    """More than a GPU holds is refused, and the GPU works afterwards."""
    capacity = rig.api.get_device_properties(0).total_memory
    with raises(torch.OutOfMemoryError, rig.cuda_says("CUDA out of memory. Tried to allocate")):
        torch.empty(capacity + 1, dtype=torch.uint8, device=rig.card)
    expect("a sum afterwards", torch.ones(2, device=rig.card).sum().item(), 2)


@check(backends=WITH_STREAMS)
def memory_is_counted_in_blocks_of_512_bytes(rig: Rig) -> None:
    """Memory is counted in blocks of 512 bytes."""
    before = rig.api.memory_allocated(0)
    tensor = torch.empty(513, dtype=torch.uint8, device=rig.card)
    expect("the bytes counted for 513", rig.api.memory_allocated(0) - before, 1024)
    del tensor
    expect("the bytes counted once it is freed", rig.api.memory_allocated(0) - before, 0)


def _allocate_and_drop(rig: Rig, nbytes: int) -> int:
    """Returns how many large blocks are reserved afterwards."""
    torch.empty(nbytes, dtype=torch.uint8, device=rig.card)
    return rig.api.memory_reserved(0) // _LARGE


def _reserved_after_each_step(rig: Rig) -> list[int]:
    blocks = [_allocate_and_drop(rig, _LARGE), _allocate_and_drop(rig, _LARGE // 2)]
    with rig.api.stream(rig.api.Stream()):
        blocks.append(_allocate_and_drop(rig, _LARGE))
    blocks.append(_allocate_and_drop(rig, 2 * _LARGE))
    rig.api.empty_cache()
    return [*blocks, rig.api.memory_reserved(0) // _LARGE]


@check(backends=(*CUDA_LIKE, "npu"))
def freed_memory_stays_reserved_by_its_stream(rig: Rig) -> None:
    """Freed memory stays reserved until `empty_cache()`, and serves only its own stream's tensors that fit."""
    with peer() as other:
        expect("the blocks reserved", other.call(_reserved_after_each_step, rig), [1, 1, 2, 4, 0])


@check(backends=CUDA_LIKE, platforms=("linux",))
def a_full_card_empties_the_cache(rig: Rig) -> None:
    """An allocation that would fail frees the cache first."""
    rig.api.empty_cache()
    share = rig.api.memory_reserved(0) + 2.5 * _LARGE
    retries = rig.api.memory_stats(0).get("num_alloc_retries", 0)
    rig.api.set_per_process_memory_fraction(share / rig.api.get_device_properties(0).total_memory, 0)
    try:
        _allocate_and_drop(rig, _LARGE)
        _allocate_and_drop(rig, 2 * _LARGE)
    finally:
        rig.api.set_per_process_memory_fraction(1.0, 0)
        rig.api.empty_cache()
    expect("the retries", rig.api.memory_stats(0)["num_alloc_retries"] - retries, 1)


def _empty_cache(rig: Rig) -> None:
    rig.api.empty_cache()


@check(backends=(*CUDA_LIKE, "npu"))
def a_cache_is_closed_to_other_processes(rig: Rig) -> None:
    """Another process cannot have cached memory until its owner calls `empty_cache()`."""
    with peer() as trainer:
        trainer.call(_allocate_and_drop, rig, _LARGE)
        free = rig.api.mem_get_info(0)[0]
        trainer.call(_empty_cache, rig)
        expect("its memory came back only now", rig.api.mem_get_info(0)[0] - free >= _LARGE, True)


def _hold(rig: Rig, nbytes: int) -> None:
    _held.append(torch.empty(nbytes, dtype=torch.uint8, device=rig.card))


@check(backends=(*CUDA_LIKE, "npu"))
def processes_share_the_capacity_of_a_card(rig: Rig) -> None:
    """Processes share a GPU's capacity, and a killed one's memory comes back."""
    nbytes = 2**28
    free = rig.api.mem_get_info(0)[0]
    with peer() as other:
        other.call(_hold, rig, nbytes)
        expect("another process's tensor is counted", rig.api.mem_get_info(0)[0] <= free - nbytes, True)
        other.kill()
    expect("its memory is back", rig.api.mem_get_info(0)[0] > free - nbytes, True)
