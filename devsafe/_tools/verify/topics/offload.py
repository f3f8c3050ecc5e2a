"""What offloading an FSDP2 model without blocking does to a short shard. verl 0.9.1 offloads in this way."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect
from devsafe._tools.verify.rig import Rig

# The weight's rows, which two ranks divide, and whether the offload is non-blocking.
OFFLOADS = {
    "uneven, non-blocking as in verl 0.9.1": (1023, True),
    "uneven, blocking as in verl 0.9.0": (1023, False),
    "even, non-blocking": (1024, True),
}


@contextlib.contextmanager
def _as_last_of_two_ranks() -> Iterator[None]:
    """An offload has no collective, so the other rank need not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        yield
    finally:
        dist.destroy_process_group()


@check(OFFLOADS, backends=CUDA_LIKE)
def a_non_blocking_offload_loses_a_short_shard(rig: Rig, case: str) -> str:
    """FSDP2 pads a short shard on the host before its download has landed, and a later wait does not mend it."""
    from torch.distributed.fsdp import fully_shard

    rows, non_blocking = OFFLOADS[case]
    with _as_last_of_two_ranks(), torch.no_grad():
        model = torch.nn.Linear(64, rows, bias=False, device=rig.card)
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh(rig.kind, (2,)))
        # The first round loads kernels and allocates pinned memory, and either may wait.
        for value in (1.0, 2.0):
            _shard(model).fill_(value)
            rig.stall()
            model.to("cpu", non_blocking=non_blocking)
            rig.wait()
            model.to(rig.card)
            wrong = int((_shard(model) != value).sum())
    expect("the shard has lost values", wrong > 0, non_blocking and rows % 2 == 1)
    return f"{wrong} of {_shard(model).numel()} values were lost"


def _shard(model: torch.nn.Module) -> torch.Tensor:
    return model.state_dict()["weight"].to_local()
