"""CUDA graphs: torch's documented recipes, and the mistakes that a capture invites."""

import copy

import pytest
import torch
from torch import nn

from tests.processes import run_script


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).cuda()


def warm_up(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        result = function()
    assert not torch.cuda.is_current_stream_capturing()
    return graph, result


def test_a_capture_runs_nothing_and_a_replay_reads_the_same_memory():
    x, scale = torch.ones(2, 2, device="cuda"), torch.tensor(2.0)
    graph, y = captured(lambda: (x.add_(1) * scale).t_()[0])
    assert x.tolist() == [[1, 1], [1, 1]]
    x[1] = 5
    scale.fill_(100)  # the graph holds a host scalar's value
    graph.replay()
    assert y.tolist() == [4, 12]
    graph.replay()
    assert y.tolist() == [6, 14]


def test_a_whole_training_step():
    def stepper(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3, capturable=True)

        def step():
            optimizer.zero_grad()
            loss = model(rows).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model, twin, rows = network(), network(), torch.randn(6, 4, device="cuda")
    step, eager = stepper(model), stepper(twin)
    warm_up(step), eager()
    graph, loss = captured(step)
    for _ in range(3):
        rows.normal_()
        graph.replay()
        torch.testing.assert_close(loss, eager())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_graphed_callables_have_the_gradients_of_eager_ones():
    twin = network()
    model = torch.cuda.make_graphed_callables(copy.deepcopy(twin), (torch.randn(6, 4, device="cuda"),))
    rows = torch.randn(6, 4, device="cuda")
    for each in (model, twin):
        each(rows).square().sum().backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)))


def test_each_replay_draws_the_numbers_that_eager_code_would():
    torch.manual_seed(0)
    expected = [torch.rand(4, device="cuda").tolist() for _ in range(2)]
    torch.manual_seed(0)
    graph, drawn = captured(lambda: torch.rand(4, device="cuda"))
    for numbers in expected:
        graph.replay()
        assert drawn.tolist() == numbers


def test_copies_with_pinned_memory_are_replayed():
    source, target = torch.ones(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = captured(lambda: target.copy_(source.cuda(non_blocking=True) * 2, non_blocking=True))
    assert target.tolist() == [0, 0]
    source.fill_(3)
    graph.replay()
    torch.cuda.synchronize()
    assert target.tolist() == [6, 6]


def test_a_capture_needs_a_side_stream(tmp_path):
    # In a process of its own: up to torch 2.11, the refusal leaves the generator marked as capturing.
    program = """
        import pytest, torch
        with pytest.raises(RuntimeError, match="non-default stream"):
            torch.cuda.CUDAGraph().capture_begin()
    """
    run_script(tmp_path, program)


def test_a_replay_needs_a_capture():
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        torch.cuda.CUDAGraph().replay()
