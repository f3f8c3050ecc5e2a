"""Weight sync with a card on one side or both."""

import pytest
import torch
from torch import nn

from devsafe import WeightMismatchError, WeightPublisher, WeightSubscriber
from tests.processes import run_script


def network(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(600, 600), nn.Linear(600, 600))
    model[3].weight = model[2].weight
    model.register_buffer("mask", torch.rand(5) > 0.5)
    return model.to(device, memory_format=torch.channels_last)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(("here", "there"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_targets_are_updated_on_their_own_devices(here, there, dtype, copy):
    source, target = network(here), network(there).to(dtype)
    with WeightPublisher(source, dtype=dtype) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copy)
        assert publisher.publish() == subscriber.pull()
        subscriber.verify()
        assert_same(source.to(dtype), target)
        assert {tensor.device.type for tensor in target.state_dict().values()} == {there}
        assert target[3].weight.data_ptr() == target[2].weight.data_ptr()
        target[1].bias.data += 1
        with pytest.raises(WeightMismatchError, match=r"1\.bias"):
            subscriber.verify()


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_version_is_visible_only_after_the_card_has_finished(side_stream, stall):
    source, target = {"w": torch.zeros(1000, device="cuda")}, {"w": torch.zeros(1000)}
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    torch.cuda.synchronize()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        for version in 1, 2, 3:
            values = torch.full((1000,), float(version)).pin_memory()
            with torch.cuda.stream(stream):
                stall()
                source["w"].copy_(values, non_blocking=True)
            assert publisher.publish() == subscriber.pull()
            assert target["w"].eq(version).all()


def test_pull_waits_for_readers_of_the_old_weights_and_for_its_own_upload(stall):
    source, target = {"w": torch.ones(1000)}, {"w": torch.zeros(1000, device="cuda")}
    before, after = torch.ones(1000).pin_memory(), torch.zeros(1000).pin_memory()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        publisher.publish()
        with torch.cuda.stream(stream):
            stall()
            before.copy_(target["w"], non_blocking=True)
        subscriber.pull()
        with torch.cuda.stream(stream):
            after.copy_(target["w"])
    assert before.eq(0).all()
    assert after.eq(1).all()


def test_a_model_of_many_chunks_with_host_tensors_between(monkeypatch, stall):
    monkeypatch.setattr("devsafe._core.tensors._pump.CHUNK_BYTES", 4096)
    generator = torch.Generator().manual_seed(0)
    dtypes = [torch.uint8, torch.float16, torch.int64, torch.complex128, torch.float32]
    values = {
        str(key): (100 * torch.rand(7 * key, generator=generator)).to(dtypes[key % 5]) for key in range(200)
    }
    source = {key: value.to("cuda" if int(key) % 7 else "cpu") for key, value in values.items()}
    target = {
        key: torch.zeros_like(value, device="cuda" if int(key) % 3 else "cpu")
        for key, value in values.items()
    }
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        stall()
        assert publisher.publish() == subscriber.pull()
    torch.testing.assert_close(target, values, rtol=0, atol=0, check_device=False)


def test_a_model_that_is_offloaded_frees_its_card_and_still_syncs():
    before = torch.cuda.memory_allocated()
    source, target = network("cuda"), network("cpu")
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull()
        source.cpu()
        assert torch.cuda.memory_allocated() <= before
        target.cuda()
        source[2].weight.data += 1
        assert publisher.publish() == subscriber.pull()
    assert_same(source, target)


def test_card_memory_stays_flat():
    source, target, samples = network("cuda"), network("cuda"), []
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        for _ in range(100):
            assert publisher.publish() == subscriber.pull()
            samples.append(torch.cuda.memory_allocated())
    assert samples[-1] <= samples[1]


def test_extra_state_lands_on_the_device_of_what_it_replaces():
    source = {
        "_extra_state": {"scale": torch.ones(2, device="cuda"), "count": [torch.ones(1, device="cuda")]}
    }
    target = {"_extra_state": {"scale": torch.zeros(2, device="cuda"), "count": [torch.zeros(1)]}}
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull()
        subscriber.verify()
    assert target["_extra_state"]["scale"].is_cuda
    assert target["_extra_state"]["count"][0].is_cpu


def test_each_card_is_waited_for_whichever_is_current(two_cards, stall):
    source = {"a": torch.ones(9, device="cuda:0"), "b": torch.full((9,), 2.0, device="cuda:1")}
    target = {"a": torch.zeros(9, device="cuda:1"), "b": torch.zeros(9, device="cuda:0")}
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        stall(1)
        assert publisher.publish() == subscriber.pull()
    assert (target["a"].sum().item(), target["b"].sum().item(), torch.cuda.current_device()) == (9, 18, 0)


def test_another_process_gets_the_weights_and_the_trainer_keeps_its_own(tmp_path):
    source, bystander = {"w": torch.arange(4.0, device="cuda")}, torch.ones(4, device="cuda")
    with WeightPublisher(source) as publisher:
        publisher.publish()
        worker = f"""
            import torch, devsafe
            target = {{"w": torch.zeros(4, device="cuda")}}
            print(devsafe.WeightSubscriber({publisher.name!r}, target).pull(), target["w"].tolist())
        """
        assert run_script(tmp_path, worker).stdout == "1 [0.0, 1.0, 2.0, 3.0]\n"
    assert (source["w"].tolist(), bystander.tolist()) == ([0, 1, 2, 3], [1] * 4)
