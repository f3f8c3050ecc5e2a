"""A TorchRL collector whose workers get their weights through devsafe: python torchrl_collector.py"""

from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv

import devsafe
from devsafe.integrations.torchrl import WeightScheme

WORKERS, ROUNDS = 2, 3


def main() -> None:
    device = devsafe.resolve_device()
    network = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1), nn.Tanh()).to(device)
    policy = TensorDictModule(network, in_keys=["observation"], out_keys=["action"])
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    collector = MultiSyncCollector(
        [partial(GymEnv, "Pendulum-v1")] * WORKERS,
        policy,
        weight_sync_schemes={"policy": WeightScheme()},
        frames_per_batch=16 * WORKERS,
        total_frames=16 * WORKERS * ROUNDS,
        policy_device=device,
        env_device="cpu",
        storing_device="cpu",
        track_policy_version=True,
    )
    versions = set()
    try:
        for batch in collector:
            versions.update(batch["next", "policy_version"].flatten().tolist())
            batch = devsafe.move(batch, device)
            actions = network(batch["observation"])
            # The workers acted with the trainer's latest weights.
            torch.testing.assert_close(batch["action"], actions)
            optimizer.zero_grad()
            (actions - 0.5).square().mean().backward()  # Your loss goes here.
            optimizer.step()
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
    print(f"{WORKERS} workers followed {len(versions)} versions of the policy on {device}.")


if __name__ == "__main__":
    main()
