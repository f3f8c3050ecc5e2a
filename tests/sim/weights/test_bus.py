"""What staging costs on the bus, and how it carries on when the machine refuses something."""

import pytest

from tests.processes import run_ranks, run_script

START = """
import contextlib, ctypes, pytest, torch, devsafe, devsafe.sim
from devsafe import WeightPublisher, WeightSubscriber

card = torch.device(torch.accelerator.current_accelerator().type, 0)

def copies(action):
    before = devsafe.sim.stats()[0].copies
    action()
    return devsafe.sim.stats()[0].copies - before

@contextlib.contextmanager
def syncing(source, dtype=None, **options):
    target = {key: torch.zeros_like(value) for key, value in source.items()}
    with WeightPublisher(source, dtype=dtype, **options) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, cast=True)
        yield lambda: (publisher.publish(), subscriber.pull())
    for key, value in source.items():
        assert target[key].cpu().equal(value.cpu().to(dtype).to(value.dtype)), key
"""


@pytest.mark.parametrize("backend", ["cuda", "npu", "mps"])
def test_two_thousand_small_tensors_take_one_copy_each_way(tmp_path, backend):
    source = """
dtypes = [torch.float16, torch.bool, torch.float32, torch.int64]
source = {str(key): torch.full((1 + key % 5,), key).to(card, dtypes[key % 4]) for key in range(2000)}
with syncing(source) as sync:
    assert [copies(sync) for _ in range(3)] == [2] * 3
"""
    run_script(tmp_path, START + source, sim=f"--backend {backend}")


def test_a_large_card_tensor_is_never_copied_on_the_host(tmp_path):
    source = """
moved, memmove, registered = [], ctypes.memmove, []
ctypes.memmove = lambda to, source, nbytes: moved.append(nbytes) or memmove(to, source, nbytes)
runtime = torch.cuda.cudart()
register, unregister = runtime.cudaHostRegister, runtime.cudaHostUnregister
runtime.cudaHostRegister = lambda address, *rest: registered.append(address) or register(address, *rest)
runtime.cudaHostUnregister = lambda address: registered.remove(address) or unregister(address)
with syncing({"w": torch.rand(2**20, device=card)}) as sync:
    assert [copies(sync) for _ in range(5)] == [4, 2, 2, 2, 2], "the first includes the trial's round trip"
    assert not moved and len(registered) == 4, "two slots, on each side"
del sync
assert not registered
"""
    run_script(tmp_path, START + source, sim="")


REFUSALS = {
    "the driver refuses to register": "torch.cuda.cudart().cudaHostRegister = lambda *_: 1",
    "only a small range can be registered": """
register = torch.cuda.cudart().cudaHostRegister
torch.cuda.cudart().cudaHostRegister = lambda address, n, flags: n > 2**16 or register(address, n, flags)
""",
    "nothing can be pinned": """
torch.cuda.cudart().cudaHostRegister = lambda *_: 2
empty = torch.empty
def unpinnable(*sizes, pin_memory=False, **options):
    if pin_memory:
        raise torch.AcceleratorError("CUDA error: out of memory")
    return empty(*sizes, **options)
torch.empty = unpinnable
""",
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_everything_carries_on_through_pageable_memory(tmp_path, refusal):
    source = """
from safetensors.torch import save_file

batch = {"a": torch.rand(3), "b": torch.rand(5), "large": torch.rand(3 * 2**20)}
on_card = devsafe.move(batch, card)
with syncing(on_card) as sync:
    sync()
save_file(batch, "model.safetensors")
for found in (
    devsafe.move_async(on_card, "cpu").wait(),
    devsafe.share(on_card, transport="host").open(),
    devsafe.load("model.safetensors", card),
):
    torch.testing.assert_close(found, batch, rtol=0, atol=0, check_device=False)
"""
    run_script(tmp_path, START + REFUSALS[refusal] + source, sim="", cwd=tmp_path)


def test_a_full_card_still_syncs_and_auto_falls_back(tmp_path):
    source = """
source = {str(key): torch.rand(2**10, device=card) for key in range(100)}
source["turned"] = torch.rand(2**9, 2**9, device=card).t()
with syncing(source, torch.bfloat16) as sync:
    filler = torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device=card)
    assert copies(sync) > 200
    del filler
    assert copies(sync) <= 4

large = {"w": torch.ones(2**20, device=card)}
with pytest.warns(devsafe.StagingWarning, match="out of memory") as said:
    assert WeightPublisher(large, transport="auto").transport == "host"
with pytest.raises(devsafe.SharedMemoryError, match='out of memory.*transport="host"'):
    WeightPublisher(large, transport="ipc")
assert len(said) == 1
"""
    run_script(tmp_path, START + source, sim="--memory 12MiB")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [("--platform wsl2", "damaged the exporter"), ("--backend npu", "no device handles")],
)
def test_auto_stays_on_the_host_where_handles_fail(tmp_path, machine, reason):
    source = f"""
source = {{"w": torch.ones(8, device=card)}}
with pytest.warns(devsafe.StagingWarning, match="{reason}") as said, syncing(source, transport="auto") as sync:
    sync(), sync()
assert [warning.filename for warning in said] == [__file__] and source["w"].eq(1).all()
with pytest.raises(devsafe.DevsafeError, match="{reason}"):
    WeightPublisher(source, transport="ipc")
"""
    run_script(tmp_path, START + source, sim=machine)


