"""What travels, and what is refused."""

import copy
import fractions
import functools
import math
import re
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack
from torch import nn

from devsafe import DevsafeError, WeightMismatchError, WeightPublisher, WeightSubscriber
from tests.library.weights.peers import Counted, fill, held, step, sync
from tests.processes import run_script

both_modes = pytest.mark.parametrize("copying", [True, False])
DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype) and "q" not in str(value)},
    key=str,
)


def network():
    model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 300))
    model(torch.randn(8, 4))
    return model.eval()


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def laid_out(raw, dtype, layout):
    """`raw`, whose last dimension holds each element's bytes, as a tensor. Also a view of its bytes."""
    order = list(range(raw.dim() - 1))[:: -1 if layout == "transposed" else 1]
    memory = torch.zeros(*(raw.shape[dim] for dim in order), 2 if layout == "strided" else 1, dtype.itemsize)
    memory = memory.to(torch.uint8)
    view = memory[..., -1, :].permute(*order, -1)
    view.copy_(raw)
    tensor = memory.flatten().view(dtype).view(memory.shape[:-1])[..., -1].permute(order)
    return tensor, view


layouts = st.sampled_from(["contiguous", "transposed", "strided"])
shapes = st.lists(st.integers(1, 4), max_size=4) | st.just([521, 523])


@given(st.lists(st.tuples(st.sampled_from(DTYPES), shapes, layouts, layouts), min_size=1, max_size=4))
def test_every_dtype_and_layout_arrives_bit_for_bit(specs):
    source, target, expected = {}, {}, []
    for key, (dtype, shape, sent_as, held_as) in enumerate(specs):
        raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8)
        source[str(key)], _ = laid_out(raw, dtype, sent_as)
        target[str(key)], view = laid_out(torch.zeros_like(raw), dtype, held_as)
        expected.append((raw, view))
    sync(source, target)
    assert all(torch.equal(raw, view) for raw, view in expected)


@both_modes
@pytest.mark.parametrize("threads", [1, 4])
def test_a_tensor_larger_than_one_copy(threads, copying, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    source = {"w": torch.arange(2**23 + 5, dtype=torch.int32)}
    target = {"w": torch.zeros_like(source["w"])}
    sync(source, target, copy=copying)
    assert torch.equal(source["w"], target["w"])


@both_modes
def test_awkward_views(copying):
    values = torch.randn(3, dtype=torch.complex64)
    source = {
        "empty": torch.zeros(0, 3),
        "conjugate": values.conj(),
        "negated": values[:1].conj().imag,
        "expanded": torch.arange(3.0).expand(2, 3),
        "into conjugate": values,
        "into expanded": torch.arange(3.0).repeat(2, 1),
        "channels last": torch.randn(2, 3, 4, 5),
    }
    target = {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in source.items()}
    target["into conjugate"] = target["into conjugate"].conj()
    target["into expanded"] = torch.zeros(3).expand(2, 3)
    target["channels last"] = target["channels last"].to(memory_format=torch.channels_last)
    sync(source, target, copy=copying)
    torch.testing.assert_close(target, source, rtol=0, atol=0)
    assert target["channels last"].is_contiguous(memory_format=torch.channels_last)


@both_modes
def test_buffers_and_extra_state_travel(copying):
    source, target = Counted(), Counted()
    fill(source, 7)
    for model, value in (source, 1.0), (target, 2.0):
        model.register_buffer("cache", torch.full((int(value),), value), persistent=False)
    sync(source, target, copy=copying)
    assert target.cache.tolist() == [2.0, 2.0]
    del target.cache
    assert held(target) == 7


def test_extra_state_can_grow_and_shrink():
    source, target = {"w": torch.ones(1), "_extra_state": None}, {"w": torch.ones(1), "_extra_state": 0}
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        for size in 1, 10_000, 100_000, 3:
            source["_extra_state"] = [torch.arange(size), ("text", b"bytes", math.nan)]
            assert publisher.publish() == subscriber.pull()
            assert torch.equal(target["_extra_state"][0], torch.arange(size))
            subscriber.verify()


@pytest.mark.parametrize("value", [fractions.Fraction(1, 3), lambda: 0])
def test_extra_state_that_needs_code_is_refused(value):
    model = Counted()
    with WeightPublisher(model) as publisher:
        model.step = value
        with pytest.raises(DevsafeError, match=r"_extra_state .*add_safe_globals"):
            publisher.publish()
        model.step = 0
        assert publisher.publish() == 1


@both_modes
@pytest.mark.parametrize("kind", ["tied", "untied", "one name"])
def test_ties(kind, copying):
    source, target = Counted(), Counted()
    fill(source, 3)
    if kind == "untied":
        target.head.weight = nn.Parameter(target.head.weight.clone())
    if kind == "one name":
        del target.head.weight
    sync(source, target, copy=copying)
    assert held(target) == 3
    if kind != "one name":
        assert (target.head.weight.data_ptr() == target.embed.weight.data_ptr()) == (kind == "tied")


def test_a_tied_target_takes_two_copies_only_if_they_agree():
    model, target = Counted(), Counted()
    fill(model, 3)
    source = {key: copy.deepcopy(value) for key, value in model.state_dict().items()}
    sync(source, target)
    source["head.weight"] += 1
    source["count"] += 1
    with pytest.raises(WeightMismatchError, match=r"embed\.weight and head\.weight"):
        sync(source, target)
    assert held(target) == 3


def test_an_expanded_target_refuses_rows_that_differ():
    with pytest.raises(WeightMismatchError, match="expanded"):
        sync({"w": torch.randn(2, 3)}, {"w": torch.zeros(3).expand(2, 3)})


CHANGES = {
    "in place": lambda model: model[0].weight.detach().add_(1),
    "through data": lambda model: model[0].weight.data.add_(1),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(300, 4)),
    "new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(300, 4))),
    "new buffer": lambda model: setattr(model[1], "running_mean", torch.randn(300)),
    "new module": lambda model: model.__setitem__(0, nn.Linear(4, 300)),
    "new strides": lambda model: setattr(
        model[0].weight, "data", model[0].weight.data.flatten().view(4, 300).t()
    ),
    "new storage": lambda model: model.share_memory(),
    "assigned": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "there and back": lambda model: model.half().float(),
    "swapped in": lambda model: TensorDict.from_module(network()).to_module(
        model, preserve_module_state=False
    ),
}


