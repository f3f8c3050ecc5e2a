"""verl's own manager and rollout workers on two Ray nodes, with a trainer whose generator can be made to fail."""

import pickle
import sys
import tempfile
from pathlib import Path

from tests.ray_nodes import local_cluster  # isort: skip

import ray
import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

CONFIG = CheckpointEngineConfig(backend="devsafe")


class Trainer(Worker):
    def __init__(self):
        super().__init__()
        initialize_global_process_group_ray(backend="cpu:gloo,cuda:nccl")
        self.engine = CheckpointEngineRegistry.new("devsafe", is_master=self.rank == 0, bucket_size=0)
        self.value, self.names = 0, "abc"

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self, value, names="abc"):
        self.value, self.names = value, names

    def gather(self):
        whole = torch.empty(2, 2**16, device="cuda")
        for name in self.names:
            shard = torch.full((1, 2**16), self.value + self.rank, dtype=torch.float32, device="cuda")
            dist.all_gather_into_tensor(whole, shard)
            yield name, whole

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps, mode):
        await self.engine.send_weights(self.gather(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Adapter:
    """Stands where verl's adapter for vLLM does."""

    async def update_weights(self, weights, **options):
        self.replica_rank = {name: (x.device.type, x.unique().tolist()) async for name, x in weights}


class Replica:
    def __init__(self, worker):
        self.workers = [worker]

    async def abort_all_requests(self, **options):
        pass

    release_kv_cache = resume_kv_cache = resume_generation = abort_all_requests


def start(cls, *arguments, gpu, rank=0, world_size=1, store, **options):
    variables = {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    variables |= {"DIST_INIT_METHOD": store.as_uri(), "CUDA_VISIBLE_DEVICES": gpu}
    runtime_env = {"env_vars": {name: str(value) for name, value in variables.items()}}
    return ray.remote(cls).options(num_cpus=0, runtime_env=runtime_env, **options).remote(*arguments)


def updates():
    """What each update came to: its error, or what each rollout rank then held."""
    outcomes = {}
    env = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", "VERL_PLATFORM": "nvidia"}
    with (
        tempfile.TemporaryDirectory() as name,
        local_cluster(num_cpus=0, resources={"near": 9}, env=env) as cluster,
    ):
        folder, near = Path(name), {"resources": {"near": 1}}
        cluster.add_node(far=9)
        ranks = [
            start(Trainer, gpu=n, rank=n, world_size=2, store=folder / "trainer", **near) for n in (0, 1)
        ]

        def replica(place, timeout=600):
            config = CheckpointEngineConfig(
                backend="devsafe", engine_kwargs={"devsafe": {"timeout": timeout}}
            )
            arguments = RolloutConfig(name="vllm", checkpoint_engine=config), None, Adapter()
            store = folder / f"{place}{timeout}"
            return Replica(
                start(CheckpointEngineWorker, *arguments, gpu=2, store=store, resources={place: 1})
            )

        trainer = RayWorkerGroup(
            worker_handles=ranks, ray_cls_with_init=RayClassWithInitArgs(ray.remote(Trainer))
        )
        manager = CheckpointEngineManager(CONFIG, trainer, [replica("near")])
        far = replica("far")

        def update(title, *state):
            trainer.train(*state)
            try:
                manager.update_weights(global_steps=0)
            except ray.exceptions.RayTaskError as error:
                outcomes[title] = error.cause
            else:
                outcomes[title] = ray.get(
                    [one.workers[0].get_replica_rank.remote() for one in manager.replicas]
                )

        update("one node", 10)
        manager.add_replicas([far])
        update("a second node joins", 20)
        update("both nodes", 30)
        update("another name", 40, "axbc")
        update("after the error", 50)
        manager.remove_replicas([far])
        update("the second node leaves", 60)
        manager.add_replicas([far])
        update("and comes back", 70)
        manager.add_replicas([replica("near", timeout=0)])
        update("no time", 80)
    return outcomes


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(updates()))
