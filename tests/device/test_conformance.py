"""Each behaviour that the simulator models, stated so that a real card can contradict it."""

import multiprocessing
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.nn import functional

from tests.processes import run

MIXTURES = {
    "card + host": "card + host",
    "host + card": "host + card",
    "host + 0-dim card": "host + card[0]",
    "into a 0-dim host": "host[0].add_(card[0])",
    "cat": "torch.cat([card, host])",
    "mm": "card[None] @ host[:, None]",
    "gather": "card.gather(0, index)",
    "embedding": "functional.embedding(index, card[:, None])",
    "index_put values": "card.index_put_((index,), host[:2])",
    "where": "torch.where(host > 0, card, card)",
    "0-dim loss target": "functional.mse_loss(card[0], host[0])",
    "0-dim clamp bound": "torch.clamp(card, min=host[0])",
    "foreach": "torch._foreach_add([card], [host])",
}
EXCEPTIONS = [
    "card + host[0]",
    "host[0] * card",
    "card[index]",
    "card[host > 0]",
    "card.index_put_((index,), host[0])",
    "card.masked_fill_(card > 0, host[0])",
    "card.fill_(host[0])",
    "torch.where(card > 0, card, host[0])",
    "card.copy_(host)",
]
WAITS = [
    "card[0].item()",
    "card.cpu()",
    "host.cuda()",
    "card.nonzero()",
    "card[mask]",
    "card[index]",
    "card.unique()",
]
DOES_NOT_WAIT = [
    "card + 1",
    "card[card_index]",
    "card + host[0]",
    "card.multinomial(1)",
    "functional.one_hot(card_index, 3)",
    "card[:0].cpu()",
    "host.to('cuda', non_blocking=True)",
]


@pytest.fixture
def names():
    card, index = torch.ones(3, device="cuda"), torch.tensor([0, 1])
    operands = {
        "card": card,
        "host": torch.ones(3),
        "index": index,
        "card_index": index.cuda(),
        "mask": card > 0,
    }
    return {"torch": torch, "functional": functional, **operands}


@pytest.fixture
def download(stall):
    """Starts a copy of ones over a pinned buffer of zeros, behind slow work."""

    def download(device="cuda"):
        source, target = torch.ones(256, device=device), torch.zeros(256).pin_memory()
        stall(device)
        target.copy_(source, non_blocking=True)
        return target.numpy()

    return download


@pytest.mark.parametrize("name", MIXTURES)
def test_mixing_devices_raises(names, name):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        eval(MIXTURES[name], names)


@pytest.mark.parametrize("expression", EXCEPTIONS)
def test_host_scalars_indices_and_copies_may_mix(names, expression):
    assert eval(expression, names).is_cuda


def test_a_host_tensor_takes_no_device_index(names):
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        names["host"][names["card_index"]]


def test_a_missing_card_is_an_error():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=f"cuda:{torch.cuda.device_count()}")


