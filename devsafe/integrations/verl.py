"""A checkpoint engine for verl 0.9: set `actor_rollout_ref.rollout.checkpoint_engine.backend=devsafe`.

verl imports this module itself, through its `verl.plugins` entry point.
"""

import asyncio
import functools
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_id, get_device_name

import devsafe
from devsafe.relay import Relay

__all__ = ["Engine"]

# It forks, since Ray ends a worker's children too. Any new publisher removes the files of those that have died.
_SWEEPER = """
import os, sys
if os.fork() == 0:
    sys.stdin.read()
    import devsafe, torch
    devsafe.WeightPublisher({"": torch.zeros(1, device="cpu")}).close()
"""


@functools.cache
def _sweep_after_exit() -> subprocess.Popen[bytes]:
    """Ray kills its workers when a job ends, which would leave two copies of the model in shared memory."""
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-c", _SWEEPER]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


@CheckpointEngineRegistry.register("devsafe")
class Engine(CheckpointEngine):
    """verl's checkpoint engine `devsafe`. verl makes it, in each trainer and rollout rank.

    Choose it with `actor_rollout_ref.rollout.checkpoint_engine.backend=devsafe`. The first trainer rank publishes
    each update to shared memory, and every rollout rank streams it from there.

    Args:
        bucket_size: unused, since tensors travel one at a time.
        is_master: whether this is the first trainer rank.
        timeout: how many seconds a rollout rank waits for an update that verl has begun. Set it as
            `engine_kwargs.devsafe.timeout`, beside `backend`.

    Raises:
        PeerGoneError: in a rollout rank, when an update does not arrive in time.

    Example:
        Installing devsafe is enough for verl to find it:

        >>> from verl.checkpoint_engine import CheckpointEngineRegistry
        >>> CheckpointEngineRegistry.get("devsafe")
        <class 'devsafe.integrations.verl.Engine'>
    """

    def __init__(self, bucket_size: int, is_master: bool = False, timeout: float = 1800.0) -> None:
        self._timeout = float(timeout)
        self._publisher = devsafe.WeightPublisher() if is_master else None
        self._relay: Relay | None = None
        self._subscriber: devsafe.WeightSubscriber | None = None
        self._name = ""
        self._version = 0  # Updates are counted here, since verl's global_steps may repeat or be None.
        self._far_nodes: set[str] = set()  # those with rollout ranks, apart from the publisher's

    def prepare(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        if self._publisher is None:
            return {"node": node}
        return {"node": node, "name": self._publisher.name, "version": self._version + 1}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        (master,) = [rank for rank in metadata if "name" in rank]
        far_nodes = {rank["node"] for rank in metadata[actor_wg_world_size:]} - {master["node"]}
        update = {"name": master["name"], "version": master["version"], "far_nodes": far_nodes}
        return {"update": [update] * actor_wg_world_size}, {"update": [update] * rollout_world_size}

    def init_process_group(self, update: dict[str, Any]) -> None:
        if self._subscriber and update["name"] != self._name:
            self._subscriber.close()
            self._subscriber = None
        self._name, self._version, self._far_nodes = update["name"], update["version"], update["far_nodes"]
        if self._publisher or ray.get_runtime_context().get_node_id() in self._far_nodes:
            _sweep_after_exit()

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> None:
        pairs = iter(weights)
        try:
            if self._publisher:
                self._publisher.publish(self._version, source=pairs)
        finally:
            deque(pairs, maxlen=0)  # Reading them gathers the shards, so every rank must.
        if self._publisher and self._far_nodes and self._relay is None:
            self._relay = Relay(self._name, nodes=lambda node: node["NodeID"] in self._far_nodes)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        # verl's adapters export large tensors by CUDA IPC, so they expect them on this rank's GPU.
        device = torch.device(get_device_name(), get_device_id())
        with await self._wait_for_update() as pairs:
            for name, tensor in pairs:
                yield name, tensor.to(device)

    async def _wait_for_update(self) -> Any:
        """It polls, so that the worker can answer verl's other calls meanwhile."""
        version, deadline = self._version, time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            if version != self._version:
                raise devsafe.DevsafeError(f"Update {version} never came, and verl has begun another.")
            try:
                self._subscriber = self._subscriber or devsafe.WeightSubscriber(self._name)
                if pairs := self._subscriber.stream(version=version):
                    return pairs
            except devsafe.PeerGoneError:
                # The publisher appears on a node with its first version, and again if its relay restarts there.
                self._subscriber = None
            await asyncio.sleep(0.01)
        raise devsafe.PeerGoneError(
            f"Update {version} did not reach this rollout rank in {self._timeout:g} s. The first trainer rank's log "
            "says why. On its node, both must have the same user and /dev/shm or DEVSAFE_SHM_DIR. For a slow "
            "update, raise actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.devsafe.timeout."
        )

    def finalize(self) -> None:
        """The shared memory stays, so that the next update need not allocate and register it again."""
