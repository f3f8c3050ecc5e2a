"""Aliases, cycles, columns and growth. A cast to float64 stands for a move whose values can be read."""

import collections
import contextlib
import copy
import enum
import io
import itertools
import pickle
import sys
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from devsafe import DevsafeError, check_device, move, synchronize

KEYS = "abc"
WRITTEN = "written"
LEAVES = torch.Tensor | np.ndarray | str
Row = collections.namedtuple("Row", list(KEYS))


class InPlace(SimpleNamespace):
    def to(self, device):
        return self


class Functional(SimpleNamespace):
    def to(self, device):
        return copy.copy(self)


class Scribbler(SimpleNamespace):
    """Its `to` writes to every tensor, array and object that it can reach."""

    def to(self, device):
        for obj in shape(self)[1]:
            if isinstance(obj, torch.Tensor | np.ndarray):
                obj[0] = 9
            elif not isinstance(obj, Row | str):
                entries(obj)["written"] = WRITTEN


class Message(SimpleNamespace):
    def to(self, recipient):
        self.a = recipient


def entries(obj):
    return obj._asdict() if isinstance(obj, Row) else obj if isinstance(obj, dict) else vars(obj)


@st.composite
def graphs(draw, cycles, with_to=(InPlace, Functional)):
    """Objects whose entries a, b and c are tensors, arrays, text or each other."""
    makers = st.sampled_from([dict, collections.OrderedDict, SimpleNamespace, Message, Row, *with_to])
    pool = [torch.tensor([0.5]), torch.tensor([1.5]), torch.tensor([2]), np.zeros(1), "text"]
    for make in draw(st.lists(makers, min_size=1, max_size=7)):
        pool.append(make(**{key: pool[-draw(st.integers(1, len(pool)))] for key in KEYS}))
    for obj in pool[5:]:
        if cycles and not isinstance(obj, Row) and draw(st.booleans()):
            entries(obj)[draw(st.sampled_from(KEYS))] = pool[draw(st.integers(5, len(pool) - 1))]
    return pool[-1]


def shape(batch):
    """Every object once, with references as numbers. Two graphs have one shape if they are alike."""
    objects, numbers, found = [batch], {id(batch): 0}, []
    for obj in objects:
        if isinstance(obj, LEAVES):
            found.append(repr(obj))
            continue
        for value in entries(obj).values():
            if numbers.setdefault(id(value), len(objects)) == len(objects):
                objects.append(value)
        found.append((type(obj), {key: numbers[id(value)] for key, value in entries(obj).items()}))
    return found, objects


def cast(tensor):
    return tensor.to(torch.float64) if tensor.is_floating_point() else tensor


def moved_deep_copy(batch):
    """The definition of `move`: a deep copy with `.to` called on every tensor.

    It goes through pickle, since `copy.deepcopy` doubles a named tuple that lies in a cycle.
    """
    tensors = {id(x): cast(x).clone() for x in shape(batch)[1] if isinstance(x, torch.Tensor)}

    class Writer(pickle.Pickler):
        def persistent_id(self, obj):
            return id(obj) if isinstance(obj, torch.Tensor) else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, identity):
            return tensors[identity]

    file = io.BytesIO()
    Writer(file).dump(batch)
    return Reader(io.BytesIO(file.getvalue())).load()


PATHS = st.lists(st.sampled_from(KEYS), min_size=2, max_size=3).map(".".join)


@settings(max_examples=150)
@given(graphs(cycles=True), st.lists(PATHS.map("{}.absent".format) | st.just("**.a.absent"), max_size=2))
def test_any_graph_moves_as_a_deep_copy_would(batch, patterns):
    before = shape(batch)[0]
    moved = move(batch, "cpu", dtype=torch.float64, skip=patterns, tensorize=patterns)
    assert shape(moved)[0] == shape(moved_deep_copy(batch))[0]
    assert shape(batch)[0] == before


