"""A replay is one kernel on the current stream, with the accesses that were captured."""

import pytest
import torch

from devsafe.sanitizer import sanitize
from tests.device.sanitizer.test_sanitizer import line, lines, rules


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    ("use", "races"),
    [
        (lambda x, y: y.sum(), True),
        (lambda x, y: x[:2].zero_(), True),
        (lambda x, y: x.sum(), False),
        (lambda x, y: x[2:].zero_(), False),
    ],
    ids=["output read", "input written", "input read", "other bytes written"],
)
def test_a_replay_races_like_a_kernel(use, races, waits):
    def program():
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        graph, y = captured(lambda: x[:2] * 2 + 1)
        graph.replay()
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            use(x, y)

    assert rules(program) == ({"stream-race"} if races and not waits else set())


def test_a_capture_runs_nothing():
    def program():
        x = torch.ones(4, device="cuda")
        captured(lambda: x.add_(1))
        x.sum()

    assert rules(program) == set()


@pytest.mark.parametrize("waits", [False, True])
def test_a_captured_download_needs_a_wait_after_each_replay(waits):
    def program():
        x, host = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory()
        graph, _ = captured(lambda: host.copy_(x * 2, non_blocking=True))
        host.sum()
        graph.replay()
        if waits:
            torch.cuda.synchronize()
        host.sum()

    assert rules(program) == (set() if waits else {"unwaited-read"})


def test_a_stream_that_joins_the_capture_is_replayed_too():
    def program():
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()

        def branch():
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                x.add_(1)
            torch.cuda.current_stream().wait_stream(side)

        graph, _ = captured(branch)
        x.sum()
        assert not report.findings
        graph.replay()
        with torch.cuda.stream(side):
            x.mean()

    with sanitize(raises=False) as report:
        program()
        torch.cuda.synchronize()
    assert [[site.code for site in finding.sites[:2]] for finding in report.findings] == [
        ["x.mean()", "graph.replay()"]
    ]


def test_a_weight_that_is_bound_anew_names_the_replay_the_free_and_the_capture():
    layer = torch.nn.Linear(4, 4, bias=False).cuda().requires_grad_(False)  # before the check
    with sanitize(raises=False) as report:
        start, graph = line(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            answer = layer.weight * 2
        graph.replay()
        layer.weight.data = torch.ones(4, 4, device="cuda")
        graph.replay()
        answer.cpu()
    (finding,) = report.findings
    assert (finding.rule, lines(finding)) == ("stale-graph", [start + 5, start + 4, start + 2, start + 1])


def grow_again(weights):
    weights[0].untyped_storage().resize_(0)
    weights[0].untyped_storage().resize_(16)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (list.clear, {"stale-graph"}),
        (grow_again, {"stale-graph"}),
        (lambda weights: weights[0].copy_(torch.zeros(4)), set()),
    ],
)
@pytest.mark.parametrize("captures_again", [False, True])
def test_only_memory_that_stays_in_place_may_be_replayed(update, expected, captures_again):
    def program():
        weights = [torch.ones(4, device="cuda")]
        graph, _ = captured(lambda: weights[0] * 2)
        update(weights)
        if captures_again:
            weights = [torch.ones(4, device="cuda")]
            graph, _ = captured(lambda: weights[0] * 2)
        graph.replay()

    assert rules(program) == (set() if captures_again else expected)


@pytest.mark.parametrize(("shares", "expected"), [(True, set()), (False, {"stale-graph"})])
def test_memory_that_is_freed_in_a_pool_lasts_as_long_as_the_pool(shares, expected):
    def program():
        x = torch.ones(4, device="cuda")
        first, hidden = captured(lambda: [x * 2])
        second, _ = captured(lambda: hidden[0] + 1, pool=first.pool() if shares else None)
        hidden.clear()
        first.replay()
        second.replay()
        torch.cuda.synchronize()
        del first
        second.replay()

    assert rules(program) == expected


def test_graphed_training_is_clean():
    with sanitize() as report:
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model = torch.cuda.make_graphed_callables(model, (torch.ones(2, 4, device="cuda"),))
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 4, device="cuda")).sum().backward()
            optimizer.step()
    assert not report.unseen


def test_a_graph_from_before_the_check_is_listed_as_unseen():
    x = torch.ones(4, device="cuda")
    graph, _ = captured(lambda: x * 2)
    with sanitize() as report:
        graph.replay()
    assert [site.code for site in report.unseen] == ["graph.replay()"]
