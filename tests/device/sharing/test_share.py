"""`share` with tensors on a card, between real processes."""

import gc
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from devsafe import PeerGoneError, device_id, share
from devsafe._core._torch_private import open_handle
from devsafe._ipc._probe import probe_ipc
from tests import receivers
from tests.receivers import eventually, read, running

EXPECTED = {"x": ("cuda:0", list(range(100)))}
every_transport = pytest.mark.parametrize("transport", ["ipc", "host", "copy"])


@pytest.fixture(scope="module")
def pool():
    with receivers.CONTEXT.Pool(2) as pool:
        yield pool


@pytest.fixture
def baseline():
    """Card memory in use, once earlier tests' parcels are gone."""
    share(None)
    gc.collect()
    assert eventually(lambda: not receivers.own_files())
    return torch.cuda.memory_allocated()


def test_the_probe_sees_handles_work():
    assert probe_ipc("cuda") == (True, "a tensor crossed between two processes intact", True)


@pytest.mark.parametrize("transport", ["auto", "host", "ipc"])
def test_every_route(pool, transport):
    found = receivers.by_every_route(lambda: receivers.make(100, "cuda", transport), pool)
    assert found == dict.fromkeys(["pool", "queue", "argument", "pipe"], EXPECTED)


@every_transport
def test_each_open_is_a_snapshot_of_finished_work(pool, transport, stall):
    x = torch.arange(100.0, device="cuda") - 1
    stall()
    parcel = share({"x": x.add_(1)}, transport=transport)
    x.fill_(-1)
    assert pool.map(receivers.read_and_spoil, [parcel] * 4, chunksize=1) == [EXPECTED] * 4
    assert receivers.read_and_spoil(parcel) == read(pickle.loads(ForkingPickler.dumps(parcel))) == EXPECTED
    assert x.eq(-1).all()


@every_transport
def test_host_and_card_tensors_together(pool, transport):
    """sglang#34595"""
    batch = {
        "card": torch.arange(6.0, device="cuda").reshape(2, 3).t(),
        "mask": torch.tensor([True], device="cuda"),
        "large": torch.arange(70_000, device="cuda"),
        "empty": torch.ones(0, device="cuda"),
        "host": torch.ones(2),
    }
    parcel, expected = share(batch, transport=transport), receivers.describe(batch)
    assert pool.apply(read, (parcel,)) == expected
    for device in ("cpu", "cuda:0"):
        assert pool.apply(read, (parcel, device)) == {key: (device, x.tolist()) for key, x in batch.items()}
    assert pool.apply(receivers.describe, ({"host": batch["host"]},)) == {"host": ("cpu", [1, 1])}


def test_handles_can_be_passed_on_and_come_back(pool):
    returned = pool.apply(receivers.pass_on, (receivers.make(100, "cuda", "ipc"),))
    assert returned.transport == "ipc"
    assert read(returned) == pool.apply(read, (returned,)) == EXPECTED


def test_auto_puts_the_bytes_in_a_plain_pickle():
    parcel = pickle.loads(pickle.dumps(receivers.make(100, "cuda")))
    assert (parcel.transport, read(parcel)) == ("copy", EXPECTED)


@pytest.mark.parametrize("receiver", [receivers.total, repr, None])
def test_card_memory_is_flat_over_100_rounds(pool, baseline, receiver):
    """verl#6958, whether the parcel is opened, only received, or never sent."""
    size, reserved = 2**18, []
    for _ in range(100):
        parcel = receivers.make(size, "cuda", "ipc")
        if receiver:
            pool.apply(receiver, (parcel,))
        assert torch.cuda.memory_allocated() - baseline <= 4 * 4 * size
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[10] + 4 * 4 * size
    del parcel
    assert eventually(lambda: torch.cuda.memory_allocated() == baseline)


def test_a_receiver_keeps_the_memory_until_it_is_killed(baseline):
    with running(receivers.receive_and_wait) as (_, pipe):
        pipe.send(receivers.make(100, "cuda", "ipc"))
        assert pipe.recv() == "ipc"
        assert not eventually(lambda: torch.cuda.memory_allocated() == baseline, seconds=0.3)
    assert eventually(lambda: torch.cuda.memory_allocated() == baseline)


def test_close_frees_what_never_arrived(baseline):
    parcel = receivers.make(100, "cuda", "ipc")
    lost = pickle.dumps(parcel)
    parcel.close()
    assert torch.cuda.memory_allocated() == baseline
    assert isinstance(read(pickle.loads(lost)), PeerGoneError)


def test_no_handle_is_opened_after_its_sender_has_died(monkeypatch):
    """pytorch#45831"""
    with running(receivers.send_and_wait, 100, "cuda", "ipc", pipe_first=True, probes=True) as (_, pipe):
        parcel = pipe.recv()
        assert (parcel.transport, read(parcel)) == ("ipc", EXPECTED)
    monkeypatch.setattr(
        "devsafe._core._torch_private.open_handle", lambda *_: pytest.fail("A dead handle was opened.")
    )
    with pytest.raises(PeerGoneError, match="sender has exited"):
        parcel.open()


def test_what_was_read_while_the_sender_died_is_discarded(monkeypatch):
    def open_then_kill(*arguments):
        buffer = open_handle(*arguments).clone()
        torch.cuda.synchronize()
        sender.kill()
        sender.join()
        return buffer

    monkeypatch.setattr("devsafe._core._torch_private.open_handle", open_then_kill)
    with running(receivers.send_and_wait, 100, "cuda", "ipc", pipe_first=True, probes=True) as (sender, pipe):
        assert isinstance(read(pipe.recv()), PeerGoneError)


def read_under(mask, parcels):
    with running(receivers.read_under, mask, parcels) as (_, pipe):
        return [pipe.recv() for _ in parcels]


@pytest.mark.usefixtures("two_cards")
def test_cards_are_matched_by_identity():
    """pytorch#149196, vime#29, sglang#32685"""
    cards = [device_id(f"cuda:{index}") for index in (0, 1)]
    parcels = [receivers.make(100, device, way) for way in ("ipc", "host") for device in ("cuda:0", "cuda:1")]
    expected = [f"cuda:1 {cards[0]} 4950", f"cuda:0 {cards[1]} 4950"]
    assert read_under(f"GPU-{cards[1]},GPU-{cards[0]}", parcels) == expected * 2


def test_a_hidden_card_gives_an_error_or_a_host_copy_and_both_masks():
    others = ",".join(f"GPU-{device_id(f'cuda:{index}')}" for index in range(1, torch.cuda.device_count()))
    by_handle, by_host = read_under(others, [receivers.make(100, "cuda:0", way) for way in ("ipc", "host")])
    assert by_handle.startswith("DeviceResolutionError")
    assert by_host.startswith("cpu None 4950")
    ours = os.environ.get("CUDA_VISIBLE_DEVICES")
    for message in (by_handle, by_host):
        sender, receiver = message.split("This process")
        assert device_id("cuda:0") in sender
        assert "under" in sender and (ours is None or f"CUDA_VISIBLE_DEVICES={ours!r}" in sender)
        assert f"CUDA_VISIBLE_DEVICES={others!r}" in receiver
