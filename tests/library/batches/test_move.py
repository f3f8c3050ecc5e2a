"""`move` on every kind of container. The meta device stands for "somewhere else"."""

import collections
import dataclasses
import enum
import functools
import logging
import pickle
import types
import typing

import attrs
import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

from devsafe import DeviceResolutionError, DevsafeError, check_device, move, move_async, synchronize

Pair = collections.namedtuple("Pair", "x label")


class Typed(typing.NamedTuple):
    x: torch.Tensor
    label: str = "a"


@dataclasses.dataclass
class Scaled:
    x: torch.Tensor
    scale: dataclasses.InitVar[int] = 2
    calls: int = dataclasses.field(init=False, default=0)

    def __post_init__(self, scale):
        self.x = self.x * scale
        self.calls += 1


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    x: torch.Tensor


@attrs.frozen
class Attrs:
    x: torch.Tensor = attrs.field(converter=lambda x: x + 1)


class Model(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow"):
    x: torch.Tensor
    note: str = ""


class Plain:
    def __init__(self, x):
        self.x = x


class Private:
    __slots__ = ("__x", "unset")

    def __init__(self, x):
        self.__x = x

    x = property(lambda self: self.__x)


class AttributeDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class TaggedList(list):
    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class ReadOnly(collections.abc.Mapping):
    def __init__(self, x):
        self._entries = {"x": x}

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


@tensorclass
class Sample:
    x: torch.Tensor
    label: str


def objects(*items):
    array = np.empty(len(items), dtype=object)
    for position, item in enumerate(items):
        array[position] = item
    return array


def first(container):
    return next(iter(container))


def by_key(container):
    return container["x"]


def by_name(container):
    return container.x


# How to wrap a tensor, how to get it back, and its path.
CONTAINERS = {
    "bare": (lambda x: x, lambda x: x, "the batch"),
    "list": (lambda x: [x, "a", None], first, "[0]"),
    "tuple": (lambda x: (x, 1), first, "[0]"),
    "set": (lambda x: {x}, first, "[0]"),
    "frozenset": (lambda x: frozenset({x}), first, "[0]"),
    "deque": (lambda x: collections.deque([x], maxlen=3), first, "[0]"),
    "dict": (lambda x: {"x": x, 3: None}, by_key, "x"),
    "dict key": (lambda x: {x: "state"}, first, "<key>"),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x, y="a"), by_key, "x"),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), by_key, "x"),
    "Counter": (lambda x: collections.Counter(x=x), by_key, "x"),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), by_key, "[1].x"),
    "UserDict": (lambda x: collections.UserDict(x=x, y=None), by_key, "x"),
    "UserList": (lambda x: collections.UserList([x]), first, "[0]"),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), by_key, "x"),
    "own mapping": (ReadOnly, by_key, "x"),
    "attribute dict": (AttributeDict, by_name, "x"),
    "list subclass": (lambda x: TaggedList("t", [x]), first, "[0]"),
    "namedtuple": (lambda x: Pair(x, "a"), by_name, "x"),
    "NamedTuple": (Typed, by_name, "x"),
    "torch.return_types": (lambda x: x.sort(), lambda result: result.values, "values"),
    "dataclass": (Scaled, by_name, "x"),
    "frozen dataclass": (lambda x: Frozen(x=x), by_name, "x"),
    "attrs": (Attrs, by_name, "x"),
    "pydantic": (lambda x: Model(x=x), by_name, "x"),
    "pydantic extra": (lambda x: Model(x=x, more=x + 1), lambda model: model.more, "more"),
    "namespace": (lambda x: types.SimpleNamespace(x=x, to="a string"), by_name, "x"),
    "plain object": (Plain, by_name, "x"),
    "slots": (Private, by_name, "_Private__x"),
    "distribution": (lambda x: torch.distributions.Normal(x, 1), lambda normal: normal.loc, "loc"),
    "object array": (lambda x: objects({"x": x}, [1, 2]), lambda array: array[0]["x"], "[0].x"),
    "record array": (lambda x: np.array([({"x": x},)], [("f", object)]), lambda a: a["f"][0]["x"], "f[0].x"),
    "BatchEncoding": (lambda x: BatchEncoding({"x": x}, n_sequences=1), by_key, "x"),
    "ModelOutput": (lambda x: CausalLMOutput(logits=x), lambda output: output.logits, "logits"),
    "TensorDict": (lambda x: TensorDict(x=x, batch_size=[3], device="cpu"), by_key, "x"),
    "consolidated": (lambda x: TensorDict(x=x, batch_size=[3]).consolidate(), by_key, "x"),
    "lazy stack": (
        lambda x: lazy_stack([TensorDict(x=x), TensorDict(x=x[:1])]),
        lambda td: td[0]["x"],
        "[0].x",
    ),
    "tensorclass": (lambda x: Sample(x=x, label="a", batch_size=[3]), by_name, "x"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_is_moved_and_keeps_its_type(name):
    wrap, unwrap, _ = CONTAINERS[name]
    batch = wrap(torch.arange(3.0))
    before = unwrap(batch)

    moved = move(batch, "meta")
    cast = move(batch, "cpu", dtype=torch.float64)

    assert type(moved) is type(batch)
    assert unwrap(moved).is_meta
    assert unwrap(cast).dtype == torch.float64
    assert unwrap(cast).tolist() == before.tolist()
    assert unwrap(batch) is before
    assert unwrap(move(batch, "cpu")) is before
    check_device(moved, "meta")


@pytest.mark.parametrize("name", CONTAINERS)
def test_check_device_names_the_path_in_every_container(name):
    wrap, _, path = CONTAINERS[name]
    with pytest.raises(DevsafeError) as error:
        check_device(wrap(torch.arange(3.0)), "meta")
    assert f"\n  {path}  " in str(error.value)


def test_metadata_survives():
    x = torch.ones(2)
    state = torch.nn.BatchNorm1d(2).state_dict()
    reordered = collections.OrderedDict(a=x, b=x)
    reordered.move_to_end("a")
    batch = [
        collections.deque([x], 3),
        collections.defaultdict(list, x=x),
        state,
        TaggedList("t", [x]),
        Scaled(x),
    ]

    queue, default, new_state, tagged, scaled = move(batch, "meta")

    assert queue.maxlen == 3
    assert default.default_factory is list
    assert new_state._metadata == state._metadata
    assert tagged.tag == "t"
    assert scaled.calls == 1
    assert list(move(reordered, "meta")) == ["b", "a"]


def test_both_faces_of_a_container_agree():
    output = move(CausalLMOutput(logits=torch.ones(2)), "meta")
    assert output.logits is output["logits"] is output[0]
    attribute_dict = move(AttributeDict(torch.ones(2)), "meta")
    attribute_dict.y = 1
    assert attribute_dict["y"] == 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_writing_to_the_result_leaves_the_input_alone(device):
    batch = {"xs": [torch.ones(1)], "model": Model(x=torch.ones(1))}
    moved = move(batch, device)
    moved["xs"].clear()
    moved.pop("model").note = "changed"
    assert len(batch["xs"]) == 1
    assert batch["model"].model_fields_set == {"x"}


def test_what_holds_no_tensor_is_passed_through():
    color = enum.Enum("Color", "RED")
    others = [
        np.ones(3),
        [1.0],
        logging.getLogger("x"),
        color.RED,
        len,
        Plain,
        torch.Size([1]),
        range(3),
        pytest,
    ]
    moved = move([torch.ones(1), *others], "meta")
    assert all(after is before for after, before in zip(moved[1:], others, strict=True))


def test_shared_objects_stay_shared_and_cycles_survive():
    x, inner = torch.ones(2), []
    ring = (inner, x)
    inner += [ring, Plain(inner)]
    batch = {"a": x, "b": x, "ring": ring}
    batch["self"] = batch

    moved = move(batch, "meta")

    assert moved["a"].is_meta
    assert moved["a"] is moved["b"] is moved["ring"][1]
    assert moved["self"] is moved
    assert moved["ring"][0][0] is moved["ring"]
    assert moved["ring"][0][1].x is moved["ring"][0]


def test_an_object_with_many_paths_is_visited_once():
    batch = [torch.ones(1)]
    for _ in range(100):
        batch = [batch, batch]
    moved = move(batch, "meta", skip=["other", "a.b"])
    assert moved[0] is moved[1] is not batch[0]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), torch.ones(1))


