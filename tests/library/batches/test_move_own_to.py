"""Objects that have a `to` of their own, and those that must be moved in place."""

import array
import collections
import dataclasses
import enum
import queue
import random
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import TensorDict
from tokenizers import Tokenizer, models
from torchrl.data import Categorical, Composite
from transformers import BatchFeature, DynamicCache, PreTrainedTokenizerFast

from devsafe import DevsafeError, check_device, move


class Holder:
    def __init__(self, held, action=lambda self: None):
        self.x, self.held, self.action = torch.ones(2), held, action

    def to(self, device):
        return self.action(self)


def set_first(held):
    held[0] = 7


SEEDS = {random.Random(seed).getstate(): seed for seed in (0, 7)}
# How to make something with no tensor to move, how to write to it, and how to read it.
WRITES = {
    "dict": (lambda: {0: 0}, set_first, lambda held: held[0]),
    "in a tuple": (lambda: ([0],), lambda held: set_first(held[0]), lambda held: held[0][0]),
    "set": (set, lambda held: held.add(7), sum),
    "deque": (lambda: collections.deque([0]), set_first, sum),
    "object": (SimpleNamespace, lambda held: setattr(held, "n", 7), lambda held: getattr(held, "n", 0)),
    "array": (lambda: np.zeros(1), set_first, sum),
    "masked array": (lambda: np.ma.zeros(1), set_first, sum),
    "object array": (lambda: np.array([{0: 0}]), lambda held: set_first(held[0]), lambda held: held[0][0]),
    "bytearray": (lambda: bytearray(1), set_first, sum),
    "array.array": (lambda: array.array("i", [0]), set_first, sum),
    "Series": (lambda: pd.Series([0]), set_first, sum),
    "DataFrame": (lambda: pd.DataFrame({0: [0]}), set_first, lambda held: held[0].sum()),
    "generator": (
        lambda: torch.Generator().manual_seed(0),
        lambda held: held.manual_seed(7),
        lambda held: held.initial_seed(),
    ),
    "module": (lambda: torch.nn.Dropout(0), lambda held: setattr(held, "p", 7), lambda held: held.p),
    "random": (lambda: random.Random(0), lambda held: held.seed(7), lambda held: SEEDS[held.getstate()]),
}


@pytest.mark.parametrize("name", WRITES)
def test_own_to_writes_to_the_result_and_never_to_the_input(name):
    make, write, read = WRITES[name]
    held = make()

    def act(self):
        write(self.held)

    def fail(self):
        act(self)
        raise KeyError("half-way")

    moved, alias = move([Holder(held, act), held], "meta")
    with pytest.raises(KeyError, match="half-way"):
        move(Holder(held, fail), "meta")

    assert (read(held), read(moved.held)) == (0, 7)
    assert alias is moved.held


class Handle:
    def __del__(self):
        pass


def closure(x):
    return lambda: x


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Sequential(torch.nn.Linear(1, 1, dtype=torch.half)),
        lambda: torch.optim.SGD([torch.ones(1).half()]),
        lambda: closure(torch.arange(2)),
        Handle,
        threading.Lock,
        queue.Queue,
    ],
)
def test_own_to_is_refused_if_it_could_reach_what_cannot_be_copied(make):
    batch = {"rows": [Holder(make(), lambda self: pytest.fail("It has run."))]}
    with pytest.raises(DevsafeError, match=r'^rows\[0\]\.held is a \w+, .*skip="rows\[0\]\.held"'):
        move(batch, "cpu", dtype=torch.half)

    (moved,) = move(batch, "cpu", dtype=torch.half, skip="rows[0].held")["rows"]
    assert moved.x.dtype == torch.half and moved.held is batch["rows"][0].held
    assert move(batch, "cpu")["rows"][0].held is moved.held


def test_what_lies_beside_an_object_with_its_own_to_is_not_copied():
    lock, notes, model = threading.Lock(), ["a", ()], torch.nn.Linear(1, 1, device="meta")
    moved = move([Holder(()), lock, notes, model], "meta")
    assert list(map(id, moved[1:])) == [id(lock), id(notes), id(model)]


@pytest.mark.parametrize("kind", [TypeError, ValueError, KeyError, IndexError, AttributeError, RuntimeError])
@pytest.mark.parametrize("contents", [None, torch.ones(1)])
def test_an_error_in_own_to_reaches_the_caller(kind, contents):
    class Broken(SimpleNamespace):
        def to(self, device):
            raise kind(device)

    with pytest.raises(kind) as error:
        move({"rows": [Broken(x=contents)]}, "meta")
    assert "rows[0]" in error.value.__notes__[0]
    assert move({"rows": [Broken(x=contents)]}, "meta", skip="rows")["rows"][0].x is contents