@settings(max_examples=300)
@given(
    graphs(cycles=True, with_to=[Scribbler, InPlace]) | graphs(cycles=False, with_to=[Scribbler, Functional])
)
def test_what_own_to_writes_goes_to_a_deep_copy(batch):
    before = shape(batch)[0]
    expected = moved_deep_copy(batch)
    for obj in shape(expected)[1]:
        dtypes = {x.dtype for x in shape(obj)[1] if isinstance(x, torch.Tensor)}
        # It is left out only where there are tensors, and all are in place.
        if isinstance(obj, Scribbler) and (dtypes != {torch.int64} or holds_one_without_tensors(obj)):
            obj.to("cpu")
    assert shape(move(batch, "cpu", dtype=torch.float64))[0] == shape(expected)[0]
    assert shape(batch)[0] == before


def holds_one_without_tensors(batch):
    with_to = [obj for obj in shape(batch)[1] if isinstance(obj, Scribbler | InPlace | Functional)]
    return any(not any(map(torch.is_tensor, shape(obj)[1])) for obj in with_to)


@settings(max_examples=150)
@given(
    graphs(cycles=True, with_to=[Scribbler, Functional]), st.lists(PATHS | st.sampled_from(KEYS), max_size=3)
)
def test_no_own_to_changes_the_input_whatever_is_skipped(batch, skip):
    before = shape(batch)[0]
    move(batch, "cpu", dtype=torch.float64, skip=skip)
    assert shape(batch)[0] == before


def unfold(obj, path=()):
    yield path, obj
    if not isinstance(obj, LEAVES):
        for key, value in entries(obj).items():
            yield from unfold(value, (*path, key))


