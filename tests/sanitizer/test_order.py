"""The vector clocks against the definition: a path in the graph of everything that orders work."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from devsafe.sanitizer.rules._order import REGIONS_KEPT, Buffer, Order, accesses
from devsafe.sanitizer.rules._regions import whole
from tests.processes import ROOT

STREAMS = [("cuda:0", 0), ("cuda:0", 3), ("cuda:1", 0)]
streams, events, halves = st.sampled_from(STREAMS), st.integers(0, 1), st.sampled_from([(0,), (1,), (0, 1)])
steps = st.one_of(
    st.tuples(st.just("access"), streams | st.none(), halves, st.booleans()),
    st.tuples(st.just("access"), streams, halves, st.booleans()),
    st.tuples(st.just("record"), streams, events),
    st.tuples(st.just("wait"), streams | st.none(), events),
    st.tuples(st.just("synchronize"), st.sampled_from(["cuda:0", "cuda:1"])),
)


def by_clocks(program):
    races, marks, buffer = [], {}, Buffer()
    order = Order(races.append)
    for number, (kind, actor, *rest) in enumerate(program):
        stream = order.stream(*actor) if isinstance(actor, tuple) else None
        if kind == "access":
            region = None if len(rest[0]) == 2 else (rest[0][0], (1,), (1,), 4)
            if stream:
                buffer.record(stream.issue(number), region, rest[1])
                order.stream_check(stream, buffer, region, rest[1], number)
            else:
                order.host_check(buffer, region, rest[1], number)
        elif kind == "record":
            marks[rest[0]] = stream.clock()
        elif kind == "wait":
            (stream.wait if stream else order.host_wait)(marks.get(rest[0], {}))
        else:
            order.host_wait(order.device_clock(actor))
    return {race.site: race.earlier.site for race in races}


def by_reachability(program):
    """For each racing step, all the earlier steps that it races with."""
    before = {actor: set() for actor in [*STREAMS, None]}
    marks, racing = {}, {}
    for number, (kind, actor, *rest) in enumerate(program):
        if kind == "access":
            rivals = {
                earlier
                for earlier, (other, _, *what) in enumerate(program[:number])
                if other == "access" and earlier not in before[actor] | before[None]
                if set(what[0]) & set(rest[0]) and (what[1] or rest[1])
            }
            racing |= {number: rivals} if rivals else {}
            before[actor].add(number)
        elif kind == "record":
            marks[rest[0]] = set(before[actor])
        elif kind == "wait":
            before[actor] |= marks.get(rest[0], set())
        else:
            before[None].update(*(before[stream] for stream in STREAMS if stream[0] == actor))
    return racing


@settings(max_examples=400)
@given(st.lists(steps, min_size=6, max_size=24))
def test_a_step_is_reported_exactly_when_it_races(program):
    reported, racing = by_clocks(program), by_reachability(program)
    assert reported.keys() == racing.keys()
    assert all(rival in racing[step] for step, rival in reported.items())


def used_elsewhere_and_freed():
    races = []
    order = Order(races.append)
    home, side = order.stream("cuda:0", 0), order.stream("cuda:0", 3)
    buffer = Buffer()
    buffer.home = home
    buffer.record(side.issue("used"), whole(8), False)
    order.free(buffer, "freed")
    return order, home, side, races


def test_a_free_is_judged_at_the_next_allocation_from_its_pool():
    order, home, side, races = used_elsewhere_and_freed()
    order.reuse(side, "another pool")
    assert races == []
    order.reuse(home, "reused")
    assert [(race.rule, race.earlier.site, race.site, race.reused) for race in races] == [
        ("early-free", "used", "freed", "reused")
    ]


def test_a_wait_between_the_free_and_the_allocation_is_in_time():
    order, home, side, races = used_elsewhere_and_freed()
    home.wait(side.clock())
    order.reuse(home, "reused")
    assert races == []


def test_a_buffer_written_row_by_row_costs_bounded_memory():
    order, buffer = Order(print), Buffer()
    stream = order.stream("cuda:0", 0)
    for row in range(REGIONS_KEPT + 100):
        buffer.record(stream.issue(row), (row, (1,), (1,), 4), True)
    assert len(list(accesses(buffer))) == REGIONS_KEPT


def test_the_rules_and_the_report_import_no_torch():
    files = [*ROOT.glob("devsafe/sanitizer/rules/_*.py"), *ROOT.glob("devsafe/sanitizer/report/_*.py")]
    modules = [f"{file.parent.name}.{file.stem}" for file in files]
    modules = ", ".join(f"devsafe.sanitizer.{name}" for name in modules)
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