@pytest.mark.parametrize(
    "to",
    [
        lambda self, recipient: 1 / 0,
        lambda self, other=None, *contexts: 1 / 0,
        lambda self, *args, **kwargs: 1 / 0,
        lambda self, device, unit: 1 / 0,
    ],
)
def test_a_to_that_takes_no_device_is_not_called(to):
    def ask_the_magnitude(self, name):
        return getattr(self.magnitude, name)

    quantity = type("Quantity", (SimpleNamespace,), {"to": to, "__getattr__": ask_the_magnitude})
    entries = type("Entries", (dict,), {"to": to})(device="phone")
    measured = np.ones(1).view(type("Measured", (np.ndarray,), {"to": to}))
    others = [quantity(magnitude=np.ones(1)), entries, measured]

    moved = move([quantity(magnitude=torch.ones(1)), *others], "meta")

    assert moved[0].magnitude.is_meta
    assert list(map(id, moved[1:])) == list(map(id, others))


@pytest.mark.parametrize(
    ("to", "attributes"),
    [
        (lambda self, device, /: vars(self).update(where=device), {}),
        (lambda self, *, device: vars(self).update(where=device), {}),
        (lambda self, dtype=None, device=None: vars(self).update(where=device), {}),
        (lambda self, dest: vars(self).update(where=dest), {"device": None}),
        (lambda self, *args, **kwargs: vars(self).update(where=args[0]), {"device": None}),
        (lambda self, **options: vars(self).update(where=options["device"]), {"device": None}),
    ],
)
@pytest.mark.parametrize("owner", ["class", "object"])
def test_a_to_is_called_if_it_names_a_device_or_the_object_has_one(to, attributes, owner):
    cls = type("Sample", (SimpleNamespace,), {"to": to, **(attributes if owner == "class" else {})})
    sample = cls(x=torch.ones(1), where=None, **(attributes if owner == "object" else {}))
    assert (move(sample, "meta").where, sample.where) == (torch.device("meta"), None)


def test_own_to_of_objects_that_cannot_be_assembled():
    class Stream(random.Random):
        def to(self, device):
            self.where = device

    class Mode(enum.Enum):
        FAST = 1

        def to(self, device):
            self.where = device

    stream = Stream(0)
    moved, mode = move([stream, Mode.FAST], "meta")
    assert (moved.where, moved.random()) == (torch.device("meta"), stream.random())
    assert mode is Mode.FAST and not hasattr(mode, "where") and not hasattr(stream, "where")


@pytest.mark.parametrize(
    "write",
    [
        lambda ids: ids.add_(1),
        lambda ids: ids[1:].zero_(),
        lambda ids: ids.data.mul_(2),
        lambda ids: ids.numpy().fill(7),
        lambda ids: ids.unsqueeze_(0),
    ],
)
def test_own_to_writes_to_a_copy_of_a_tensor_that_is_already_in_place(write):
    ids, expected = torch.arange(3), torch.arange(3)
    write(expected)

    def act(self):
        write(self.held[0])

    moved, alias = move([Holder([ids], act), ids], "cpu", dtype=torch.half)

    assert torch.equal(ids, torch.arange(3)) and torch.equal(moved.held[0], expected)
    assert alias is moved.held[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.Tensor.to_sparse,
        lambda x: torch.nested.nested_tensor([x]),
        lambda x: torch.nested.nested_tensor([x], layout=torch.jagged),
        lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
        lambda x: torch.nn.Parameter(x, requires_grad=False),
    ],
)
def test_own_to_writes_to_a_copy_of_any_kind_of_tensor(wrap):
    def total(x):
        return sum(row.to_dense().sum().item() for row in x.unbind())

    def act(self):
        self.held.mul_(2)

    held = wrap(torch.ones(2, 2).half())
    moved = move(Holder(held, act), "cpu", dtype=torch.half)
    assert (total(held), total(moved.held)) == (4, 8)


def test_tensors_that_own_to_makes_end_on_the_device():
    in_place = Holder([], lambda self: self.held.append(torch.ones(1)))
    returned = Holder(None, lambda self: {"x": torch.ones(1)})
    moved = move([in_place, returned], "meta", dtype=torch.half)
    assert [(x.is_meta, x.dtype) for x in (moved[0].held[0], moved[1]["x"])] == [(True, torch.half)] * 2


