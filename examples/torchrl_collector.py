"""A TorchRL collector whose workers get their weights through devsafe: python torchrl_collector.py"""

from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv

import devsafe

WORKERS, ROUNDS = 2, 3


def make_network(device: torch.device) -> nn.Module:
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1), nn.Tanh()).to(device)


def make_policy(name: str, device: torch.device) -> TensorDictModule:
    """Runs in each worker, so no device tensor is ever pickled."""
    network = make_network(device)
    subscriber = devsafe.WeightSubscriber(name, network)

    def pull(module: nn.Module, inputs: tuple) -> None:
        subscriber.pull()  # A hook must not return the version: torch would take it for the new input.

    network.register_forward_pre_hook(pull)
    return TensorDictModule(network, in_keys=["observation"], out_keys=["action"])


def main() -> None:
    device = devsafe.resolve_device()
    network = make_network(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    with devsafe.WeightPublisher(network) as publisher:
        publisher.publish()
        collector = MultiSyncCollector(
            [partial(GymEnv, "Pendulum-v1")] * WORKERS,
            policy_factory=partial(make_policy, publisher.name, device),
            weight_sync_schemes={},
            frames_per_batch=16 * WORKERS,
            total_frames=16 * WORKERS * ROUNDS,
            policy_device=device,
            env_device="cpu",
            storing_device="cpu",
        )
        try:
            for batch in collector:
                batch = devsafe.move(batch, device)
                actions = network(batch["observation"])
                # The workers acted with the trainer's latest weights.
                torch.testing.assert_close(batch["action"], actions)
                optimizer.zero_grad()
                (actions - 0.5).square().mean().backward()  # Your loss goes here.
                optimizer.step()
                version = publisher.publish()
        finally:
            collector.shutdown()
    assert version == ROUNDS + 1
    print(f"{WORKERS} workers followed {ROUNDS} versions of the policy on {device}.")


if __name__ == "__main__":
    main()