@settings(max_examples=150)
@given(graphs(cycles=False), st.lists(PATHS, max_size=3))
def test_skip_splits_only_what_it_treats_differently(batch, skip):
    def is_skipped(path):
        return any(".".join(path[:length]) in skip for length in range(len(path) + 1))

    moved = dict(unfold(move(batch, "cpu", dtype=torch.float64, skip=skip)))
    results = collections.defaultdict(set)
    for path, obj in unfold(batch):
        if is_skipped(path) and path[:-1] and is_skipped(path[:-1]):
            assert moved[path] is obj
        if isinstance(obj, torch.Tensor):
            assert repr(moved[path]) == repr(obj if is_skipped(path) else cast(obj))
        floats = [inner for inner, x in unfold(obj) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        treatment = tuple(is_skipped(path + inner) for inner in floats)
        if not is_skipped(path) and not all(treatment):
            results[id(obj), treatment].add(id(moved[path]))
    assert all(len(copies) == 1 for copies in results.values())


@settings(max_examples=150)
@given(graphs(cycles=True), st.lists(PATHS | st.sampled_from(KEYS), max_size=3))
def test_check_device_accepts_what_move_gives(batch, skip):
    before = shape(batch)[0]
    check_device(move(batch, "meta", skip=skip), "meta", skip=skip)
    assert shape(batch)[0] == before


def test_a_pattern_does_not_unroll_a_cycle():
    group = SimpleNamespace(meta={"ids": torch.ones(1)}, tokens=[1], samples=[])
    group.samples.append(SimpleNamespace(x=torch.ones(1), group=group))
    moved = move(group, "meta", skip="meta.ids", tensorize="samples")
    assert moved.samples[0].group is moved
    assert (moved.meta["ids"].is_cpu, moved.samples[0].x.is_meta, moved.tokens) == (True, True, [1])


def test_an_alias_survives_patterns_that_change_nothing_in_it():
    shared = {"x": torch.ones(1), "there": torch.ones(1, device="meta"), "notes": ["a"]}
    moved = move({"a": shared, "b": shared}, "meta", skip=["a.there", "b.notes"], tensorize="a")
    assert moved["a"] is moved["b"] is not shared


def test_immutable_containers_in_cycles_and_sets():
    Key = collections.namedtuple("Key", "x")
    inner = {"keys": frozenset({Key(torch.ones(1))})}
    inner["ring"] = ((MappingProxyType(inner),),)
    moved = move(inner["ring"], "meta")
    (key,) = moved[0][0]["keys"]
    assert moved[0][0]["ring"] is moved
    assert key.x.is_meta and key in moved[0][0]["keys"]


LONG, FLOAT = torch.int64, torch.float32


@pytest.mark.parametrize(
    ("column", "dtypes"),
    [
        ([[], [1]], [LONG, LONG]),
        ([{"ids": []}, {"ids": [1]}], [LONG, LONG]),
        ([{"ids": (1,), "rewards": ()}, {"ids": (), "rewards": (0.5,)}], [LONG, FLOAT, LONG, FLOAT]),
        ({"first": {"ids": [1]}, "second": {"ids": []}}, [LONG, LONG]),
        ({"ids": [1], "rewards": []}, [LONG, FLOAT]),
        ([[[1], []], [[]]], [LONG] * 3),
        (([1], []), [LONG, LONG]),
        ([([1], [0.5]), ([], [])], [LONG, FLOAT, LONG, FLOAT]),
        ([np.ones(1, np.int32), [], np.array([])], [torch.int32] * 3),
        ([torch.ones(1, dtype=torch.half), []], [torch.half] * 2),
        ([[True], []], [torch.bool] * 2),
        ([[0, 0], [], [0.5]], [FLOAT] * 3),
        ([[2**24 + 1], [0.5]], [LONG, FLOAT]),
        ([[1], torch.tensor([])], [LONG, FLOAT]),
    ],
)
def test_the_samples_of_a_column_agree_on_a_dtype(column, dtypes):
    moved = move({"column": column}, "cpu", tensorize="column")
    assert [x.dtype for x in torch.utils._pytree.tree_leaves(moved)] == dtypes


def group(count, extra=None, container=list):
    whole = SimpleNamespace(status=enum.Enum("Status", "DONE").DONE, extra=extra)
    whole.samples = container(SimpleNamespace(x=torch.ones(1), group=whole) for _ in range(count))
    for sample in whole.samples:
        sample.siblings = whole.samples
    return whole


def chain(count, make=SimpleNamespace):
    steps = [make(x=torch.ones(1), ids=[], next=None) for _ in range(count)]
    for step, following in itertools.pairwise(steps):
        step.next, following.previous = following, step
    return steps[0]


JOBS = {
    "cycles": lambda n: move(group(n), "meta", skip="samples.a.b"),
    "cycles through a tuple": lambda n: move(group(n, container=tuple).samples, "meta"),
    "chain": lambda n: move(chain(n), "meta", tensorize="ids"),
    "chain with own to": lambda n: move(chain(n, Functional), "meta"),
    "chain by two paths": lambda n: move(dict.fromkeys("ab", chain(n)), "meta", skip="a.**.y"),
    "empty samples": lambda n: move({"ids": [[] for _ in range(n)] + [[1]]}, "cpu", tensorize="ids"),
    "refusal": lambda n: move(iter([group(n)]), "meta"),
    "many sealed": lambda n: move([group(n), [iter([i]) for i in range(n)]], "meta"),
    "check_device": lambda n: check_device(chain(n), "meta"),
    "synchronize": lambda n: synchronize(group(n)),
}


def lines_run(job, size):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(DevsafeError):
            job(size)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_batch_is_ten_times_the_work(name):
    lines_run(JOBS[name], 2)
    assert 5 < lines_run(JOBS[name], 1200) / lines_run(JOBS[name], 120) < 12


def test_linked_steps_are_named_by_their_shortest_path():
    steps = [chain(300)]
    while steps[-1].next:
        steps.append(steps[-1].next)
    moved = move(steps, "meta")
    assert moved[0].next is moved[1]
    moved[299].x = torch.ones(1)
    with pytest.raises(DevsafeError, match=r"\n  \[299\]\.x  cpu"):
        check_device(moved)
