"""A card's capacity, and how it is counted."""

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, WITH_STREAMS, check, expect, raises
from devsafe._tools.verify.processes import peer
from devsafe._tools.verify.rig import Rig

_held: list[torch.Tensor] = []


@check(backends=WITH_STREAMS)
def capacity_is_finite_and_the_card_survives(rig: Rig) -> None:
    """More than a card holds is refused, and the card works afterwards."""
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


def _hold(rig: Rig, nbytes: int) -> None:
    _held.append(torch.empty(nbytes, dtype=torch.uint8, device=rig.card))


@check(backends=(*CUDA_LIKE, "npu"))
def processes_share_the_capacity_of_a_card(rig: Rig) -> None:
    """Processes share a card's capacity, and a killed one's memory comes back."""
    nbytes = 2**28
    free = rig.api.mem_get_info(0)[0]
    with peer() as other:
        other.call(_hold, rig, nbytes)
        expect("another process's tensor is counted", rig.api.mem_get_info(0)[0] <= free - nbytes, True)
        other.kill()
    expect("its memory is back", rig.api.mem_get_info(0)[0] > free - nbytes, True)
