"""Functions as sources and targets, partial and cast targets, and version numbers."""

import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from devsafe import DevsafeError, PeerGoneError, WeightMismatchError, WeightPublisher, WeightSubscriber
from tests.library.weights.peers import Counted, fill, held, slots, step

pytestmark = pytest.mark.usefixtures("shm_folder")


@pytest.mark.parametrize("form", [dict, list, iter, lambda pairs: dict(pairs).items()])
def test_a_source_function_is_called_once_at_the_start_and_once_for_each_version(form):
    calls = []

    def source():
        calls.append(len(calls))
        return form([("fused", torch.full((3,), len(calls))), ("_extra_state", {"calls": len(calls)})])

    target = {"fused": torch.zeros(3, dtype=torch.int64), "_extra_state": None}
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        for version in 1, 2:
            assert publisher.publish() == subscriber.pull() == len(calls) - 1
            assert (target["fused"].tolist(), target["_extra_state"]) == (
                [version + 1] * 3,
                {"calls": version + 1},
            )


def test_a_generator_is_consumed_one_tensor_at_a_time():
    scratch = torch.zeros(2)

    def source():
        for number in range(3):
            fresh = torch.full((4,), float(number))
            gone = weakref.ref(fresh)
            yield f"fresh{number}", fresh
            del fresh
            yield f"reused{number}", scratch.fill_(number)
            assert gone() is None

    found = {}
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, found.update) as subscriber:
        assert publisher.publish() == subscriber.pull()
    assert [tensor[0].item() for tensor in found.values()] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(
    ("pairs", "error", "message"),
    [
        ([("a", torch.zeros(2))], WeightMismatchError, "b: unexpected"),
        ([("a", torch.zeros(2)), ("b", torch.zeros(3))], WeightMismatchError, r"b: is float32 \(3,\)"),
        (
            [("a", torch.zeros(2)), ("b", torch.zeros(2)), ("c", torch.zeros(2))],
            WeightMismatchError,
            "c: missing",
        ),
        ([("a", torch.zeros(2)), ("a", torch.zeros(2)), ("b", torch.zeros(2))], DevsafeError, "both|twice"),
        ([("a", torch.zeros(2)), torch.zeros(2)], TypeError, "Tensor"),
        ([("a", torch.zeros(2)), ("b", 3)], TypeError, "b is a int"),
    ],
)
def test_a_function_that_goes_wrong_publishes_nothing(form, pairs, error, message):
    good = [("a", torch.ones(2)), ("b", torch.ones(2))]
    turns, found = iter([good, good, pairs, good]), {}
    with WeightPublisher(lambda: form(next(turns))) as publisher:
        publisher.publish()
        with pytest.raises(error, match=message):
            publisher.publish()
        assert WeightSubscriber(publisher.name, found.update).pull() == 1
        assert all(tensor.eq(1).all() for tensor in found.values())
        assert publisher.publish() == 2


