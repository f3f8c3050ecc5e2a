"""Random programs on several streams, against every order in which a card could run their kernels."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

STREAMS, BUFFERS = st.integers(0, 2), st.integers(0, 2)
# Each takes a target and a source, as tensors or as numbers.
KERNELS = {
    "copy": (lambda to, source: to.copy_(source), lambda to, source: source),
    "add": (lambda to, source: to.add_(source), lambda to, source: to + source),
    "triple": (lambda to, source: torch.mul(source, 3, out=to), lambda to, source: source * 3),
    "upload": (lambda to, source: to.copy_(torch.tensor([50]), non_blocking=True), lambda to, source: 50),
    "pinned": (
        lambda to, source: to.copy_(torch.tensor([70]).pin_memory(), non_blocking=True),
        lambda to, source: 70,
    ),
}
START = (1, 10, 100)


def programs(kernels):
    step = (
        st.tuples(st.sampled_from(sorted(kernels)), STREAMS, BUFFERS, BUFFERS)
        | st.tuples(st.just("wait_stream"), STREAMS, STREAMS)
        | st.tuples(st.just("synchronize"), STREAMS)
    )
    return st.lists(step, min_size=4, max_size=11)


def on_the_card(program):
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    buffers = [torch.tensor([value], device="cuda") for value in START]
    torch.cuda.synchronize()
    for name, stream, *others in program:
        if name == "wait_stream":
            streams[stream].wait_stream(streams[others[0]])
        elif name == "synchronize":
            streams[stream].synchronize()
        else:
            with torch.cuda.stream(streams[stream]):
                KERNELS[name][0](buffers[others[0]], buffers[others[1]])
    torch.cuda.synchronize()
    return tuple(buffer.item() for buffer in buffers)


def predecessors(program):
    """For each kernel's place in the program, the kernels that must run before it."""
    behind, before = [set(), set(), set()], {}
    for place, (name, stream, *others) in enumerate(program):
        if name == "wait_stream":
            behind[stream] |= behind[others[0]]
        elif name == "synchronize":
            behind = [each | behind[stream] for each in behind]
        else:
            before[place] = frozenset(behind[stream])
            behind[stream].add(place)
    return before


def possible_results(program):
    before, states = predecessors(program), {(frozenset(), START)}
    for _ in before:
        later = set()
        for done, values in states:
            for place in (place for place in before if place not in done and before[place] <= done):
                name, _, to, source = program[place]
                changed = list(values)
                changed[to] = KERNELS[name][1](values[to], values[source])
                later.add((done | {place}, tuple(changed)))
        states = later
    return {values for _, values in states}


def without_races(program):
    """Put a wait before each kernel that shares a buffer with an earlier one, unless both only read it."""
    mended = []
    for name, stream, *buffers in program:
        if name in KERNELS:
            for other, its_stream, *its_buffers in list(mended):
                if other in KERNELS and (buffers[0] in its_buffers or its_buffers[0] in buffers):
                    mended.append(("wait_stream", stream, its_stream))
        mended.append((name, stream, *buffers))
    return mended


@settings(max_examples=300)
@given(programs(KERNELS.keys() - {"pinned"}))
@example([("add", 0, 0, 1), ("wait_stream", 1, 0), ("wait_stream", 2, 1), ("copy", 2, 2, 0)])
@example([("add", 0, 0, 0), ("add", 0, 0, 0), ("add", 1, 1, 1), ("add", 1, 0, 0), ("add", 0, 0, 1)])
def test_racing_kernels_give_a_result_that_some_order_of_them_gives(program):
    assert on_the_card(program) in possible_results(program)


@settings(max_examples=200)
@given(programs(KERNELS).map(without_races))
def test_kernels_and_late_copies_with_no_race_give_the_one_right_result(program):
    assert {on_the_card(program)} == possible_results(program)