def test_what_own_to_returns_takes_its_place_on_every_path():
    class Sample(collections.namedtuple("Sample", "x group moved")):
        def to(self, device):
            assert self.group.x.device == device
            return self._replace(moved=True)

    group = SimpleNamespace(samples=[], x=torch.ones(1))
    group.samples += [Sample(torch.ones(1), group, False)] * 2
    sample = move(group.samples[0], "meta")
    assert sample.moved
    assert sample.group.samples[0] is sample.group.samples[1] is sample


def test_own_to_may_wrap_the_object():
    moved = move(Holder(None, lambda self: SimpleNamespace(inner=[self])), "meta")
    assert moved.inner[0].x.is_meta


def test_a_method_that_an_object_keeps_is_bound_to_its_copy():
    batch = Holder(None)
    batch.held = batch.to
    moved = move(batch, "meta")
    assert (moved.held.__self__, batch.held.__self__) == (moved, batch)
    assert move([batch.held], "cpu")[0] is batch.held


def test_a_class_like_verls_data_proto():
    @dataclasses.dataclass
    class DataProto:
        batch: TensorDict
        non_tensor_batch: dict
        meta_info: dict

        def to(self, device):
            self.batch, self.meta_info["device"] = self.batch.to(device), device
            return self

    extras = {"images": np.array([{"pixels": torch.ones(2)}]), "uid": np.array(["a"], dtype=object)}
    data = DataProto(TensorDict(x=torch.ones(1), batch_size=[1]).lock_(), extras, {})
    moved = move(data, "meta")
    assert (moved.batch["x"].is_meta, moved.non_tensor_batch["images"][0]["pixels"].is_meta) == (True, True)
    assert moved.non_tensor_batch["uid"].tolist() == ["a"]
    assert (moved.meta_info, data.meta_info) == ({"device": torch.device("meta")}, {})


def test_a_tokenizers_output_shares_its_encodings():
    words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    encoded = PreTrainedTokenizerFast(tokenizer_object=words)(["a"], return_tensors="pt")
    moved = move(encoded, "meta")
    assert (moved.input_ids.is_meta, encoded.input_ids.is_cpu, moved.tokens()) == (True, True, ["a"])
    assert moved.encodings is encoded.encodings


def test_classes_of_other_libraries():
    cache = DynamicCache()
    cache.update(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2), 0)
    spec = Composite(b=Categorical(4), device="cpu")
    normal = torch.distributions.Independent(torch.distributions.Normal(torch.ones(2), 1), 1)
    batch = [cache, BatchFeature({"pixels": [torch.ones(1)]}), normal, pd.DataFrame({"a": [1]}), spec]

    moved = move(batch, "meta")

    check_device(moved, "meta")
    check_device(batch, "cpu")
    assert (moved[0].layers[0].keys.is_meta, moved[1].pixels[0].is_meta, moved[2].mean.is_meta) == (True,) * 3
    assert moved[3] is batch[3]
    assert [found.device.type for found in (moved[4], moved[4]["b"], spec, spec["b"])] == ["meta"] * 2 + [
        "cpu"
    ] * 2


class Lookahead:
    def __init__(self, parameters):
        self.slow = list(parameters)

    def step(self): ...

    def zero_grad(self): ...


@pytest.mark.parametrize(
    "wrap",
    [
        lambda optimizer: optimizer,
        lambda optimizer: SimpleNamespace(inner=optimizer),
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
        lambda optimizer: Lookahead(optimizer.param_groups[0]["params"]),
        Holder,
    ],
)
def test_an_optimizer_is_refused_like_a_module(wrap):
    batch = {"trainer": wrap(torch.optim.Adam(torch.nn.Linear(1, 1).parameters()))}
    with pytest.raises(DevsafeError, match=r"trainer\S* is a .*load_state_dict.* skip="):
        move(batch, "meta")
    assert move(batch, "meta", skip="trainer")["trainer"] is batch["trainer"]


def test_a_scheduler_with_nothing_to_move_is_not_copied():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    assert move([scheduler], "cpu")[0] is scheduler


def test_a_modules_tensors_go_by_their_names():
    with pytest.raises(DevsafeError, match=r"model\.0\.\w+.* model .*Sequential"):
        move({"model": torch.nn.Sequential(torch.nn.Linear(1, 1))}, "meta")