def test_a_target_function_gets_every_name_in_the_sources_order_as_views(shm_folder):
    model, calls = Counted(), []
    with WeightPublisher(model, dtype=torch.bfloat16) as publisher:
        subscriber = WeightSubscriber(
            publisher.name, lambda pairs: calls.append((pairs.version, dict(pairs)))
        )
        assert subscriber.pull() is None and not calls
        step(publisher, model)
        assert subscriber.pull() == subscriber.version == 1
        ((version, found),) = calls
        assert version == 1 and found.pop("_extra_state") == {"step": 1}
        expected = {
            name: value for name, value in model.bfloat16().state_dict().items() if name != "_extra_state"
        }
        assert list(found) == list(subscriber.manifest) == list(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert {name: (entry.shape, entry.dtype) for name, entry in subscriber.manifest.items()} == {
            name: (value.shape, value.dtype) for name, value in expected.items()
        }
        with pytest.raises(DevsafeError, match=r"verify\(\)"):
            subscriber.verify()

        # What a function writes, or keeps, harms nobody.
        found["count"].zero_()
        other = Counted().bfloat16()
        assert WeightSubscriber(publisher.name, other).pull() == held(other) == 1
        for _ in range(3):
            step(publisher, model)
        assert found["embed.weight"].eq(1).all() and len(slots(shm_folder)) == 3


@pytest.mark.parametrize("error", [ValueError("no such layer"), KeyboardInterrupt()])
@pytest.mark.parametrize("taken", [0, 2])
def test_a_target_function_that_raises_is_reported_truthfully(error, taken):
    model, target, broken = Counted(), Counted(), []

    def load(pairs):
        for _ in range(taken * len(broken)):
            next(pairs)
        if broken:
            raise error
        target.load_state_dict(dict(pairs))

    with WeightPublisher(model) as publisher, WeightSubscriber(publisher.name, load) as subscriber:
        step(publisher, model)
        subscriber.pull()
        step(publisher, model)
        broken.append(True)
        words = r"\.version is 0" if taken else r"version 2.*\.version .*1"
        with pytest.raises((DevsafeError, KeyboardInterrupt), match=words) as caught:
            subscriber.pull()
        assert error in (caught.value, caught.value.__cause__)
        assert subscriber.version == (0 if taken else 1)
        broken.clear()
        assert subscriber.pull() == held(target) == 2


def forgetful(pairs):
    yield from pairs


@pytest.mark.parametrize("load", [next, forgetful, lambda pairs: None])
def test_a_target_function_that_stops_early_holds_no_version(load):
    with WeightPublisher(Counted()) as publisher, WeightSubscriber(publisher.name, load) as subscriber:
        publisher.publish()
        with pytest.raises(DevsafeError, match="returned before"):
            subscriber.pull()
        assert subscriber.version == 0


def adapted():
    model = nn.Linear(4, 4)
    model.lora_a, model.lora_b = nn.Linear(4, 1, bias=False), nn.Linear(1, 4, bias=False)
    return model


def test_only_the_adapters_travel_with_one_line_on_each_side():
    source, target = adapted(), adapted()
    base = target.weight.clone()
    publisher = WeightPublisher(lambda: {n: p for n, p in source.named_parameters() if "lora_" in n})
    with pytest.warns(UserWarning, match=r"target: \['weight', 'bias'\].*publisher .*: \[\]") as said:
        subscriber = WeightSubscriber(publisher.name, target, strict=False)
        for _ in range(2):
            source.lora_b.weight = nn.Parameter(torch.rand(4, 1))
            target.half().float()
            base = base.half().float()
            assert publisher.publish() == subscriber.pull()
    assert [warning.filename for warning in said] == [__file__]
    assert target.lora_b.weight.equal(source.lora_b.weight) and target.weight.equal(base)
    target.bias.data += 1
    subscriber.verify()
    target.lora_a.weight.data += 1
    with pytest.raises(WeightMismatchError, match="lora_a"):
        subscriber.verify()


def test_strict_false_still_refuses_no_match_and_a_misfit():
    with WeightPublisher({"a": torch.ones(2), "b": torch.ones(2), "_extra_state": 1}) as publisher:
        for target, message in (
            ({"c": torch.ones(2)}, "c: missing"),
            ({"a": torch.ones(3)}, r"a: is float32 \(3"),
        ):
            with pytest.raises(WeightMismatchError, match=message):
                WeightSubscriber(publisher.name, target, strict=False)
        with pytest.warns(UserWarning, match=r"publisher .*: \['b', '_extra_state'\]"):
            subscriber = WeightSubscriber(publisher.name, target := {"a": torch.zeros(2)}, strict=False)
        assert publisher.publish() == subscriber.pull() and list(target) == ["a"] and target["a"].eq(1).all()


@pytest.mark.parametrize("copy", [True, False])
def test_cast_converts_floats_to_each_tensors_dtype(copy):
    source = {key: torch.rand(300, 300) for key in "abc"} | {"steps": torch.tensor(70_001)}
    dtypes = {"a": torch.bfloat16, "b": torch.float64, "c": torch.float32, "steps": torch.int64}
    target = {key: torch.zeros_like(source[key], dtype=dtype) for key, dtype in dtypes.items()}
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, cast=True, copy=copy)
        assert publisher.publish() == subscriber.pull()
        subscriber.verify()
        torch.testing.assert_close(
            target, {key: source[key].to(dtypes[key]) for key in source}, rtol=0, atol=0
        )
        target["a"][0, 0] += 1
        with pytest.raises(WeightMismatchError, match="\n  a\n"):
            subscriber.verify()
        with pytest.raises(WeightMismatchError, match="steps: is float32"):
            WeightSubscriber(publisher.name, target | {"steps": torch.zeros(())}, cast=True)