def test_on_mps_where_even_pageable_downloads_are_late(tmp_path):
    source = """
for value, use in enumerate([
    lambda x: devsafe.share(x).open(),
    lambda x: devsafe.move([x, torch.ones(1)], card)[0].cpu(),
    lambda x: devsafe.move(x, "cpu", dtype=torch.half),
    lambda x: devsafe.synchronize(x) or x,
], 1):
    assert use(torch.full((99,), float(value), device=card).to("cpu", non_blocking=True)).eq(value).all()

found = {}
with WeightPublisher(source := {"w": torch.zeros(99)}) as publisher:
    source["w"] = torch.full((99,), 7.0, device=card).to("cpu", non_blocking=True)
    assert publisher.publish() == WeightSubscriber(publisher.name, found.update).pull()
assert found["w"].eq(7).all()
"""
    run_script(tmp_path, START + source, sim="--backend mps")


SHARDED = """
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, OffloadPolicy, fully_shard
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from tests.library.weights.sharded import Awkward, assert_same, gathered, join, train

card = devsafe.resolve_device()
torch.cuda.set_device(card)
rank = join(nodes=NODES, backend="cpu:gloo,cuda:nccl")
mesh = dist.init_device_mesh("cuda", (2,))

for policy in OffloadPolicy(), CPUOffloadPolicy():
    source, target = (fully_shard(Awkward(seed), mesh=mesh, offload_policy=policy) for seed in (0, 1))
    with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, target) as subscriber:
        train(source, card)
        expected = gathered(source)
        assert publisher.publish() == subscriber.pull()
        assert_same(gathered(target), expected)
        dist.barrier()

# verl's offload. The shards are even, since FSDP2 itself reads an uneven one before its download has landed.
source, found = fully_shard(torch.nn.Linear(8, 8), mesh=mesh), {}
expected = gathered(source)
with WeightPublisher(source) as publisher, WeightSubscriber(publisher.name, found.update) as subscriber:
    source.to("cpu", non_blocking=True)
    assert publisher.publish() == subscriber.pull()
    assert_same(found, expected)
    dist.barrier()

# No card holds the whole model, nor more than its own shard.
large = fully_shard(torch.nn.Linear(2048, 2048), mesh=mesh)
torch.cuda.reset_peak_memory_stats()
with pytest.warns(devsafe.StagingWarning, match="sharded"), WeightPublisher(large, transport="auto") as publisher:
    publisher.publish()
assert torch.cuda.max_memory_allocated() < torch.cuda.memory_allocated() + 2**16

# The manual's recipe for FSDP1.
if NODES == 1:
    model, plain = FullyShardedDataParallel(Awkward(), device_id=card, use_orig_params=True), Awkward(1)

    def full_state():
        config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
            return model.state_dict()

    publisher = WeightPublisher(full_state) if rank == 0 else full_state()
    train(model, card)
    publisher.publish() if rank == 0 else full_state()
    with FullyShardedDataParallel.summon_full_params(model):
        if rank == 0:
            assert WeightSubscriber(publisher.name, plain).pull() == 1
            assert_same(list(plain.parameters()), [parameter.cpu() for parameter in model.parameters()])
            assert not plain.up.weight.equal(Awkward().up.weight)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("nodes", [1, 2])
def test_fsdp_on_cards_with_offload(tmp_path, nodes):
    run_ranks(tmp_path, START + SHARDED.replace("NODES", str(nodes)), 2, sim="", cwd=tmp_path)
