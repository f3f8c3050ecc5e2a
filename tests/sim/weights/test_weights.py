"""Weight sync where device handles fail."""

import pytest

from tests.processes import run_ranks, run_script

SYNC = """
import multiprocessing, sys, torch, devsafe

def work(name, device):
    model = torch.nn.Linear(4, 4).to(device)
    subscriber = devsafe.WeightSubscriber(name, model)
    while subscriber.version < 2:
        version = subscriber.pull(timeout=60)
        assert model.weight.device == torch.device(device) and model.weight.eq(version).all()

if __name__ == "__main__":
    device = "DEVICE"
    model, bystander = torch.nn.Linear(4, 4).to(device), torch.ones(4, device=device)
    with devsafe.WeightPublisher(model) as publisher:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(publisher.name, device))
        worker.start()
        for version in 1, 2:
            model.weight.data.fill_(version)
            publisher.publish()
        worker.join()
    assert worker.exitcode == 0 and model.weight.eq(2).all() and bystander.eq(1).all()
"""


@pytest.mark.parametrize(
    ("machine", "device"),
    [("--platform wsl2", "cuda:1"), ("--backend npu", "npu:1"), ("--backend mps --devices 1", "mps:0")],
)
def test_a_worker_gets_the_weights_and_the_trainer_keeps_its_own(tmp_path, machine, device):
    run_script(tmp_path, SYNC.replace("DEVICE", device), sim=machine)


def test_a_rank_registers_about_what_it_writes(tmp_path):
    source = """
        import torch, torch.distributed as dist, devsafe
        from torch.distributed.tensor import Shard, distribute_tensor

        torch.cuda.set_device(devsafe.resolve_device())
        dist.init_process_group("nccl")
        mesh = dist.init_device_mesh("cuda", (2,))
        whole = {str(key): torch.arange(2.0**18 + 6) + key for key in range(4)}
        state = {key: distribute_tensor(x.cuda(), mesh, [Shard(0)]) for key, x in whole.items()}
        registered = torch.cuda.cudart()._registered
        with devsafe.WeightPublisher(state) as publisher:
            publisher.publish(), publisher.publish()
            assert 1 <= sum(registered.values()) / sum(x.nbytes for x in whole.values()) < 1.05
            target = {key: torch.zeros_like(x) for key, x in whole.items()}
            assert devsafe.WeightSubscriber(publisher.name, target).pull() == 2
            assert devsafe.fingerprint(state) == devsafe.fingerprint(target) == devsafe.fingerprint(whole)
            dist.barrier()
        assert not registered
        dist.destroy_process_group()
    """
    run_ranks(tmp_path, source, 2, sim="--devices 2")


def test_the_ends_of_an_ipc_publisher(tmp_path):
    source = """
        import os, weakref, pytest, torch, devsafe
        from devsafe._ipc import _handles

        def left_in_shared_memory():
            paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
            ours = [path for path in paths if "policy" in os.path.realpath(path)]
            return max(os.stat(path).st_size for path in ours)

        for has_pulled in True, False:
            weights = {"w": torch.ones(2**20, device="cuda")}
            with devsafe.WeightPublisher(weights, name="policy", transport="ipc") as publisher:
                exported = list(map(weakref.ref, _handles._exported.values()))
                if os.fork() == 0:
                    os._exit(sum(buffer() is not None for buffer in exported))
                assert os.waitstatus_to_exitcode(os.wait()[1]) == len(exported) >= 2, "the child has freed them"
                subscriber = devsafe.WeightSubscriber("policy", {"w": torch.zeros(2**20)})
                publisher.publish()
                if has_pulled:
                    subscriber.pull()
            assert (left_in_shared_memory() < 2**16) == has_pulled
            assert subscriber.pull(at_least=1) == 1
            subscriber.close()

        def refuse(storage):
            raise RuntimeError("CUDA driver error: OS call failed")

        torch.UntypedStorage._share_cuda_ = refuse  # as when there are too few descriptors
        with pytest.warns(devsafe.StagingWarning, match="OS call failed"):
            assert devsafe.WeightPublisher(weights, transport="auto").transport == "host"
    """
    run_script(tmp_path, source, sim="--devices 1")
