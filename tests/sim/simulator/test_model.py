"""The parts of the simulator that know nothing of torch."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devsafe.sim.model.machine import Spec, parse_size
from devsafe.sim.model.masks import visible_cards
from devsafe.sim.model.timeline import QUEUE_DEPTH, Timeline

CUDA, NPU = Spec.of("cuda", 4), Spec.of("npu", 4)
UUIDS = [f"GPU-{CUDA.uuid(card)}" for card in range(4)]


@pytest.mark.parametrize(
    ("mask", "cards"),
    [
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,,1", [0]),
        ("0,9,1", [0]),
        ("0,1,1", []),
        (" 0, 1", [0, 1]),
        ("all", []),
        (f"{UUIDS[3]},{UUIDS[1][:12]}", [3, 1]),
        (f"{UUIDS[3]}, {UUIDS[1]}", [3]),
        (f"{UUIDS[3]},1", [3]),
        ("GPU-", []),
    ],
)
def test_nvidia_masks(mask, cards):
    assert visible_cards(CUDA, {"CUDA_VISIBLE_DEVICES": mask, "ASCEND_RT_VISIBLE_DEVICES": ""}) == cards


@pytest.mark.parametrize(
    ("mask", "cards"), [("1,3", [1, 3]), ("3,1", []), ("1,1", []), ("0, 1", [0]), ("2,7", [2])]
)
def test_ascend_masks(mask, cards):
    assert visible_cards(NPU, {"ASCEND_RT_VISIBLE_DEVICES": mask, "CUDA_VISIBLE_DEVICES": ""}) == cards


@given(st.text("0123459,- +xGPU"), st.sampled_from([CUDA, NPU]))
def test_any_mask_gives_distinct_real_cards(mask, spec):
    cards = visible_cards(spec, {"CUDA_VISIBLE_DEVICES": mask, "ASCEND_RT_VISIBLE_DEVICES": mask})
    assert len(set(cards)) == len(cards) and set(cards) <= {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("text", "nbytes"), [("16GiB", 2**34), ("1.5 kb", 1500), ("64Mi", 2**26), (512, 512)]
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize(
    "wrong",
    [
        {"backend": "tpu"},
        {"devices": 0},
        {"devices": 17},
        {"memory": "lots"},
        {"memory": 0},
        {"platform": "mac"},
        {"late": 2},
    ],
)
def test_a_bad_machine_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} is "):
        Spec.of(**wrong)


STREAMS = st.tuples(st.integers(0, 1), st.integers(0, 1))


@given(
    st.lists(st.tuples(st.sampled_from(["copy", "copy", "follow", "wait"]), STREAMS, STREAMS), max_size=40)
)
def test_a_copy_lands_exactly_when_a_wait_reaches_it(steps):
    timeline, landed, behind, expected = Timeline(late=1, seed=0), [], {}, set()
    for number, (action, stream, other) in enumerate(steps):
        mine = behind.setdefault(stream, set())
        if action == "copy":
            timeline.enqueue(stream, -number - 1, number, lambda number=number: landed.append(number))
            mine.add(number)
        elif action == "follow":
            timeline.follow(stream, timeline.now(other))
            mine |= behind.get(other, set())
        else:
            timeline.wait(timeline.now(stream))
            expected |= mine
        assert sorted(landed) == sorted(expected)


def on_time(late, seed, count):
    timeline, landed = Timeline(late, seed), []
    for number in range(count):
        timeline.enqueue((0, 0), -number - 1, number, lambda number=number: landed.append(number))
    return landed


def test_a_seeded_share_finishes_in_time():
    assert on_time(0.25, 1, 400) == on_time(0.25, 1, 400) != on_time(0.25, 2, 400)
    assert 260 < len(on_time(0.25, 1, 400)) < 340


def test_the_queue_is_bounded():
    assert on_time(1, 0, QUEUE_DEPTH) == []
    assert on_time(1, 0, QUEUE_DEPTH + 1)[:2] == [0, 1]


@given(st.lists(st.tuples(STREAMS, st.integers(0, 5), st.integers(0, 5)), max_size=30), STREAMS)
def test_a_kernel_lands_only_the_copies_that_lead_to_its_buffer(copies, kernels_stream):
    timeline, landed = Timeline(late=1, seed=0), []
    for number, (stream, source, target) in enumerate(copies):
        timeline.enqueue(stream, source, target, lambda number=number: landed.append(number))
    needed, expected = {0}, []
    for number, (stream, *buffers) in reversed(list(enumerate(copies))):
        if stream == kernels_stream and needed.intersection(buffers):
            needed.update(buffers)
            expected.insert(0, number)
    still_used = any(0 in copy[1:] for number, copy in enumerate(copies) if number not in expected)
    assert timeline.touch(kernels_stream, 0) == still_used
    assert landed == expected
