"""A small CartPole job: a student policy learns from a teacher, on the states that it visits itself."""

from typing import Any

import gymnasium
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

STEPS = 200


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 16), nn.Linear(16, 2)

    def logits(self, observation: Tensor) -> Tensor:
        return self.head(self.hidden(observation).tanh())

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """The action, and the weights that chose it, so that each frame shows what its worker held."""
        return self.logits(observation).argmax(-1), parameters_to_vector(self.parameters())


class DistillationLoss(nn.Module):
    """Holds the teacher, a linear controller. It stays in the trainer, and no worker is ever given it."""

    def __init__(self) -> None:
        super().__init__()
        self.teacher = nn.Parameter(torch.tensor([0.5, 2.0, 20.0, 4.0]), requires_grad=False)
        self.register_buffer("sharpness", torch.tensor(2.0))

    def forward(self, logits: Tensor, observation: Tensor) -> Tensor:
        push_right = torch.sigmoid(observation @ self.teacher * self.sharpness)
        return nn.functional.cross_entropy(logits, torch.stack([1 - push_right, push_right], -1))


class Trainer:
    def __init__(self, device: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.device, self.policy, self.loss = device, Policy().to(device), DistillationLoss().to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.03, foreach=False)
        self.seen: list[Tensor] = []

    def learn(self, observation: Tensor) -> None:
        self.seen.append(observation.reshape(-1, 4).clone())
        states = torch.cat(self.seen).to(self.device)
        for _ in range(15):
            self.optimizer.zero_grad()
            self.loss(self.policy.logits(states), states).backward()
            self.optimizer.step()

    def tensors(self) -> dict[str, Any]:
        """What the trainer holds now, as arrays. A collector that fails to start leaves its policy on `meta`."""
        both = nn.ModuleDict({"policy": self.policy, "loss": self.loss})
        held = {name: tensor for name, tensor in both.state_dict().items() if not tensor.is_meta}
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in held.items()}


class SameStart(gymnasium.Wrapper):
    """Every episode starts alike, so a return depends on the weights and on nothing else."""

    def __init__(self, start: int) -> None:
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=STEPS))
        self.start = start

    def reset(self, **_: Any) -> Any:
        return self.env.reset(seed=self.start)


@torch.no_grad()
def play(policy: Policy, start: int) -> tuple[Tensor, int]:
    """The observations of STEPS steps, and the return of the first episode."""
    env, seen, ends = SameStart(start), [], []
    observation, _ = env.reset()
    for step in range(1, STEPS + 1):
        seen.append(torch.from_numpy(observation))
        observation, _, fell, timed_out, _ = env.step(policy(seen[-1])[0].item())
        if fell or timed_out:
            ends.append(step)
            observation, _ = env.reset()
    return torch.stack(seen), ends[0]


def reference(*, workers: int, rounds: int, seed: int) -> dict[str, Any]:
    """The job as a plain loop on the CPU, with no other process, no TorchRL and no devsafe."""
    trainer, returns = Trainer("cpu", seed), []
    start = trainer.tensors()
    for _ in range(rounds):
        observations, lengths = zip(*(play(trainer.policy, index) for index in range(workers)), strict=True)
        returns.append(list(lengths))
        trainer.learn(torch.stack(observations))
    return {"started": start, "returns": returns, "ended": trainer.tensors()}