def test_a_resumed_run_goes_on_counting():
    with WeightPublisher(Counted()) as publisher, WeightSubscriber(publisher.name, Counted()) as subscriber:
        assert publisher.publish(version=700) == subscriber.pull() == 700
        assert (publisher.publish(), publisher.publish(np.int64(2**40))) == (701, 2**40)
        for version, error in (2**40, ValueError), (0, ValueError), (2**64, ValueError), (1e13, TypeError):
            with pytest.raises(error, match="version"):
                publisher.publish(version)
        assert subscriber.pull() == 2**40


def test_at_least():
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target)
        assert subscriber.pull(at_least=0) is None
        step(publisher, source)
        assert subscriber.pull(0.01, at_least=2) is None and held(target) == 0
        step(publisher, source)
        step(publisher, source)
        assert subscriber.pull(None, at_least=2) == held(target) == 3
        step(publisher, source)
        assert subscriber.pull(None, at_least=3) == held(target) == 3
    assert subscriber.pull(None, at_least=3) == 3
    with pytest.raises(PeerGoneError):
        subscriber.pull(None, at_least=5)
    assert subscriber.pull() == held(target) == 4


@pytest.mark.parametrize("at_least", [0, -3])
def test_a_staleness_bound_from_before_the_first_version_still_needs_a_version(at_least):
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        step(publisher, source)
        assert subscriber.pull(at_least=at_least) == held(target) == 1


def test_a_target_function_may_change_each_name_of_a_tie():
    tied, found = torch.ones(4), []
    with WeightPublisher({"a": tied, "b": tied, "c": tied}) as publisher:
        scale = WeightSubscriber(
            publisher.name, lambda pairs: found.extend(x.mul_(8)[0].item() for _, x in pairs)
        )
        assert publisher.publish() == scale.pull()
    assert found == [8, 8, 8]


def test_strict_source_needs_every_published_name_to_land():
    with WeightPublisher({"a": torch.ones(2), "b": torch.ones(2)}) as publisher:
        with pytest.raises(WeightMismatchError, match="b: unexpected"):
            WeightSubscriber(publisher.name, {"a": torch.zeros(2), "c": torch.zeros(2)}, strict="source")
        target = {key: torch.zeros(2) for key in "abc"}
        with warnings.catch_warnings(action="error"):
            assert publisher.publish() == WeightSubscriber(publisher.name, target, strict="source").pull()
        assert [tensor[0].item() for tensor in target.values()] == [1, 1, 0]
        with pytest.raises(ValueError, match=r"strict.*'target'"):
            WeightSubscriber(publisher.name, target, strict="target")


def test_reload_repairs_a_target_that_has_lost_its_version():
    source, target = Counted(), Counted()
    with (
        WeightPublisher(source) as publisher,
        WeightSubscriber(publisher.name, target, keep=True) as subscriber,
    ):
        step(publisher, source)
        subscriber.pull()
        for _ in range(3):
            step(publisher, source)
        fill(target, 0)
        subscriber.reload()
        assert subscriber.version == held(target) == 1


def test_a_source_on_the_host_stays_there_under_any_transport():
    model = Counted()
    fill(model, 1)
    assert {WeightPublisher(model, transport=way).transport for way in ("host", "ipc", "auto")} == {"host"}
    with pytest.raises(ValueError, match="'host', 'ipc', 'auto'"):
        WeightPublisher(model, transport="nccl")
