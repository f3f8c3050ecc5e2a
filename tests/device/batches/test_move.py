"""`move` and its relatives on a card."""

import contextlib
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from devsafe import DeviceMismatchError, DeviceResolutionError, check_device, move, move_async, synchronize
from devsafe._core._backend import side_stream

LARGE = 2**18  # elements; too many to be packed
both_sizes = pytest.mark.parametrize("size", [100, LARGE], ids=["packed", "alone"])
both_movers = pytest.mark.parametrize(
    "mover", [move, lambda *args, **kwargs: move_async(*args, **kwargs).wait()], ids=["move", "move_async"]
)


def ragged(device="cpu"):
    dtypes = [torch.int64, torch.bool, *[torch.float32] * 5]
    lengths = torch.randint(1, 300, (512,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = {
        f"key{key}": (torch.arange(sum(lengths)) % 97 + key).to(dtype) for key, dtype in enumerate(dtypes)
    }
    return {key: list(row.to(device).split(lengths)) for key, row in rows.items()}


class Crossings(TorchDispatchMode):
    """Records the host end of every copy between the host and a card."""

    def __init__(self):
        super().__init__()
        self.host_ends = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        ends = args[:2] if name == "copy_" else (args[0], result) if name in ("to", "_to_copy") else ()
        if len({end.is_cpu for end in ends}) == 2:
            host = next(end for end in ends if end.is_cpu)
            self.host_ends.append((host.data_ptr(), host.nbytes, host.is_pinned()))
        return result


def awkward_tensors():
    block = torch.arange(120.0).reshape(2, 3, 4, 5)
    z = torch.tensor([1 + 2j, 3 - 4j])
    return [
        *(torch.arange(7).to(dtype) for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.float64)),
        *(torch.tensor(3.0), torch.ones(0), torch.ones(2, 0, dtype=torch.int16), block, block[0, 0].t()),
        *(block.contiguous(memory_format=torch.channels_last), block[:, ::2], block.flatten()[::7]),
        *(
            torch.ones(1).expand(3, 4),
            z,
            z.conj(),
            z.conj().imag,
            torch.arange(2.0 * LARGE).reshape(2, -1).t(),
        ),
    ]


@both_movers
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_results_equal_those_of_to(mover, dtype):
    batch = awkward_tensors()
    for device in ("cuda:0", "cpu"):
        moved = mover(batch, device, dtype=dtype)
        for source, result in zip(batch, moved, strict=True):
            expected = source.to(device, dtype if source.is_floating_point() else None)
            assert (result.device, result.dtype, result.shape) == (
                expected.device,
                expected.dtype,
                source.shape,
            )
            assert result.stride() == expected.stride() or not result.numel()
            assert result.cpu().equal(expected.cpu())
        batch = moved


@both_movers
def test_packing_keeps_every_bit(mover):
    bits = torch.randint(-(2**15), 2**15, (4, 4096), generator=torch.Generator().manual_seed(0)).to(
        torch.int16
    )
    batch = [row.view(dtype) for row in bits for dtype in (torch.float16, torch.bfloat16, torch.float32)]
    for before, after in zip(batch, mover(mover(batch, "cuda"), "cpu"), strict=True):
        assert after.view(torch.int16).equal(before.view(torch.int16))


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_small_tensors_cross_together_and_own_their_memory(source, target):
    batch = ragged(source)
    with Crossings() as crossings:
        moved = move(batch, target)
    assert [pinned for _, _, pinned in crossings.host_ends] == [True]
    check_device(moved, target)
    for key, tensors in moved.items():
        assert [len(x) for x in tensors] == [len(x) for x in batch[key]]
        assert torch.cat(tensors).cpu().equal(torch.cat(batch[key]).cpu())
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in tensors)
    assert not moved["key0"][0].is_pinned()


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_small_tensors_cross_together_whatever_their_strides(source, target):
    image = torch.arange(24.0, device=source).view(2, 3, 4)
    batch = [image, image.permute(2, 0, 1), image[:, ::2], image[0, 0, 0], image[:1].expand(5, 3, 4)]
    with Crossings() as crossings:
        moved = move(batch, target)
    assert len(crossings.host_ends) == 1
    torch.testing.assert_close(moved, [x.to(target) for x in batch], check_stride=True, rtol=0, atol=0)