def test_nesting_has_no_limit():
    moved = move(nested(5000), "meta")
    for _ in range(5000):
        (moved,) = moved
    assert moved.is_meta


class Handle(Plain):
    def __del__(self):
        pass


@pytest.mark.parametrize(
    "seal",
    [
        lambda x: lambda: x,
        lambda x: functools.partial(torch.add, x),
        lambda x: (item for item in [x]),
        lambda x: iter([x]),
        lambda x: {"x": x}.values(),
        lambda x: x.add,
        lambda x: ValueError(x),
        lambda x: objects({"x": x}).view(np.recarray),
        lambda x: torch.nn.ParameterList([x]),
        Handle,
    ],
)
def test_a_tensor_that_cannot_be_replaced_is_refused_by_path(seal):
    batch = {"x": torch.ones(1), "extras": [None, seal(torch.ones(1))]}
    with pytest.raises(DevsafeError, match=r"extras\[1\] is a .* skip="):
        move(batch, "meta")
    assert move(batch, "cpu")["extras"][1] is batch["extras"][1]
    assert move(batch, "meta", skip="extras")["x"].is_meta


def test_a_copy_that_fails_names_its_path():
    with pytest.raises(DevsafeError, match=r"a\.b\[0\] .*meta.*float32.*cpu"):
        move({"a": {"b": [torch.ones(1, device="meta")]}}, "cpu")