@both_modes
@pytest.mark.parametrize("change", CHANGES)
def test_either_side_may_be_changed_in_any_way(change, copying):
    source, target = network(), network()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copying)
        for _ in range(3):
            assert publisher.publish() == subscriber.pull()
            assert_same(source, target)
            CHANGES[change](source)
            CHANGES[change](target)
            source[0].bias.data += 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.layers[0].half(), r"layers\.0\.weight: is float16"),
        (lambda model: setattr(model.layers[0], "bias", None), r"layers\.0\.bias"),
        (lambda model: model.register_buffer("late", torch.ones(1)), "late"),
        (lambda model: setattr(model.head, "weight", copy.deepcopy(model.head.weight)), "no longer tied"),
        (lambda model: model.count.untyped_storage().resize_(0), "count .*freed"),
        (lambda model: model.layers.to("meta"), "meta device"),
    ],
)
def test_a_source_that_changes_its_layout_publishes_nothing(change, message):
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        step(publisher, source)
        change(source)
        with pytest.raises(DevsafeError, match=message):
            publisher.publish()
        assert subscriber.pull() == held(target) == 1


def test_every_mismatch_is_named_before_a_byte_is_written():
    source = {key: torch.ones(4, 4) for key in ("fits", "old name", "shape", "dtype")}
    source["shape"] = torch.ones(1, 4)
    target = {key: torch.zeros(4, 4) for key in ("fits", "new name", "shape", "dtype")}
    target["dtype"] = target["dtype"].double()
    with pytest.raises(WeightMismatchError) as caught:
        sync(source, target)
    facts = [
        "new name: missing",
        r"shape: .*\(4, 4\).*\(1, 4\)",
        "dtype: .*float64.*float32",
        "old name: unexpected",
    ]
    for fact, line in zip(facts, str(caught.value).splitlines()[1:-1], strict=True):
        assert re.search(fact, line)
    assert not any(tensor.any() for tensor in target.values())


def test_a_target_that_stops_fitting_keeps_its_version():
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        step(publisher, source)
        subscriber.pull()
        step(publisher, source)
        target.layers[3].double()
        with pytest.raises(WeightMismatchError, match=r"layers\.3\.bias"):
            subscriber.pull()
        assert subscriber.version == held(target) == 1
        target.float()
        assert subscriber.pull() == held(target) == 2


@both_modes
def test_dtype_casts_only_floats(copying):
    source, target = network(), network().bfloat16()
    source[1].num_batches_tracked.fill_(70_001)
    sync(source, target, dtype=torch.bfloat16, copy=copying)
    assert source[0].weight.dtype == torch.float32
    assert_same(source.bfloat16(), target)


