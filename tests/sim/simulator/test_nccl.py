"""NCCL between simulated ranks. What one rank can show is in devsafe/_tools/verify/topics/nccl.py."""

import textwrap

import pytest

from tests.processes import run_ranks, run_script

PRELUDE = """
import os, re, time, pytest, torch, torch.distributed as dist
from torch.distributed import ReduceOp

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def card(*values, **options):
    return torch.tensor(values, device="cuda", **options)

def join(backend="nccl", **options):
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, **options)
"""


@pytest.fixture
def ranks(tmp_path):
    def run(source, count=2, sim="", **options):
        source = PRELUDE + textwrap.dedent(source)
        return run_ranks(tmp_path, source, count, f"--devices {count} {sim}", timeout=120, **options)

    return run


def test_every_collective_gives_its_values(ranks):
    program = """
        join()
        assert dist.get_backend() == "nccl" and dist.is_nccl_available()
        mine = lambda: card(rank + 1.0, 10.0 * (rank + 1))
        everyone = [[1, 10], [2, 20], [3, 30]]

        for asynchronous in (False, True):
            def call(collective, *arguments, **options):
                work = collective(*arguments, async_op=asynchronous, **options)
                assert (work is not None and work.wait()) == asynchronous

            for name, expected in dict(SUM=[6, 60], AVG=[2, 20], MIN=[1, 10], MAX=[3, 30], PRODUCT=[6, 6000]).items():
                call(dist.all_reduce, x := mine(), getattr(ReduceOp, name))
                assert x.tolist() == expected, name
            call(dist.all_reduce, x := mine(), dist._make_nccl_premul_sum(0.5))
            assert x.tolist() == [3, 30]
            call(dist.reduce, x := mine(), 1)
            assert x.tolist() == ([6, 60] if rank == 1 else everyone[rank])
            call(dist.broadcast, x := mine(), 2)
            assert x.tolist() == [3, 30]
            call(dist.all_gather, parts := [card(0.0, 0.0) for _ in range(3)], mine())
            assert [part.tolist() for part in parts] == everyone
            call(dist.all_gather, parts := [card(*[0] * n) for n in (1, 2, 3)], card(*[rank] * (rank + 1)))
            assert [part.tolist() for part in parts] == [[0], [1, 1], [2, 2, 2]]
            call(dist.all_gather_into_tensor, x := torch.zeros(6, device="cuda"), mine()[:, None])
            assert x.view(3, 2).tolist() == everyone
            x = torch.zeros(3, 2, device="cuda")
            call(dist.all_gather_into_tensor, x, x[rank].copy_(mine()))
            assert x.tolist() == everyone
            call(dist.reduce_scatter_tensor, x := card(0.0), card(1.0, 2.0, 3.0)[None] * (rank + 1))
            assert x.item() == 6 * (rank + 1)
            call(dist.reduce_scatter, x := card(0.0, 0.0), [mine() * n for n in range(3)])
            assert x.tolist() == [6 * rank, 60 * rank]
            call(dist.gather, mine(), parts := [card(0.0, 0.0) for _ in range(3)] if rank == 0 else None)
            assert rank or [part.tolist() for part in parts] == everyone
            call(dist.scatter, x := card(0), [card(n) for n in (7, 8, 9)] if rank == 1 else None, 1)
            assert x.item() == 7 + rank
            sent = card(*[rank] * 6)
            call(dist.all_to_all_single, x := card(*[9] * 3 * (rank + 1)), sent, [rank + 1] * 3, [1, 2, 3])
            assert x.tolist() == sorted([0, 1, 2] * (rank + 1))
            call(dist.all_to_all, parts := [card(0) for _ in range(3)], [card(10 * rank + n) for n in range(3)])
            assert torch.cat(parts).tolist() == [rank, 10 + rank, 20 + rank]
            call(dist.barrier)

        for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.complex64, torch.float8_e4m3fn):
            x = torch.zeros(3, device="cuda").to(dtype)
            dist.all_gather_into_tensor(x, card(float(rank)).to(dtype))
            assert x.to(torch.complex64).real.tolist() == [0, 1, 1 if dtype == torch.bool else 2], dtype

        right, left, x = (rank + 1) % 3, (rank - 1) % 3, card(0)
        exchange = [dist.P2POp(dist.irecv, x, left), dist.P2POp(dist.isend, card(rank), right)]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        assert x.item() == left
        if rank == 0:
            dist.send(card(1), 1, tag=5), dist.send(card(2), 1, tag=6)
        if rank == 1:
            dist.recv(x, 0, tag=6)
            assert x.item() == 1, "tags are ignored"
            dist.recv(x, 0, tag=5)

        first, second = mine(), mine()
        with dist._coalescing_manager(device=first.device, async_ops=True) as together:
            dist.all_reduce(first), dist.all_reduce(second)
        together.wait()
        assert first.tolist() == second.tolist() == [6, 60]

        dist.all_gather_object(names := [None] * 3, "x" * rank)
        assert names == ["", "x", "xx"]
        import torch.distributed._functional_collectives as functional
        assert (functional.all_reduce(mine(), "sum", dist.group.WORLD) + 0).tolist() == [6, 60]
        dist.destroy_process_group()
    """
    ranks(program, count=3)