class InPlace:
    """Like verl's DataProto, it changes itself. It also forgets one of its tensors."""

    def __init__(self):
        self.entries, self.forgotten, self.device = {"x": torch.ones(1)}, torch.ones(1), "cpu"

    def to(self, device):
        self.entries["x"], self.device = self.entries["x"].to(device), device
        return self


def test_an_objects_own_to_runs_on_the_copy():
    original = InPlace()
    moved = move(original, "meta")
    assert (moved.device.type, moved.entries["x"].is_meta, moved.forgotten.is_meta) == ("meta", True, True)
    assert (original.device, original.entries["x"].is_cpu) == ("cpu", True)
    assert move(original, "meta", skip="x").entries["x"].is_cpu


def test_own_to_without_a_tensor_in_sight():
    class Lazy:
        device = None

        def to(self, device):
            self.device = device

    class Length:
        def to(self, unit):
            return {"m": 1, "km": 1000}[unit]

    lazy, length = Lazy(), Length()
    moved = move([lazy, length], "meta")
    assert (moved[0].device.type, lazy.device) == ("meta", None)
    assert type(moved[1]) is Length


def test_packed_sequence_keeps_its_batch_sizes_on_the_host():
    moved = move(pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False), "meta")
    assert (moved.data.is_meta, moved.sorted_indices.is_meta, moved.batch_sizes.is_cpu) == (True, True, True)
    check_device(moved)


def test_tensordict_moves_its_ragged_entries_and_keeps_its_metadata():
    batch = TensorDict(x=torch.ones(2), inner={"y": torch.ones(2)}, batch_size=[2], names=["n"], device="cpu")
    batch.set_non_tensor("ragged", [torch.ones(1), torch.ones(2)])
    batch["stacked"] = NonTensorStack(NonTensorData(torch.ones(1)), NonTensorData(torch.ones(2)))
    batch["prompts"] = ["a", "b"]

    moved = move(batch.lock_(), "meta")

    assert all(x.is_meta for x in [*moved["ragged"], *moved["stacked"], moved["inner", "y"]])
    assert all(x.is_cpu for x in [*batch["ragged"], *batch["stacked"]])
    assert (moved.device.type, moved["inner"].device.type, batch.device.type) == ("meta", "meta", "cpu")
    assert (moved.names, moved.is_locked, list(moved["prompts"])) == (["n"], True, ["a", "b"])
    moved.unlock_()["prompts"][0] = "c"
    moved["inner", "z"] = torch.ones(2)
    assert (batch.is_locked, batch["inner"].is_locked, list(batch["prompts"])) == (True, True, ["a", "b"])


