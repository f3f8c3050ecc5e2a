"""Notebook 07's training job: PPO on CartPole, with its data from TorchRL's single-process collector."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from casebook.experiments import progress

ENVIRONMENTS, STEPS, EPOCHS, DISCOUNT, CLIP = 16, 32, 4, 0.95, 0.2

# Called with an environment, a policy, the policy's device and the frames in a batch. Gives a collector.
MakeCollector = Callable[[Any, nn.Module, str, int], Any]


class _Policy(nn.Module):
    def __init__(self, device: str, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.network = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
        self.generator = torch.Generator(device).manual_seed(seed)

    def forward(self, observation: Tensor) -> Tensor:
        chance = self.network(observation).squeeze(-1).sigmoid()
        return torch.bernoulli(chance, generator=self.generator).long()

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        return nn.functional.logsigmoid(self.network(observation).squeeze(-1) * (2 * action - 1))


def train(make_collector: MakeCollector, device: str, rounds: int, seed: int) -> list[float]:
    """After each round, the mean length of each environment's last episode, or of its current one if longer."""
    from tensordict.nn import TensorDictModule

    policy = _Policy(device, seed)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    actor = TensorDictModule(policy, ["observation"], ["action"])
    batches = iter(make_collector(_environments(seed), actor, device, ENVIRONMENTS * STEPS))
    current, last, curve = torch.zeros(ENVIRONMENTS), torch.zeros(ENVIRONMENTS), []
    for number in range(1, rounds + 1):
        progress(f"Policy on {device}: round {number} of {rounds}.")
        batch = next(batches)
        _update(policy, optimizer, batch, device)
        for done in batch["next", "done"].squeeze(-1).T:
            current += 1
            last[done], current[done] = current[done], 0
        curve.append(torch.maximum(current, last).mean().item())
    return curve


def _environments(seed: int) -> Any:
    import gymnasium
    from torchrl.envs import GymWrapper

    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    carts = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, vectorization_mode="sync", vector_kwargs=options)
    env = GymWrapper(carts, categorical_action_encoding=True)
    env.set_seed(seed)
    return env


def _advantages(falls: Tensor) -> Tensor:
    """Each step is blamed for the next fall of the pole, the less the later it comes."""
    values, ahead = torch.zeros(falls.shape), torch.zeros(len(falls))
    for step in reversed(range(STEPS)):
        ahead = torch.where(falls[:, step], -1.0, DISCOUNT * ahead)
        values[:, step] = ahead
    return (values - values.mean(0)) / (values.std() + 1e-6)


def _update(policy: _Policy, optimizer: torch.optim.Optimizer, batch: Any, device: str) -> None:
    observation, action = batch["observation"].to(device), batch["action"].to(device)
    advantages = _advantages(batch["next", "terminated"].squeeze(-1)).to(device)
    old_log_prob = policy.log_prob(observation, action).detach()
    for _ in range(EPOCHS):
        ratio = (policy.log_prob(observation, action) - old_log_prob).exp()
        loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
