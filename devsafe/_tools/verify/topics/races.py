"""What work on two streams computes when nothing orders it."""

import torch

from devsafe._tools.verify.checks import WITH_STREAMS, check, expect
from devsafe._tools.verify.rig import Rig

ORDERS = ("ordered", "unordered")
_SIZE = 4096


def _filled(rig: Rig, *values: float) -> list[torch.Tensor]:
    tensors = [torch.full((_SIZE,), value, device=rig.card) for value in values]
    tensors[0].add_(0).clone().fill_(0).sum().item()  # Loading a kernel for the first time waits.
    return tensors


@check(ORDERS, backends=WITH_STREAMS)
def a_reader_overtakes_another_streams_write(rig: Rig, order: str) -> None:
    """A kernel reads the old values, unless its stream waits for the one that writes them."""
    side, (weights, packed) = rig.api.Stream(), _filled(rig, 1.0, 0.0)
    rig.stall()
    weights.add_(1)
    if order == "ordered":
        side.wait_stream(rig.api.current_stream())
    with rig.api.stream(side):
        packed.copy_(weights)
    rig.wait()
    expect("what was read", packed[0].item(), 2 if order == "ordered" else 1)
    expect("what was written", weights[0].item(), 2)


@check(ORDERS, backends=WITH_STREAMS)
def a_writer_overtakes_another_streams_read(rig: Rig, order: str) -> None:
    """A refill reaches a kernel that was launched before it on another stream, unless it waits for that."""
    side, (bucket, reduced) = rig.api.Stream(), _filled(rig, 1.0, 0.0)
    with rig.api.stream(side):
        rig.stall()
        reduced.copy_(bucket)
    if order == "ordered":
        rig.api.current_stream().wait_stream(side)
    bucket.fill_(2)
    rig.wait()
    expect("what was read", reduced[0].item(), 1 if order == "ordered" else 2)


@check(("dropped", "resized", "recorded"), backends=WITH_STREAMS)
def freed_memory_is_reused_under_another_stream(rig: Rig, how: str) -> None:
    """Memory that is freed goes to the next tensor while another stream reads it, unless that was recorded."""
    side, (source, target) = rig.api.Stream(), _filled(rig, 1.0, 0.0)
    with rig.api.stream(side):
        rig.stall()
        target.copy_(source)
    if how == "recorded":
        source.record_stream(side)
    if how == "resized":
        source.untyped_storage().resize_(0)
    else:
        del source
    # Several, since the allocator may have other blocks of this size to hand out first.
    successors = [torch.full((_SIZE,), 2.0, device=rig.card) for _ in range(16)]
    rig.wait()
    expect("what was read", target[0].item(), 1 if how == "recorded" else 2)
    expect("the new tensors", torch.stack(successors).unique().tolist(), [2])


@check(
    (
        "torch.arange(2.0, size + 2, device=card)",
        "torch.full((size,), 2.0, out=empty)",
        "empty.resize_(size).fill_(2)",
    ),
    backends=WITH_STREAMS,
)
def a_resize_takes_freed_memory_too(rig: Rig, expression: str) -> None:
    """A tensor that gets its memory from a resize takes freed memory like any other."""

    def make() -> torch.Tensor:
        empty = torch.empty(0, device=rig.card)
        return eval(expression, {"torch": torch, "size": _SIZE, "card": rig.card, "empty": empty})

    make()  # Loading a kernel for the first time waits.
    side, (source, target) = rig.api.Stream(), _filled(rig, 1.0, 0.0)
    with rig.api.stream(side):
        rig.stall()
        target.copy_(source)
    del source
    successors = [make() for _ in range(16)]
    rig.wait()
    expect("what was read", target[0].item(), successors[0][0].item())


@check(backends=("cuda",))
def streams_come_from_a_pool(rig: Rig) -> None:
    """Stream() hands out the same 32 streams in turn."""
    streams = [rig.api.Stream() for _ in range(40)]
    expect("different streams among 40", len({stream.stream_id for stream in streams}), 32)