def test_tensordict_claims_nothing_that_is_no_longer_true():
    batch = TensorDict(x=torch.ones(2), y=torch.ones(2), batch_size=[2], device="cpu")
    partly = move(batch, "meta", skip="y")
    assert (partly.device, partly["x"].is_meta, partly["y"].is_cpu) == (None, True, True)
    assert not move(batch.clone().share_memory_(), "cpu", dtype=torch.half).is_shared()
    cast = move(batch.consolidate(metadata=True), "cpu", dtype=torch.half)
    assert pickle.loads(pickle.dumps(cast))["x"].dtype == torch.half


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_nested_tensors():
    rows = [torch.ones(1), torch.ones(2)]
    batch = [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]
    batch += [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged)]
    for before, after in zip(batch, move(batch, "cpu", dtype=torch.float64), strict=True):
        assert (after.layout, after.is_nested, after.dtype) == (
            before.layout,
            before.is_nested,
            torch.float64,
        )


def test_dtype_casts_floats_only():
    """transformers#6582"""
    batch = [torch.tensor([70_001]), torch.tensor([True]), torch.tensor([1j]), torch.tensor([0.5])]
    moved = move(batch, "cpu", dtype=torch.half)
    assert all(after is before for after, before in zip(moved[:3], batch, strict=False))
    assert moved[3].dtype == torch.half


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("ids", {"ids", "meta.ids", "rows.0.ids", "rows.1.ids"}),
        (["meta"], {"meta.ids", "meta.deep.mask"}),
        (["meta.ids"], {"meta.ids"}),
        (["meta.*.mask"], {"meta.deep.mask"}),
        (["**.mask"], {"meta.deep.mask"}),
        (["rows.*.ids"], {"rows.0.ids", "rows.1.ids"}),
        (["rows.ids"], {"rows.0.ids", "rows.1.ids"}),
        (["rows[1].ids"], {"rows.1.ids"}),
        (["ma*"], {"meta.deep.mask"}),
        (["head.*"], {"head.weight"}),
        (["head.weight"], {"head.weight"}),
        (["absent", "deep.mask"], set()),
    ],
)
def test_skip(skip, left):
    x = torch.ones(1)
    row = {"ids": x}
    batch = {"ids": x, "meta": {"ids": x, "deep": Plain(None)}, "rows": [row, row], "head.weight": x}
    batch["meta"]["deep"].mask = x
    moved = move(batch, "meta", skip=skip)
    found = {
        "ids": moved["ids"],
        "meta.ids": moved["meta"]["ids"],
        "meta.deep.mask": moved["meta"]["deep"].mask,
        "rows.0.ids": moved["rows"][0]["ids"],
        "rows.1.ids": moved["rows"][1]["ids"],
        "head.weight": moved["head.weight"],
    }
    assert {path for path, tensor in found.items() if tensor is x} == left
    check_device(moved, "meta", skip=skip)


def test_tensorize_makes_one_tensor_of_each_innermost_list():
    array = np.arange(4, dtype=">i4")[::-1]
    batch = {
        "tokens": [[], [1, 2], [3, 4]],
        "extra": {"scores": [0.1, 1], "array": array, "flags": (True, np.False_), "names": ["a"], "count": 3},
        "lengths": [0, 2, 2],
    }
    moved = move(batch, "cpu", tensorize=["tokens", "extra"], dtype=torch.float64)
    assert [(x.dtype, x.tolist()) for x in moved["tokens"]] == [(torch.int64, x) for x in batch["tokens"]]
    assert moved["extra"]["scores"].tolist() == [0.1, 1]
    assert moved["extra"]["array"].tolist() == [3, 2, 1, 0]
    assert moved["extra"]["flags"].dtype == torch.bool
    assert (moved["extra"]["names"], moved["extra"]["count"], moved["lengths"]) == (["a"], 3, [0, 2, 2])
    assert batch["tokens"][1] == [1, 2]