def test_capacity_is_finite_and_the_card_survives():
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate"):
        torch.empty(torch.cuda.get_device_properties(0).total_memory + 1, dtype=torch.uint8, device="cuda")
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_memory_is_counted_in_blocks_of_512_bytes():
    before = torch.cuda.memory_allocated()
    x = torch.empty(513, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() - before == 1024
    del x
    assert torch.cuda.memory_allocated() == before


def test_an_early_read_sees_the_previous_contents_of_a_recycled_block(stall):
    early = []
    for step in (1.0, 2.0, 3.0, 4.0):
        source = torch.full((100_003,), step, device="cuda")
        stall()
        host = source.to("cpu", non_blocking=True)
        early.append(host[0].item())
        torch.cuda.synchronize()
        assert host.is_pinned() and host[0].item() == step
        del host
    assert early[1:] == [1.0, 2.0, 3.0]


@pytest.mark.parametrize("expression", WAITS + DOES_NOT_WAIT)
def test_which_operations_wait_for_the_stream(names, download, expression):
    eval(expression, names)  # loading a kernel for the first time waits too
    target = download()
    eval(expression, names)
    assert target.all() == (expression in WAITS)


def test_only_the_right_stream_or_a_later_event_finishes_a_copy(download):
    side, earlier, later = torch.cuda.Stream(), torch.cuda.Event(), torch.cuda.Event()
    earlier.record(side)
    with torch.cuda.stream(side):
        target = download()
    later.record(side)
    torch.cuda.current_stream().synchronize()
    earlier.synchronize()
    torch.cuda.current_stream().wait_event(later)  # orders the card, not the host
    assert not target.any() and not later.query()
    torch.cuda.current_stream().synchronize()
    assert target.all() and later.query()


def test_a_device_wait_covers_every_stream(download):
    with torch.cuda.stream(torch.cuda.Stream()):
        target = download()
    torch.cuda.synchronize()
    assert target.all()


def test_polling_ends(download):
    target = download()
    while not torch.cuda.current_stream().query():
        pass
    assert target.all()


def test_a_wait_on_another_card_finishes_nothing(two_cards, download):
    target = download("cuda:1")
    torch.cuda.synchronize(0)
    assert not target.any()
    torch.cuda.synchronize(1)
    assert target.all()


def test_a_download_takes_the_values_of_its_place_in_the_stream(stall):
    source = torch.ones(8, device="cuda")
    stall()
    host = source.to("cpu", non_blocking=True)
    source.fill_(2)
    back = host.to("cuda", non_blocking=True)
    assert back.sum().item() == 8


@pytest.mark.parametrize("target", [lambda: torch.zeros(4, 2), lambda: torch.zeros(4, 4).pin_memory()[:, :2]])
def test_a_download_into_pageable_or_scattered_memory_blocks(stall, target):
    source, host = torch.ones(4, 2, device="cuda"), target()
    stall()
    assert host.copy_(source, non_blocking=True).all()


@pytest.mark.parametrize(("pinned", "arrives"), [(True, 2), (False, 1)])
def test_an_upload_reads_a_pinned_source_late(stall, pinned, arrives):
    source, target = torch.ones(16, pin_memory=pinned), torch.empty(16, device="cuda")
    stall()
    target.copy_(source, non_blocking=True)
    source.fill_(2)
    assert target.tolist() == [arrives] * 16


def test_a_kernel_on_another_stream_does_not_wait_for_an_upload(stall):
    source, target = torch.ones(16).pin_memory(), torch.zeros(16, device="cuda")
    assert target.sum().item() == 0
    with torch.cuda.stream(side := torch.cuda.Stream()):
        stall()
        target.copy_(source, non_blocking=True)
    assert target.sum().item() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert target.sum().item() == 16


def test_a_new_thread_starts_on_card_0_and_the_default_stream():
    seen = []
    with torch.cuda.stream(torch.cuda.Stream(torch.cuda.device_count() - 1)):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream()))
        thread.start()
        thread.join()
    assert seen == [torch.cuda.default_stream(0)]


def test_visibility_masks():
    count, uuid = torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid
    program = """
import os, sys, torch
for mask in sys.argv[1:]:
    if not os.fork():
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        print(torch.accelerator.device_count() if torch.cuda.is_available() else 0, flush=True)
        os._exit(0)
    os.wait()
"""
    masks = {"0": 1, "": 0, "-1": 0, "0,0": 0, " 0": 1, "0x": 1, "0,": 1, f"0,{count}": 1, f"{count},0": 0}
    masks[f"GPU-{uuid}"[:12]] = 1
    assert dict(zip(masks, map(int, run("-c", program, *masks).stdout.split()), strict=True)) == masks


def receive(pipe):
    tensor = pipe.recv()
    tensor.add_(1)
    own = torch.ones(2**28, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="received from another process"):
        ForkingPickler.dumps(tensor)
    del tensor
    pipe.send(own.numel())
    pipe.recv()


def test_processes_share_memory_by_handle_and_the_capacity_of_a_card():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=receive, args=(theirs,))
    child.start()
    theirs.close()
    try:
        tensor = torch.ones(4, device="cuda")
        free = torch.cuda.mem_get_info()[0]
        ours.send(tensor)
        taken = ours.recv()
        assert tensor.tolist() == [2] * 4
        assert torch.cuda.mem_get_info()[0] <= free - taken
    finally:
        child.kill()
        child.join()
    assert torch.cuda.mem_get_info()[0] > free - taken


def test_the_exporter_cannot_open_its_own_handle():
    with pytest.raises(RuntimeError, match="invalid device context"):
        pickle.loads(ForkingPickler.dumps(torch.ones(4, device="cuda")))


def use_the_card():
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        torch.ones(1, device="cuda")


def test_a_forked_child_cannot_use_the_card():
    torch.cuda.init()
    child = multiprocessing.get_context("fork").Process(target=use_the_card)
    child.start()
    child.join()
    assert child.exitcode == 0
