"""FSDP2 and DTensors as sources and targets, on real ranks. torch's own gather is the reference."""

import sys

import pytest

from tests.processes import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several ranks are tested on Linux")

START = """
import itertools, os, threading, time, pytest, torch, torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from devsafe import DevsafeError, PeerGoneError, WeightPublisher, WeightSubscriber, fingerprint
from devsafe._weights import _fingerprint, _ranks
from devsafe._core.tensors import _pump
from tests.library.weights.sharded import Awkward, assert_same, gathered, join, train, use_folder
"""

MESHES = """
rank = join()
_pump.CHUNK_BYTES = 256  # so that the nodes exchange many pieces
line = dist.init_device_mesh("cpu", (4,))
square = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

def fsdp(model, mesh=line, **options):
    fully_shard(model.up, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)

def with_tensor_parallelism(model):
    parallelize_module(model, square["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fsdp(model, square["outer"])

ways = [fsdp, lambda model: fsdp(model, square), with_tensor_parallelism]
for nodes, (number, shard) in itertools.product([1, 2, 4], enumerate(ways)):
    print(f"way {number} on {nodes} nodes")
    use_folder(f"node{rank * nodes // 4}")
    dtype = [None, torch.bfloat16, torch.half][(number + nodes // 2) % 3]
    source, plain = shard(Awkward()), Awkward(1).to(dtype)
    other = ways[number - 1](Awkward(2))
    with WeightPublisher(source, dtype=dtype) as publisher:
        names = [None] * 4
        dist.all_gather_object(names, publisher.name)
        assert names == [publisher.name] * 4
        subscribers = [WeightSubscriber(publisher.name, target, cast=True) for target in (plain, other)]
        for version in 1, 700:
            train(source)
            source.count += 1
            source.note = version
            assert publisher.publish(version) == version
            for subscriber in subscribers:
                assert subscriber.pull() == version
                subscriber.verify()
            assert_same(gathered(plain), gathered(source, dtype))
            assert fingerprint(source, dtype=dtype) == fingerprint(plain) == fingerprint(other, dtype=dtype)
            assert_same(gathered(other, dtype), gathered(source, dtype))
        assert subscribers[0].manifest["embed.weight"] == subscribers[0].manifest["head.weight"]
        dist.barrier()
dist.barrier()
assert not os.listdir(os.environ["DEVSAFE_SHM_DIR"])
dist.destroy_process_group()
"""


def test_every_mesh_as_the_source_and_as_the_target_on_one_two_and_four_nodes(tmp_path):
    run_ranks(tmp_path, START + MESHES, 4, cwd=tmp_path)