def test_groups_of_every_make(ranks):
    program = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.distributed_c10d import _new_process_group_helper, _world

        def total(group):
            dist.all_reduce(x := card(2**rank), group=group)
            return x.item()

        join(device_id=torch.device("cuda", rank))
        halves = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        assert dist.get_backend(halves).endswith("nccl") and total(halves) == (3 if rank < 2 else 12)
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        assert total(mesh.get_group("dp")) == (10 if rank % 2 else 5)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 4
        odd = dist.new_group([1, 3], pg_options=options)
        assert rank % 2 == 0 or total(odd) == 10
        gloo = dist.new_group(backend="gloo")
        assert (dist.get_backend(gloo), total(gloo)) == ("gloo", 15)
        both = dist.new_group(backend="cpu:gloo,cuda:nccl")
        dist.all_reduce(host := torch.ones(1), group=both)
        assert (host.item(), total(both)) == (4, 15)

        # As a trainer joins its engines: a second world, with a store of its own.
        store = dist.PrefixStore("weights", dist.distributed_c10d._get_default_store())
        make = lambda: _new_process_group_helper(4, 3 - rank, [], dist.Backend("nccl"), store, group_name="weights",
                                                 timeout=dist.default_pg_timeout)
        if torch.__version__ >= "2.16":
            with pytest.raises(RuntimeError, match="cannot be simulated.*bound_device_id"):
                make()
            dist.group.WORLD.bound_device_id = None
            torch.cuda.set_device(rank)
        weights, _ = make()
        _world.pg_group_ranks[weights] = {n: n for n in range(4)}
        dist.broadcast(x := card(rank), 0, group=weights)
        assert x.item() == 3
        assert isinstance(weights._get_backend(torch.device("cuda")), dist.ProcessGroupNCCL)

        dist.destroy_process_group()
        store = dist.FileStore(os.path.join(os.path.dirname(__file__), "store"), 4)
        join(store=store, rank=rank, world_size=4)
        assert total(None) == 15
    """
    ranks(program, count=4)


def test_an_asynchronous_collective_lands_when_it_is_waited_for(ranks):
    program = """
        join()
        x = card(1.0 + rank)
        work = dist.all_reduce(x, async_op=True)
        time.sleep(0.2)
        assert x.item() == 1 + rank
        with torch.cuda.stream(side := torch.cuda.Stream()):
            work.wait()
            there = x.clone()
        side.synchronize()
        assert there.item() == 3

        x = card(1.0)
        work = dist.all_reduce(x, async_op=True)
        x.mul_(5)
        work.wait()
        assert x.item() == 10, "the collective read what was written after its launch"

        work = dist.all_reduce(x, async_op=True)
        while not work.is_completed():
            pass
        assert x.item() == 20
        doubled = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] * 2)
        assert doubled.wait().item() == 80 and doubled.value().is_cuda
        dist.all_reduce(x, async_op=True)
        torch.cuda.synchronize()
        assert x.item() == 80

        out = card(0.0, 0.0)
        work = dist.all_gather_into_tensor(out, card(1.0 + rank), async_op=True)
        card(7.0)
        work.wait()
        assert out.tolist() == [1, 2], "an input that is dropped is kept alive"
    """
    ranks(program)


def test_mismatched_collectives_are_shown_side_by_side(ranks):
    program = """
        join()
        pairs = {
            r"all_reduce.*script.py:\\d+\\n.*broadcast.*script.py:\\d+": (
                lambda group: dist.all_reduce(card(1), group=group),
                lambda group: dist.broadcast(card(1), 0, group=group),
            ),
            r"of 1 x torch.int64.*\\n.*of 2 x torch.int64": (
                lambda group: dist.all_reduce(card(1), group=group),
                lambda group: dist.all_reduce(card(1, 2), group=group),
            ),
            r"from rank 0.*\\n.*from rank 1": (
                lambda group: dist.broadcast(card(1), 0, group=group),
                lambda group: dist.broadcast(card(1), 1, group=group),
            ),
            r"barrier.*\\n.*all_reduce": (
                lambda group: dist.barrier(group),
                lambda group: dist.all_reduce(card(1), group=group),
            ),
        }
        for pattern, calls in pairs.items():
            with pytest.raises(dist.DistBackendError, match=f"(?s)Mismatched collectives.*{pattern}"):
                calls[rank](dist.new_group())
                torch.cuda.synchronize()
            torch.cuda.synchronize()

        groups = [dist.new_group(), dist.new_group()]
        with pytest.raises(dist.DistBackendError, match=r"(?s)NCCL would hang.*all_reduce.*all_reduce"):
            dist.all_reduce(x := card(1), group=groups[rank])
            x.item()
    """
    ranks(program)


@pytest.mark.parametrize("before", ["pass", "dist.barrier()"])
def test_a_rank_that_leaves_early_is_no_hang(ranks, before):
    program = f"""
        join()
        {before}
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="has exited"):
                dist.all_reduce(x := card(1))
                x.item()
    """
    ranks(program)


def test_a_slow_rank_is_waited_for(ranks):
    program = """
        join()
        dist.barrier()
        time.sleep(2.5 * rank)
        dist.all_reduce(x := card(1))
        assert x.item() == 2
    """
    ranks(program)


def test_a_barrier_takes_the_card_of_its_rank_and_objects_the_current_one(ranks):
    program = """
        dist.init_process_group("nccl")
        torch.cuda.set_device(1 - rank)
        if dist.group.WORLD.bound_device_id:  # recent releases bind every group to its rank's card
            with pytest.raises(dist.DistBackendError, match=f"constrained to cuda:{rank}"):
                dist.all_gather_object([None, None], rank)
        else:
            dist.all_gather_object([None, None], rank)
        assert torch.cuda.max_memory_allocated(1 - rank) > 0 == torch.cuda.max_memory_allocated(rank)
        dist.barrier(dist.new_group())
    """
    ranks(program)


def test_debugging_aids(ranks):
    program = """
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        join()
        with torch.profiler.profile() as profiler:
            dist.all_gather_object(everyone := [None, None], rank)
        assert everyone == [0, 1]
        assert any(event.name.startswith("nccl:") and "gather" in event.name for event in profiler.events())
    """
    ranks(program)


def test_hccl_on_an_npu(ranks):
    program = """
        torch.npu.set_device(rank)
        dist.init_process_group("hccl")
        dist.all_reduce(x := torch.ones(2, device="npu"))
        assert (dist.get_backend(), x.tolist()) == ("hccl", [2, 2])
    """
    ranks(program, sim="--backend npu")


def test_a_mac_has_no_nccl(tmp_path):
    run_script(
        tmp_path, "import torch; assert not torch.distributed.is_nccl_available()", sim="--backend mps"
    )


def test_flat_splits_graphs_and_the_callers_line(ranks):
    program = """
        join()
        if torch.__version__ < "2.14":
            sent = torch.arange(4, device="cuda").view(1, 4) + 10 * rank
            dist.all_to_all_single(received := torch.empty_like(sent), sent)
            assert received.tolist() == [[2 * rank, 2 * rank + 1, 2 * rank + 10, 2 * rank + 11]]

        x, graph = card(1.0), torch.cuda.CUDAGraph()
        dist.all_reduce(x.clone())
        with torch.cuda.graph(graph):
            dist.all_reduce(total := x * (rank + 1))
            doubled = total * 2
        for value in (1, 5):
            x.fill_(value)
            graph.replay()
            assert doubled.item() == 6 * value

        part, whole = card(1.0), card(1.0, 1.0)
        with pytest.raises(dist.DistBackendError) as error:  # These two have a decorator from another package.
            dist.all_gather_into_tensor(whole, part) if rank else dist.reduce_scatter_tensor(part, whole)
            torch.cuda.synchronize()
        assert str(error.value).count(__file__) == 2
    """
    ranks(program)
