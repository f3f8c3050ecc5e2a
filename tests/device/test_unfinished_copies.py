"""No call reads or writes host memory that one of the user's own copies may still be filling."""

import itertools

import pytest
import torch
from torch import nn

import devsafe
from devsafe import WeightPublisher, WeightSubscriber
from devsafe.sanitizer import sanitize

_values = itertools.count(1)


@pytest.fixture(params=["its own stream", "a side stream"])
def offload(request, stall):
    """offload(thing) starts a download from the last card, which is not the current one where there are two."""
    card = torch.device("cuda", torch.cuda.device_count() - 1)

    def offload(thing):
        thing = thing.to(card)
        torch.cuda.synchronize(card)
        stream = (
            torch.cuda.Stream(card) if request.param == "a side stream" else torch.cuda.current_stream(card)
        )
        with torch.cuda.stream(stream):
            stall(card)
            kept.extend(thing.state_dict().values() if isinstance(thing, nn.Module) else [thing])
            return thing.to("cpu", non_blocking=True)

    kept = []
    with sanitize():
        yield offload


def filled(size=64):
    """A value that no recycled pinned block holds."""
    model, value = nn.Linear(size, size), next(_values)
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model, value


def holds(model, value):
    torch.cuda.synchronize(torch.cuda.device_count() - 1)
    return all(parameter.eq(value).all() for parameter in model.parameters())


@pytest.mark.parametrize("size", [64, 600])
@pytest.mark.parametrize("form", ["module", "function", "generator"])
def test_publish_after_an_offload(offload, form, size):
    (source, value), (target, _) = filled(size), filled(size)

    def generate():
        for name, tensor in source.state_dict().items():
            yield name, offload(tensor)

    with WeightPublisher(
        {"module": source, "function": source.state_dict, "generator": generate}[form]
    ) as publisher:
        if form != "generator":
            offload(source)
        assert publisher.publish() == WeightSubscriber(publisher.name, target).pull()
    assert holds(target, value)


@pytest.mark.parametrize("form", ["function", "generator", "hook"])
def test_a_source_that_computes_from_offloaded_tensors(offload, form):
    (model, value), (target, _) = filled(), filled()

    def generate():
        for name, parameter in model.named_parameters():
            yield name, parameter.detach().clone()

    if form == "hook":
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update(generate()))
    source = {"function": lambda: dict(generate()), "generator": generate, "hook": model}[form]
    with WeightPublisher(source) as publisher:
        offload(model)
        assert publisher.publish() == WeightSubscriber(publisher.name, target).pull()
    assert holds(target, value)
    offload(model)
    assert devsafe.fingerprint(source) == devsafe.fingerprint(target)


@pytest.mark.parametrize("form", ["module", "function"])
def test_pull_and_verify_on_a_target_that_is_being_offloaded(offload, form):
    (source, value), (target, _) = filled(), filled()
    load = target if form == "module" else lambda pairs: target.load_state_dict(dict(pairs))
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, load) as subscriber:
        offload(target)
        assert publisher.publish() == subscriber.pull()
        assert holds(target, value)
        if form == "module":
            offload(target)
            subscriber.verify()


def test_extra_state_that_is_being_downloaded(offload):
    value, target = next(_values), {"_extra_state": None}
    with WeightPublisher(lambda: {"_extra_state": [offload(torch.full((64,), value))]}) as publisher:
        assert publisher.publish() == WeightSubscriber(publisher.name, target).pull()
    assert target["_extra_state"][0].eq(value).all()


CALLS = {
    "share": lambda batch: devsafe.share(batch).open(),
    "upload": lambda batch: devsafe.move(batch, "cuda:0"),
    "async upload": lambda batch: devsafe.move_async(batch, "cuda:0").wait(),
    "cast": lambda batch: devsafe.move(batch, "cpu", dtype=torch.float64),
    "in place": lambda batch: devsafe.move(batch, "cpu"),
    "synchronize": lambda batch: devsafe.synchronize(batch) or batch,
    "synchronize all": lambda batch: devsafe.synchronize() or batch,
}


@pytest.mark.parametrize("size", [64, 2**17])
@pytest.mark.parametrize("call", CALLS)
def test_a_batch_that_is_being_downloaded(offload, call, size):
    value = float(next(_values))
    found = CALLS[call]([offload(torch.full((size,), value)) for _ in range(2)])
    assert all(tensor.eq(value).all() for tensor in found)


@pytest.mark.parametrize("call", [CALLS["share"], lambda batch: devsafe.move(batch, "cpu", tensorize="x")])
def test_an_array_over_a_download(call, stall):
    value, pinned = float(next(_values)), torch.zeros(64).pin_memory()
    array, source = pinned.numpy()[1:], torch.full((64,), value, device="cuda")
    stall()
    pinned.copy_(source, non_blocking=True)
    assert call({"x": array})["x"].tolist() == [value] * 63


def test_synchronize_waits_for_a_card_that_holds_nothing_any_more(stall):
    model, value = filled()
    card = torch.cuda.device_count() - 1
    model.to(card)
    stall(card)
    model.to("cpu", non_blocking=True)
    torch.cuda.reset_peak_memory_stats(card)
    torch.cuda.reset_accumulated_memory_stats(card)
    devsafe.synchronize()
    assert model.weight.eq(value).all()