def test_an_async_download_of_large_tensors_waits_for_nothing(stall):
    batch = [torch.full((LARGE,), float(value), device="cuda") for value in range(4)]
    move_async(batch, "cpu").wait()  # A first use may block.
    stall()
    transfer = move_async(batch, "cpu")
    assert not torch.cuda.current_stream().query()
    assert [(x.is_pinned(), x.unique().item()) for x in transfer.wait()] == [(True, n) for n in range(4)]


def test_the_pinned_buffer_is_bounded_and_reused():
    batch = [torch.full((2**16,), float(index)) for index in range(600)]  # 150 MiB
    with Crossings() as crossings:
        for _ in range(3):
            moved = move(batch, "cuda")
    assert torch.stack([x[-1] for x in moved]).tolist() == list(range(600))
    assert max(nbytes for _, nbytes, _ in crossings.host_ends) <= 64 * 2**20
    assert len({address for address, _, _ in crossings.host_ends}) <= 2


@both_movers
def test_tensors_in_place_cost_no_copy_and_no_wait(mover, stall):
    batch = [torch.ones(3, device="cuda"), torch.ones(3, device="cuda")]
    torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    stall()
    late = batch[0].to("cpu", non_blocking=True)
    moved = mover(batch, "cuda")
    assert not torch.cuda.current_stream().query()
    assert all(after is before for after, before in zip(moved, batch, strict=True))
    synchronize(batch)
    assert late.tolist() == [1, 1, 1]


@both_movers
@both_sizes
def test_host_results_are_complete_on_return(mover, size, stall):
    """verl#3222, tensordict#725, pytorch-lightning#11287, SteptronOss#38"""
    batch = [torch.zeros(size, device="cuda") for _ in range(2)]
    for step in range(1, 4):
        stall()
        for tensor in batch:
            tensor.add_(1)
        received = pickle.loads(pickle.dumps(mover(batch, "cpu")))
        assert all(tensor.eq(step).all() for tensor in received)


@both_movers
@both_sizes
@pytest.mark.usefixtures("two_cards")
def test_each_source_card_is_waited_for_whichever_is_current(mover, size, stall):
    """gpt-fast#113"""
    batch = [torch.full((size,), index + 5.0, device=f"cuda:{index % 2}") for index in range(4)]
    stall(1)
    assert [tensor[-1].item() for tensor in mover(batch, "cpu")] == [5, 6, 7, 8]
    assert torch.cuda.current_device() == 0


@both_movers
@both_sizes
def test_the_source_may_be_overwritten_or_dropped_on_return(mover, size, stall):
    """tokenspeed#376, pytorch#139550"""
    pinned = [torch.ones(size).pin_memory() for _ in range(2)]
    stall()
    first = mover(pinned, "cuda")
    for tensor in pinned:
        tensor.fill_(2)
    stall()
    second = mover([torch.full((size,), 3.0) for _ in range(2)], "cuda")
    mover(pinned, "cuda")
    assert [tensor.cpu().unique().item() for tensor in first + second] == [1, 1, 3, 3]


@both_movers
@both_sizes
@pytest.mark.usefixtures("two_cards")
def test_between_cards(mover, size, stall):
    batch = [torch.full((size,), 4.0, device="cuda:0") for _ in range(2)] + [torch.full((size,), 4.0)]
    stall(0)
    moved = mover(batch, "cuda:1")
    for tensor in batch:
        tensor.zero_()
    check_device(moved, "cuda:1")
    assert all(tensor.cpu().eq(4).all() for tensor in moved)