def test_tensorize_copies_arrays_and_yields_to_skip():
    array = np.zeros(2)
    moved = move({"a": array, "b": array}, "cpu", tensorize="*", skip="b")
    moved["a"] += 1
    assert moved["b"] is array
    assert not array.any()


def test_tensorize_inside_other_containers():
    ragged = TensorDict(batch_size=[2]).set_non_tensor("tokens", [[1], [2, 3]])
    batch = [BatchEncoding({"tokens": [[1], [2, 3]]}), ragged, {"tokens": objects([1], [2, 3])}]
    for moved in move(batch, "cpu", tensorize="tokens"):
        assert [x.tolist() for x in moved["tokens"]] == [[1], [2, 3]]


def test_bad_arguments():
    with pytest.raises(DeviceResolutionError, match="'gpu'"):
        move({}, "gpu")
    with pytest.raises(TypeError, match=r"^dtype "):
        move({}, "cpu", dtype=torch.int32)
    with pytest.raises(TypeError, match=r"^skip "):
        move({}, "cpu", skip=[3])
    with pytest.raises(DevsafeError, match=r"ids\[1\].*tensorize="):
        move({"ids": [[1], [2**80]]}, "cpu", tensorize="ids")


def test_a_transfer_gives_the_batch_as_it_was_and_only_through_wait():
    batch = {"xs": [torch.ones(1)]}
    transfer = move_async(batch, "meta")
    batch["xs"].clear()
    with pytest.raises(TypeError, match="wait"):
        pickle.dumps(transfer)
    assert transfer.wait()["xs"][0].is_meta
    assert transfer.wait() is transfer.wait()


def test_synchronize_on_the_host_takes_anything_but_a_bad_device():
    synchronize()
    synchronize("cpu", torch.ones(1), {"prompt": "gpu"}, torch.nn.Linear(1, 1))
    with pytest.raises(DeviceResolutionError):
        synchronize("gpu")


def test_the_message_of_check_device():
    batch = {key: [torch.ones(212, device="meta") for _ in range(512)] for key in ("log_probs", "advantages")}
    batch["log_probs"][17], batch["advantages"][17] = torch.ones(212), torch.ones(212)
    with pytest.raises(DevsafeError) as error:
        check_device(batch)
    headline, *rows, advice = str(error.value).splitlines()
    assert "2 of 1,024" in headline and 'move(batch, "meta")' in advice
    assert rows == ["  log_probs[17]   cpu  float32 (212,)", "  advantages[17]  cpu  float32 (212,)"]
    with pytest.raises(DevsafeError, match=r"advantages\[\*\]  meta  511 more"):
        check_device(batch, "cpu")


WRAPPERS = [list, tuple, collections.deque, collections.UserList, Plain, lambda items: dict(enumerate(items))]
BATCHES = st.recursive(
    st.none() | st.text(max_size=2) | st.lists(st.integers(0, 9), max_size=3).map(torch.FloatTensor),
    lambda inner: st.builds(lambda wrap, items: wrap(items), st.sampled_from(WRAPPERS), st.lists(inner)),
)


def describe(batch, change=lambda tensor: tensor):
    if isinstance(batch, torch.Tensor):
        return change(batch).dtype, batch.tolist()
    if batch is None or isinstance(batch, str):
        return batch
    items = batch.x if isinstance(batch, Plain) else batch.values() if isinstance(batch, dict) else batch
    return type(batch), [describe(item, change) for item in items]


@given(BATCHES)
def test_any_batch_keeps_its_shape(batch):
    before = describe(batch)
    assert describe(move(batch, "cpu", dtype=torch.float64)) == describe(batch, torch.Tensor.double)
    assert describe(batch) == before
