"""Versions in registered shared memory, and versions that stay on the card."""

import os

import pytest
import torch

from devsafe import (
    DeviceResolutionError,
    PeerGoneError,
    WeightPublisher,
    WeightSubscriber,
    device_id,
    fingerprint,
)
from tests.device.batches.test_move import Crossings
from tests.device.weights.test_weights import assert_same, network
from tests.receivers import eventually, running


def state(value, device="cuda:0"):
    return {
        "small": torch.full((5,), value, device=device),
        "large": torch.full((2**17,), value, device=device),
    }


def held(weights):
    (value,) = {bound.item() for tensor in weights.values() for bound in tensor.aminmax()}
    return value


def test_small_tensors_cross_together_and_a_large_one_goes_straight_to_shared_memory():
    def make(offset):
        small = {str(key): torch.full((1 + key % 7,), key + offset, device="cuda") for key in range(500)}
        return small | {"large": torch.arange(2.0**20, device="cuda") + offset}

    source, target, found = make(1), make(0), {}
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull()
        with Crossings() as crossings:
            assert publisher.publish() == subscriber.pull()
        WeightSubscriber(publisher.name, found.update).pull()
        assert [pinned for _, _, pinned in crossings.host_ends] == [True] * 4
        with open("/proc/self/maps") as maps:
            spans = [
                [int(end, 16) for end in line.split()[0].split("-")] for line in maps if "devsafe-" in line
            ]
        direct = [n for address, n, _ in crossings.host_ends if any(a <= address < b for a, b in spans)]
        assert direct == [2**22] * 2
    torch.testing.assert_close([target, found], [source, source], rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("there", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_ipc_within_one_process(there, dtype):
    source, target, found = network("cuda"), network(there), {}
    source.register_buffer("on_host", torch.ones(3))
    target.register_buffer("on_host", torch.zeros(3))
    with WeightPublisher(source, dtype=dtype, transport="ipc") as publisher:
        subscriber = WeightSubscriber(publisher.name, target, cast=True, copy=False)
        assert (
            publisher.publish() == subscriber.pull() == WeightSubscriber(publisher.name, found.update).pull()
        )
        found["mask"].logical_not_()
        subscriber.verify()
    assert publisher.transport == "ipc" and found["2.weight"].is_cuda
    assert_same(source.to(dtype).float(), target)


def follow(mask, name, pipe):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    target = state(0.0, f"cuda:{mask.count(',')}")
    try:
        subscriber = WeightSubscriber(name, target, keep=True)
        pipe.send("joined")
        while pipe.recv():
            with Crossings() as crossings:
                version = subscriber.pull()
            subscriber.verify()
            pipe.send((version, held(target), len(crossings.host_ends)))
    except (PeerGoneError, DeviceResolutionError) as error:
        pipe.send((error, held(target)))


def ask(pipe):
    pipe.send(True)
    return pipe.recv()


def cards(*indices):
    return ",".join(f"GPU-{device_id(index)}" for index in indices)


def test_ipc_goes_card_to_card_and_its_last_version_outlives_the_publisher():
    source, before = state(0.0), torch.cuda.memory_allocated()
    addresses = [tensor.data_ptr() for tensor in source.values()]
    publisher = WeightPublisher(source, transport="auto")
    # The worker knows the trainer's card by another index, where there are several.
    with running(follow, cards(*reversed(range(torch.cuda.device_count()))), publisher.name) as (_, pipe):
        assert pipe.recv() == "joined"
        for version in range(1, 6):
            for tensor in source.values():
                tensor.fill_(version)
            with Crossings() as crossings:
                publisher.publish()
            assert not crossings.host_ends
            if version < 3:
                assert ask(pipe) == (version, version, 0)
        publisher.close()
        assert ask(pipe)[:2] == (5, 5)
        error, value = ask(pipe)
        assert isinstance(error, PeerGoneError) and value == 5
    assert eventually(lambda: torch.cuda.memory_allocated() == before)
    assert [tensor.data_ptr() for tensor in source.values()] == addresses


def lead(pipe):
    source = state(1.0)
    publisher = WeightPublisher(source, transport="ipc")
    while True:
        publisher.publish()
        pipe.send(publisher.name)
        pipe.recv()
        source.update(state(2.0))


def test_a_killed_ipc_publisher_leaves_the_target_whole():
    target = state(0.0)
    with running(lead, pipe_first=True, probes=True) as (_, pipe):
        subscriber = WeightSubscriber(pipe.recv(), target)
        assert subscriber.pull() == 1
        ask(pipe)
    with pytest.raises(PeerGoneError, match="keeps version 1"):
        subscriber.pull()
    assert held(target) == 1


@pytest.mark.usefixtures("two_cards")
def test_ipc_to_another_card_and_to_a_process_that_cannot_see_the_trainers():
    with WeightPublisher(state(3.0), transport="ipc") as publisher:
        publisher.publish()
        with running(follow, cards(0, 1), publisher.name) as (_, pipe):
            assert (pipe.recv(), ask(pipe)) == ("joined", (1, 3, 0))
        with running(follow, cards(1), publisher.name) as (_, pipe):
            error, _ = pipe.recv()
    assert isinstance(error, DeviceResolutionError) and 'transport="host"' in str(error)


def test_a_target_function_uploads_from_pinned_memory_and_pins_little():
    source = {str(key): torch.full((2**17,), float(key), device="cuda") for key in range(9)}
    engine, pinned, kept = {key: torch.empty_like(x) for key, x in source.items()}, [], {}

    def load_weights(pairs):
        for name, tensor in pairs:
            pinned.append(tensor.is_pinned())
            engine[name].copy_(tensor.neg_(), non_blocking=True)

    with WeightPublisher(source) as publisher:
        assert publisher.publish() == WeightSubscriber(publisher.name, load_weights).pull()
        WeightSubscriber(publisher.name, kept.update).pull()
    assert pinned == [True] * 9 and sum(tensor.is_pinned() for tensor in kept.values()) == 4
    assert [(-held({key: engine[key]}), held({key: kept[key]})) for key in source] == [
        (n, n) for n in range(9)
    ]


@pytest.mark.parametrize("transport", ["host", "ipc"])
def test_a_generator_that_reuses_its_buffer_streams_to_another_model(transport, stall):
    scratch, engine = state(0.0), state(0.0)

    def source(value):
        for name, tensor in scratch.items():
            stall()
            yield name, tensor.fill_(value)
            tensor.zero_()

    with WeightPublisher(scratch if transport == "ipc" else None, transport=transport) as publisher:
        for value in 1, 2, 3:
            publisher.publish(source=source(value))
            with WeightSubscriber(publisher.name) as subscriber:
                for name, tensor in subscriber.stream():
                    engine[name].copy_(tensor, non_blocking=True)
                assert subscriber.version == held(engine) == value


def test_a_load_hook_sees_tensors_on_the_targets_device():
    source, target, seen = network("cpu"), network("cuda"), set()
    target.register_load_state_dict_pre_hook(
        lambda _, state, *rest: seen.update(x.device for x in state.values())
    )
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull()
    assert seen == {target.mask.device}
    assert_same(source, target)


def test_a_fingerprint_is_the_hosts_and_takes_one_small_download():
    model = network("cpu")
    expected = [fingerprint(model), fingerprint(model, dtype=torch.bfloat16)]
    model.cuda()
    with Crossings() as crossings:
        assert fingerprint(model) == expected[0]
    table, sums = (nbytes for _, nbytes, _ in crossings.host_ends)
    assert table == 2**21 and sums <= 8 * len(expected[0])
    assert fingerprint(model, dtype=torch.bfloat16) == expected[1]


def test_a_follower_outlives_a_killed_ipc_publisher():
    target = state(0.0)
    with running(lead, pipe_first=True, probes=True) as (_, pipe):
        follower = WeightSubscriber(name := pipe.recv(), target, follow=True, keep=True)
        assert follower.pull() == 1
    with WeightPublisher(state(5.0), name=name, transport="ipc") as publisher:
        assert publisher.publish() == follower.pull() == 1 and held(target) == 5
