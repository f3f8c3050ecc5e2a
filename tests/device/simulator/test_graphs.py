"""CUDA graphs: torch's documented recipes, and the mistakes that a capture invites."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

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


def test_a_mode_sees_the_capture_and_nothing_of_a_replay():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    x = torch.ones(2, device="cuda")
    with Watch():
        graph, y = captured(x.neg)
        assert torch.ops.aten.neg.default in seen
        seen.clear()
        graph.replay()
    assert seen == [] and y.tolist() == [-1, -1]


def test_a_replay_runs_no_python_and_reads_the_weight_that_was_captured():
    layer, calls = {"weight": torch.ones(2, device="cuda")}, []

    @torch.library.custom_op("devsafe_tests::weigh", mutates_args=())
    def weigh(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * layer["weight"]

    x = torch.ones(2, device="cuda")
    graph, y = captured(lambda: weigh(x))
    storage = weakref.ref(layer["weight"].untyped_storage())
    layer["weight"] = torch.full((2,), 5.0, device="cuda")
    graph.replay()
    assert (y.tolist(), len(calls), storage()) == ([1, 1], 1, None)


@pytest.mark.parametrize("how", ["resize_", "out=", "storage"])
def test_a_buffer_that_grows_leaves_the_graph_behind(how):
    buffer, larger = torch.ones(128, device="cuda"), torch.zeros(1024, device="cuda")
    graph, y = captured(buffer.neg)
    if how == "storage":
        buffer.untyped_storage().resize_(larger.nbytes)
    elif how == "out=":
        torch.neg(larger, out=buffer.resize_(0))
    else:
        buffer.resize_(1024)
    buffer.fill_(5)
    graph.replay()
    assert (y[0].item(), buffer[-1].item()) == (-1, 5)


def test_graphs_that_share_a_pool_share_its_memory():
    x, pool, graphs, results = torch.ones(2**20, device="cuda"), torch.cuda.graph_pool_handle(), [], []
    reserved = []
    for factor in (2, 3, 4):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            results.append((x * factor + 1)[:4].sum())
        reserved.append(torch.cuda.memory_reserved())
    for graph in graphs:
        graph.replay()
    assert [result.item() for result in results] == [12, 16, 20]
    assert reserved[2] - reserved[0] < x.nbytes


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has no such check")
def test_torchs_own_check_notices_a_dropped_input():
    weight, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, check_input_liveness=True):
        answer = weight * 2
    graph.replay()
    assert answer.tolist() == [2] * 4
    del weight
    with pytest.raises(RuntimeError, match="dead tensor"):
        graph.replay()