@both_modes
def test_optimizers_and_compiled_graphs_stay_valid(copying):
    source, target, graphs, batch = network(), network(), [], torch.randn(2, 4)
    compiled = torch.compile(target, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(target.parameters(), lr=0.1)
    compiled(batch)
    before = len(graphs)
    sync(source, compiled, copy=copying)
    assert torch.equal(compiled(batch), source(batch))
    assert len(graphs) == before > 0
    compiled(batch).sum().backward()
    optimizer.step()
    assert not torch.equal(target(batch), source(batch))


@both_modes
def test_autocast_and_autograd_notice_the_update(copying):
    source, target, batch = network(), network(), torch.randn(2, 4)
    loss = target(batch).sum()
    with torch.autocast("cpu"):
        target(batch)
        sync(source, target, copy=copying)
        assert torch.equal(target(batch), source(batch))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both_modes
@pytest.mark.parametrize(("built_inside", "pulled_inside"), [(True, False), (False, True), (True, True)])
def test_inference_mode(built_inside, pulled_inside, copying):
    source = network()
    with torch.inference_mode(built_inside):
        target = network()
    with torch.inference_mode(pulled_inside):
        sync(source, target, copy=copying)
    assert_same(source, target)
    assert target[0].weight.is_inference() == built_inside


@both_modes
@pytest.mark.parametrize(
    "view",
    [nn.Module.state_dict, TensorDict.from_module, lambda model: TensorDict.from_module(model).data.lock_()],
)
def test_a_mapping_of_a_module_updates_the_module(view, copying):
    first, second, third = network(), network(), network()
    sync(first, view(second), copy=copying)
    sync(view(second), third, copy=copying)
    assert_same(first, second)
    assert_same(first, third)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_modules(how):
    arguments = [torch.ones(2, 4)] if how == "trace" else []
    source, target = (nn.Sequential(getattr(torch.jit, how)(network(), *arguments)) for _ in range(2))
    sync(source, target)
    assert_same(source, target)


def test_a_lazy_stack_is_no_target():
    stack = lazy_stack([TensorDict(w=torch.zeros(2)) for _ in range(2)])
    with pytest.raises(WeightMismatchError, match="fresh copy"):
        sync({"w": torch.ones(2, 2)}, stack)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: WeightPublisher([torch.ones(1)]), TypeError, "not list"),
        (lambda: WeightPublisher(nn.ReLU()), ValueError, "no tensors"),
        (lambda: WeightPublisher({"a": {"b": 3}}), TypeError, "a.b is a int"),
        (lambda: WeightPublisher({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}), DevsafeError, "both"),
        (lambda: WeightPublisher({"a": torch.eye(2).to_sparse()}), DevsafeError, "a is sparse"),
        (lambda: WeightPublisher(nn.LazyLinear(2)), DevsafeError, "weight .*forward"),
        (lambda: WeightPublisher({"policy": nn.Linear(1, 1)}), TypeError, "policy .*ModuleDict"),
        (lambda: WeightPublisher(Counted(), dtype=torch.int8), TypeError, "floating-point"),
        (lambda: WeightPublisher(Counted(), name=""), TypeError, "name .*''"),
        (lambda: WeightSubscriber(Counted(), Counted()), TypeError, "name .*Counted"),
        (lambda: WeightSubscriber("any", Counted(), timeout=-1), ValueError, "timeout"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


@both_modes
def test_verify_names_each_tensor_that_differs(copying):
    source, target = Counted(), Counted()
    with WeightPublisher(source) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copying)
        with pytest.raises(DevsafeError, match=r"Call pull\(\)"):
            subscriber.verify()
        publisher.publish()
        subscriber.pull()
        subscriber.verify()
        target.layers[2].bias.data[5] = -0.0
        target.head.weight.data[-1, -1] = 1e-30
        target.step = 9
        with pytest.raises(WeightMismatchError) as caught:
            subscriber.verify()
    names = [line.strip() for line in str(caught.value).splitlines()[1:-1]]
    assert names == ["embed.weight", "head.weight", "layers.2.bias", "_extra_state"]


def test_wrappers_keep_the_keys_and_fsdp1_is_refused(tmp_path):
    run_script(
        tmp_path,
        f"""
        import pytest, torch, torch.distributed as dist
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from devsafe import DevsafeError, WeightPublisher
        from tests.library.weights.peers import sync

        dist.init_process_group("gloo", {(tmp_path / "store").as_uri()!r}, rank=0, world_size=1)
        make = lambda: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        source, target = make(), make()
        source[1] = checkpoint_wrapper(source[1])
        sync(torch.compile(torch.nn.parallel.DistributedDataParallel(source), backend="eager"), target)
        assert torch.equal(source(torch.ones(2)), target(torch.ones(2)))
        sync(torch.compile(source, backend="eager").state_dict(), target)

        hooked, seen = make(), []
        hooked[1].register_load_state_dict_post_hook(lambda module, _: seen.append(module.weight.clone()))
        hooked[0] = checkpoint_wrapper(hooked[0])
        sync(target, torch.nn.parallel.DistributedDataParallel(hooked))
        sync(torch.compile(torch.nn.parallel.DistributedDataParallel(hooked), backend="eager"), plain := make())
        assert torch.equal(plain(torch.ones(2)), target(torch.ones(2))) and seen[0].equal(target[1].weight)

        sharded = fully_shard(make(), mesh=dist.init_device_mesh("cpu", (1,)))
        with pytest.raises(DevsafeError, match="sharded by FSDP1. Give the publisher a function"):
            WeightPublisher(FullyShardedDataParallel(make(), device_id=torch.device("cpu")))
        gathered = {{key: value.full_tensor() for key, value in sharded.state_dict().items()}}
        sync(gathered, target)
        assert torch.equal(gathered["0.weight"], target[0].weight)
        dist.destroy_process_group()
        """,
        env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    )