@both_sizes
def test_an_async_upload_neither_waits_for_compute_nor_loses_its_pageable_source(size, stall):
    move_async([torch.ones(size).pin_memory() for _ in range(2)], "cuda").wait()  # A first use may block.
    batch = [torch.full((size,), 7.0) for _ in range(2)]
    source, value = weakref.ref(batch[0]), torch.ones(1, device="cuda")
    stall()
    late = value.to("cpu", non_blocking=True)
    transfer = move_async(batch, "cuda")
    del batch
    assert source() is not None
    moved = transfer.wait()
    assert not torch.cuda.current_stream().query()
    assert source() is None
    assert all(tensor.cpu().eq(7).all() for tensor in moved)
    assert late.item() == 1


@both_sizes
def test_an_async_upload_of_pinned_memory_does_not_wait_for_later_compute(size, stall):
    batch = [torch.full((size,), 7.0).pin_memory() for _ in range(2)]
    source, value = weakref.ref(batch[0]), torch.ones(1, device="cuda")
    move_async(batch, "cuda").wait()  # A first use may block.
    value.to("cpu", non_blocking=True)
    transfer = move_async(batch, "cuda")
    del batch
    stall()
    late = value.to("cpu", non_blocking=True)
    assert source() is not None
    moved = transfer.wait()
    assert not torch.cuda.current_stream().query()
    assert source() is None
    assert all(tensor.cpu().eq(7).all() for tensor in moved)
    assert late.item() == 1


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
@both_movers
def test_a_large_tensor_crosses_in_chunks(mover, source, target, monkeypatch):
    monkeypatch.setattr("devsafe._core.tensors._pump.CHUNK_BYTES", 2**18)
    batch = [torch.arange(3.0 * LARGE, device=source).view(shape) for shape in [(-1,), (2, -1), (-1, 3)]]
    batch.append(batch[1].t())
    with Crossings() as crossings:
        moved = mover(batch, target)
    assert {(nbytes <= 2**18, pinned) for _, nbytes, pinned in crossings.host_ends} == {(True, True)}
    torch.testing.assert_close(moved, batch, check_device=False, check_stride=True, rtol=0, atol=0)


def test_packing_under_autocast():
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("cuda", torch.bfloat16):
        there = move([torch.ones(2).half(), torch.ones(2).half()], "cuda", dtype=torch.float32)
        back = move(move(there, "cuda", dtype=torch.half), "cpu", dtype=torch.float64)
    assert [(x.dtype, x.tolist()) for x in back] == [(torch.float64, [1, 1])] * 2


def test_transfers_in_flight_do_not_share_a_buffer(stall):
    batches = [[torch.full((9,), float(step), device="cuda") for _ in range(2)] for step in range(4)]
    stall()
    transfers = [move_async(batch, "cpu") for batch in batches]
    assert [transfer.wait()[1][0].item() for transfer in reversed(transfers)] == [3, 2, 1, 0]


def test_on_a_stream_of_the_callers_own(stall):
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = [torch.zeros(5, device="cuda") for _ in range(2)]
        stall()
        batch[1].add_(6)
        assert move(batch, "cpu")[1].tolist() == [6] * 5


@both_sizes
@pytest.mark.parametrize("called_on", ["that stream", "the default stream"])
def test_the_program_may_be_given_the_librarys_side_stream(size, called_on, stall):
    """torch hands out 32 streams in turn, and gives a freed block to the next tensor of its stream."""
    side = side_stream(torch.device("cuda", 0))
    theirs = next(stream for stream in [torch.cuda.Stream() for _ in range(32)] if stream == side)
    caller = theirs if called_on == "that stream" else torch.cuda.default_stream()

    def scribble():
        with torch.cuda.stream(theirs):
            for _ in range(2):
                torch.full((size,), -1.0, device="cuda")

    with torch.cuda.stream(theirs):
        stall()
    scribble()
    with torch.cuda.stream(caller):
        upload = move_async([torch.full((size,), 7.0) for _ in range(2)], "cuda")
        scribble()
        batch = upload.wait()
        stall()
        doubled = [tensor * 2 for tensor in batch]
        del upload, batch
        scribble()
        download = move_async(doubled, "cpu")
        del doubled
        scribble()
        assert all(tensor.eq(14).all() for tensor in download.wait())