TWO_RANKS = """
rank = join()
mesh = dist.init_device_mesh("cpu", (2,))
tokens = torch.arange(11)

def a_root_that_a_forward_pass_has_left_gathered():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    options = dict(mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    source, target = (fully_shard(Awkward(seed), **options) for seed in (0, 1))
    with torch.no_grad():
        source(tokens), target(tokens)
        with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
            before = source(tokens), target(tokens)
            assert not isinstance(source.up.weight, DTensor) and before[0] != before[1]
            assert publisher.publish() == subscriber.pull()
            assert target(tokens) == before[0]
            dist.barrier()
    assert_same(gathered(target), gathered(Awkward(0)))

def bare_dtensors_from_a_mapping_a_function_and_a_generator():
    whole = {"columns": torch.rand(3, 5), "middle": torch.rand(2, 3, 2), "copies": torch.rand(4), "one": torch.rand(1)}
    placements = {"columns": Shard(1), "middle": Shard(-2), "copies": Replicate(), "one": Shard(0)}
    state = {name: distribute_tensor(whole[name], mesh, [placements[name]]) for name in whole}
    state["own"] = torch.full((2,), rank + 5)
    expected = {name: state[name].full_tensor() for name in whole} | {"own": torch.full((2,), 5)}
    for run in 2, 7, 2**20:
        _fingerprint._RUN = run
        for dtype in None, torch.bfloat16, torch.float8_e5m2:
            assert fingerprint(state, dtype=dtype) == fingerprint(expected | {"own": state["own"]}, dtype=dtype)
    for source in state, lambda: state, lambda: iter(state.items()):
        found = {}
        with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, found.update) as subscriber:
            assert publisher.publish() == subscriber.pull()
            assert_same(found, expected)
            dist.barrier()

def the_ranks_of_a_target_agree_on_one_version_while_the_trainer_runs_ahead():
    target, done = {"w": distribute_tensor(torch.zeros(4), mesh, [Shard(0)])}, threading.Event()

    def run_ahead():
        source = {"w": torch.zeros(4)}
        with WeightPublisher(source, name="ahead") as publisher:
            while not done.wait(0.001):
                source["w"] += 1
                publisher.publish()

    trainer = threading.Thread(target=run_ahead)
    if rank == 0:
        trainer.start()
    with WeightSubscriber("ahead", target, timeout=60, copy=False) as subscriber:
        for turn in range(20):
            time.sleep(0.01 * ((rank + turn) % 2))
            version = subscriber.pull(timeout=60, at_least=subscriber.version + rank)
            assert target["w"].full_tensor().tolist() == [version] * 4
    done.set()
    if rank == 0:
        trainer.join()

def the_ranks_of_a_follower_go_on_together_and_all_hear_of_the_end():
    target = {"w": distribute_tensor(torch.zeros(4), mesh, [Shard(0)])}
    start = lambda value: WeightPublisher({"w": torch.full((4,), value)}, name="resumed") if rank == 0 else None
    publisher = start(1.0)
    follower = WeightSubscriber("resumed", target, timeout=60, follow=True)
    for version, value in (9, 1.0), (3, 2.0):
        if rank == 0:
            publisher.publish(version)
        assert follower.pull(timeout=60) == version and target["w"].full_tensor().eq(value).all()
        del publisher
        publisher = start(2.0)
    assert follower.pull(timeout=1) is None
    if rank == 0:
        threading.Timer(0.3, publisher.close).start()
    with pytest.raises(PeerGoneError) as caught:
        follower.pull(timeout=60 * rank)  # The first rank has given up before the end comes.
    assert caught.value.closed
    follower.close()

def a_sharded_target_with_a_hook_goes_through_load_state_dict():
    source, target, seen = fully_shard(Awkward(0), mesh=mesh), fully_shard(Awkward(1), mesh=mesh), []
    target.up.register_load_state_dict_post_hook(lambda *_: seen.append(1))
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        assert publisher.publish() == subscriber.pull() and seen == [1]
        assert publisher.wait_for(1, timeout=60) and len(publisher.subscribers) == 2
        dist.barrier()
    assert_same(gathered(target), gathered(source))

def a_rank_that_fails_before_the_ranks_meet_is_an_error_on_the_others():
    good = {"w": distribute_tensor(torch.ones(4), mesh, [Shard(0)])}
    _ranks._GRACE_SECONDS = 0.1
    with pytest.raises([DevsafeError, ZeroDivisionError][rank], match="division by zero"):
        WeightPublisher(lambda: 1 / (1 - rank) and good)
    _ranks._GRACE_SECONDS = 10
    dist.barrier()
    with WeightPublisher(good) as publisher:
        assert publisher.publish() == 1

def the_advice_for_a_gathered_root_works():
    model = fully_shard(Awkward(), mesh=mesh, reshard_after_forward=False)
    with WeightPublisher(lambda: dict(model.named_parameters())) as publisher, torch.no_grad():
        model(tokens)
        with pytest.raises(DevsafeError, match="reshard"):
            publisher.publish()
        model.reshard()
        assert publisher.publish() == 1

def a_failure_on_one_rank_is_an_error_on_all_and_publishes_nothing():
    state = {"w": distribute_tensor(torch.ones(4), mesh, [Shard(0)])}
    with WeightPublisher(state, name="policy") as publisher:
        subscriber = WeightSubscriber("policy", target := {"w": torch.zeros(4)})
        publisher.publish()
        state["w"] += 1
        if rank == 1:
            state["late"] = torch.ones(1)
        with pytest.raises(DevsafeError, match=["Rank 1 .*layout", "late"][rank]):
            publisher.publish()
        state.pop("late", None)
        with pytest.raises(DevsafeError, match="same version="):
            publisher.publish(5 + rank)
        assert subscriber.pull() == 1 and target["w"].eq(1).all()
        assert publisher.publish() == subscriber.pull() == 2 and target["w"].eq(2).all()
        with pytest.raises(DevsafeError, match="already called"):
            WeightPublisher(state, name="policy")
        dist.barrier()

def what_cannot_be_joined_is_refused_on_every_rank():
    good = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    uneven = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    for source, options, message in [
        ({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, {}, "w is a DTensor.*yet to be summed"),
        ({"w": uneven}, {}, "its shard is"),
        ({"w": good, f"only{rank}": torch.ones(1)}, {}, "only1"),
        ({"w": good}, {"name": f"rank {rank}"}, "one name"),
    ]:
        with pytest.raises(DevsafeError, match=message):
            WeightPublisher(source, **options)

for check in (
    a_root_that_a_forward_pass_has_left_gathered,
    bare_dtensors_from_a_mapping_a_function_and_a_generator,
    the_ranks_of_a_target_agree_on_one_version_while_the_trainer_runs_ahead,
    the_ranks_of_a_follower_go_on_together_and_all_hear_of_the_end,
    a_sharded_target_with_a_hook_goes_through_load_state_dict,
    a_rank_that_fails_before_the_ranks_meet_is_an_error_on_the_others,
    the_advice_for_a_gathered_root_works,
    a_failure_on_one_rank_is_an_error_on_all_and_publishes_nothing,
    what_cannot_be_joined_is_refused_on_every_rank,
):
    check()
    dist.barrier()
assert not os.listdir(os.environ["DEVSAFE_SHM_DIR"])
dist.destroy_process_group()
"""


def test_roots_bare_dtensors_and_refusals(tmp_path):
    run_ranks(tmp_path, START + TWO_RANKS, 2, cwd=tmp_path)


# A rank that dies within a collective may have answered one leader and not the other. No signal is that exact.
ONE_LEADER_HEARS_FIRST = """
rank = join(nodes=2)
mesh = dist.init_device_mesh("cpu", (2,))
publisher = WeightPublisher({"a": distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)])})
together = _ranks.Ranks.together

def lose_a_rank_after_filling(ranks, step):
    results = together(ranks, step)
    if getattr(step, "func", step).__name__ == "_fill":
        ranks.close()
        ranks.from_first(None)
    return results

if rank == 1:
    _ranks.Ranks.together = lose_a_rank_after_filling
with pytest.raises(PeerGoneError):
    publisher.publish()
dist.barrier()  # The first to hear neither closes nor exits.
"""


def test_a_leader_that_hears_of_a_loss_frees_those_in_the_exchange(tmp_path):
    run_ranks(tmp_path, START + ONE_LEADER_HEARS_FIRST, 2, cwd=tmp_path)
