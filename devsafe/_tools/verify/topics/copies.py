"""When a non-blocking copy lands, and what the host sees until then."""

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, WITH_STREAMS, check, expect
from devsafe._tools.verify.rig import Rig
from devsafe._tools.verify.topics.mixing import operands

WAITS = (
    "card[0].item()",
    "card.cpu()",
    "host.to(card.device)",
    "card.nonzero()",
    "card[mask]",
    "card[index]",
    "card.unique()",
    "torch.linalg.eigh(card.diag())",
    "torch.linalg.eigvals(card.diag())",
    "torch.linalg.svd(card.diag())",
    "torch.normal(card, card)",
    "card.clone().bernoulli_(host / 2)",
)
DOES_NOT_WAIT = (
    "card + 1",
    "card[card_index]",
    "card + host[0]",
    "card.multinomial(1)",
    "functional.one_hot(card_index, 3)",
    "card[:0].cpu()",
    "card.repeat_interleave(torch.ones_like(card, dtype=torch.int64), output_size=3)",
    "host.to(card.device, non_blocking=True)",
)


def _landed(target: torch.Tensor) -> bool:
    return all(target.tolist())


@check(backends=WITH_STREAMS)
def an_early_read_sees_a_recycled_block(rig: Rig) -> None:
    """An early read of a download sees what its recycled pinned block held before."""
    early = []
    for step in (1.0, 2.0, 3.0, 4.0):
        source = torch.full((100_003,), step, device=rig.card)
        rig.stall()
        host = source.to("cpu", non_blocking=True)
        early.append(host[0].item())
        rig.wait()
        expect("the download is pinned", host.is_pinned(), True)
        expect("its value after a wait", host[0].item(), step)
        del host
    expect("the early reads of steps 2 to 4", early[1:], [1.0, 2.0, 3.0])


@check()
def a_download_lands_at_a_wait_on_its_device(rig: Rig) -> None:
    """A non-blocking download is unfinished until its device is waited for."""
    target = rig.download()
    expect("landed before the wait", _landed(target), False)
    rig.wait()
    expect("landed after the wait", _landed(target), True)


@check(WAITS + DOES_NOT_WAIT)
def which_operations_wait_for_the_stream(rig: Rig, expression: str) -> None:
    """Only operations that bring a value to the host, or block, wait for the stream."""
    names = operands(rig)
    eval(expression, names)  # Loading a kernel for the first time waits too.
    target = rig.download()
    eval(expression, names)
    landed = _landed(target)
    rig.wait()
    expect("an earlier download has landed", landed, expression in WAITS)


@check(backends=WITH_STREAMS)
def only_the_right_stream_or_a_later_event_finishes_a_copy(rig: Rig) -> None:
    """Only its own stream or a later event finishes a copy."""
    side, earlier, later = rig.api.Stream(), rig.api.Event(), rig.api.Event()
    earlier.record(side)
    with rig.api.stream(side):
        target = rig.download()
    later.record(side)
    rig.api.current_stream().synchronize()
    earlier.synchronize()
    rig.api.current_stream().wait_event(later)  # This orders the GPU, not the host.
    expect("landed, and its event done, too early", (_landed(target), later.query()), (False, False))
    rig.api.current_stream().synchronize()
    expect("landed, and its event done, at last", (_landed(target), later.query()), (True, True))


@check(backends=WITH_STREAMS)
def a_device_wait_covers_every_stream(rig: Rig) -> None:
    """A wait on a device covers all its streams."""
    with rig.api.stream(rig.api.Stream()):
        target = rig.download()
    rig.api.synchronize()
    expect("landed", _landed(target), True)


@check(backends=WITH_STREAMS)
def polling_ends(rig: Rig) -> None:
    """Polling a stream ends, with its copy finished."""
    target = rig.download()
    while not rig.api.current_stream().query():
        pass
    expect("landed", _landed(target), True)


@check(cards=2)
def a_wait_on_another_card_finishes_nothing(rig: Rig) -> None:
    """A wait on another GPU finishes nothing."""
    rig.wait(0)  # Making GPU 0's context could outlast the stall.
    target = rig.download(1)
    rig.wait(0)
    expect("landed after a wait on GPU 0", _landed(target), False)
    rig.wait(1)
    expect("landed after a wait on its own GPU", _landed(target), True)


@check()
def a_download_takes_the_values_of_its_place_in_the_stream(rig: Rig) -> None:
    """A download takes the values of its place in the stream."""
    source = torch.ones(8, device=rig.card)
    rig.stall()
    host = source.to("cpu", non_blocking=True)
    source.fill_(2)
    back = host.to(rig.card, non_blocking=True)
    expect("the sum after a round trip", back.sum().item(), 8)


@check(("pageable", "scattered"), backends=WITH_STREAMS)
def a_download_into_pageable_or_scattered_memory_blocks(rig: Rig, memory: str) -> None:
    """A download into pageable or scattered memory blocks."""
    source, target = torch.ones(4, 2, device=rig.card), torch.zeros(4, 2)
    if memory == "scattered":
        target = torch.zeros(4, 4).pin_memory()[:, :2]
    rig.stall()
    expect("landed at once", bool(target.copy_(source, non_blocking=True).all()), True)


@check(("pinned", "pageable"), backends=WITH_STREAMS)
def an_upload_reads_a_pinned_source_late(rig: Rig, memory: str) -> None:
    """An upload reads a pinned source late, and a pageable one at once."""
    source, target = torch.ones(16, pin_memory=memory == "pinned"), torch.empty(16, device=rig.card)
    rig.stall()
    target.copy_(source, non_blocking=True)
    source.fill_(2)
    expect("a later write arrived", target.tolist() == [2] * 16, memory == "pinned")
    expect("one of the two values arrived whole", target.tolist() in ([1] * 16, [2] * 16), True)


@check(backends=WITH_STREAMS)
def a_kernel_on_another_stream_does_not_wait_for_an_upload(rig: Rig) -> None:
    """A kernel on another stream does not wait for an upload."""
    source, target = torch.ones(16).pin_memory(), torch.zeros(16, device=rig.card)
    expect("the sum at first", target.sum().item(), 0)
    side = rig.api.Stream()
    with rig.api.stream(side):
        rig.stall()
        target.copy_(source, non_blocking=True)
    expect("the sum without a wait", target.sum().item(), 0)
    rig.api.current_stream().wait_stream(side)
    expect("the sum after wait_stream", target.sum().item(), 16)


@check(("conj", "_neg_view"), backends=CUDA_LIKE)
def a_copy_reaches_a_lazy_view(rig: Rig, method: str) -> None:
    """A copy into a conjugated or negated view writes to its memory, in either direction."""
    values = torch.tensor([1 + 2j, 3 + 4j])
    for non_blocking in (False, True):
        on_card = getattr(torch.zeros_like(values, device=rig.card), method)()
        on_host = getattr(torch.zeros_like(values).pin_memory(), method)()
        on_host.copy_(on_card.copy_(values.pin_memory(), non_blocking), non_blocking)
        rig.wait()
        expect("both views", [on_card.cpu().equal(values), on_host.equal(values)], [True, True])