@both_movers
def test_sources_are_freed_without_the_cycle_collector(mover):
    gc.collect()
    before = torch.cuda.memory_allocated()
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        mover({"xs": [[torch.ones(size, device="cuda") for size in (9, 9, LARGE)]]}, "cpu")
        assert torch.cuda.memory_allocated() == before


@both_movers
def test_gradients_flow(mover):
    weights = [torch.nn.Parameter(torch.ones(3)), torch.ones(3, requires_grad=True)]
    moved = mover([*weights, torch.ones(3), torch.ones(3)], "cuda")
    (2 * moved[0] + 3 * mover(moved, "cpu")[1].cuda()).sum().backward()
    assert [weight.grad.tolist() for weight in weights] == [[2] * 3, [3] * 3]
    with torch.no_grad():
        assert not any(tensor.requires_grad for tensor in mover(weights, "cuda"))
    with torch.inference_mode():
        assert mover(weights, "cuda")[0].is_inference()
    assert not mover([torch.ones(3), torch.ones(3)], "cuda")[0].is_inference()


def test_a_clients_rollout_reaches_the_loss():
    """miles#239"""
    rollout = {
        "tokens": [[1, 2, 3], [4, 5], [6]],
        "log_probs": [torch.tensor([-1.0, -2.0, -3.0], device="cuda"), torch.tensor([-4.0, -5.0]), [-6.0]],
        "images": [{"pixels": torch.ones(2, 2)}, None, None],
        "routing": [torch.zeros(3, 8, dtype=torch.int32)],
        "lengths": [3, 2, 1],
        "sequence": pack_sequence([torch.ones(2)]),
    }
    batch = move(rollout, "cuda", skip="routing", tensorize=["tokens", "log_probs"])
    assert (torch.cat(batch["tokens"]) * torch.cat(batch["log_probs"])).sum().item() == -91
    assert (batch["images"][0]["pixels"].is_cuda, batch["images"][1], batch["lengths"]) == (
        True,
        None,
        [3, 2, 1],
    )
    assert (batch["routing"][0].is_cpu, batch["sequence"].batch_sizes.is_cpu) == (True, True)


def test_a_host_batch_stays_on_the_host_beside_a_card():
    """verl#4962"""
    batch = move({"scores": [0.5], "groups": torch.zeros(1)}, "cpu", tensorize="scores")
    check_device(batch, "cpu")


@pytest.mark.usefixtures("two_cards")
def test_check_device_compares_cards():
    """astra-rl#13"""
    outputs = {name: torch.ones(2, device="cuda:1") for name in ("attacker", "baseline")}
    with pytest.raises(DeviceMismatchError, match=r"1 of 3 .* cuda:1\n  target  cuda:0"):
        check_device({**outputs, "target": torch.ones(2, device="cuda:0")})


@both_movers
@pytest.mark.usefixtures("two_cards")
def test_a_bare_name_is_the_callers_current_card(mover):
    torch.cuda.set_device(1)
    check_device(mover([torch.ones(2), torch.ones(2, device="cuda:0")], "cuda"), "cuda:1")
    assert torch.cuda.current_device() == 1


def test_wait_may_be_called_in_another_thread():
    transfer, results = move_async([torch.full((2,), 8.0), torch.ones(2)], "cuda"), []
    thread = threading.Thread(target=lambda: results.extend(transfer.wait()))
    thread.start()
    thread.join()
    assert results[0].tolist() == [8, 8]


def test_a_card_that_is_not_there():
    with pytest.raises(DeviceResolutionError, match="cuda:99"):
        move([torch.ones(1)], "cuda:99")


@pytest.mark.parametrize("name", ["tensor", "batch", "device", "devices", "module", "nothing"])
def test_synchronize_waits_for_the_card_that_is_named(name, stall):
    card = torch.device("cuda", torch.cuda.device_count() - 1)
    x = torch.rand(1000).to(card)
    things = {"tensor": [x], "batch": [{"x": [x]}], "device": [str(card)], "devices": [[card]], "nothing": []}
    things["module"] = [torch.nn.Linear(1, 1).to(card)]
    stall(card)
    late = x.to("cpu", non_blocking=True)
    synchronize(*things[name])
    assert late.clone().equal(x.cpu())
