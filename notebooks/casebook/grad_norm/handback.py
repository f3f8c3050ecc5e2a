"""A PPO job, in verl's shape: a controller on the host, and a worker that hands back verl's DataProto."""

import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from casebook.experiments import progress
from casebook.grad_norm.with_verl import reply

VOCABULARY, LENGTH, PROMPTS, GROUP = 16, 8, 8, 8
MICRO_BATCHES, MINI_BATCHES, LEARNING_RATE, CLIP = 4, 2, 0.02, 0.2

DataProto = Any  # verl's, which only an experiment can import
ToHost = Callable[[DataProto], DataProto]
Row = dict[str, Any]


class Worker:
    def __init__(self, device: str, to_host: ToHost) -> None:
        self.device, self.to_host = device, to_host
        layers = nn.Embedding(VOCABULARY, 32), nn.Tanh(), nn.Linear(32, VOCABULARY)
        self.policy = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=LEARNING_RATE)

    def call(self, method: Callable[..., DataProto], *inputs: Tensor) -> DataProto:
        """Run `method` on the GPU, and pickle its reply as Ray does with a return value."""
        with torch.no_grad():
            output = method(*(tensor.to(self.device) for tensor in inputs))
        return pickle.loads(pickle.dumps(self.to_host(output)))

    def generate(self, prompts: Tensor, draws: Tensor) -> DataProto:
        # The controller draws the random numbers, so that every device samples the same tokens.
        below = self.policy(prompts).softmax(-1).cumsum(-1)[..., :-1] < draws[..., None]
        return reply(responses=below.sum(-1))

    def compute_log_prob(self, prompts: Tensor, responses: Tensor) -> DataProto:
        return reply(old_log_probs=self._log_probs(prompts, responses))

    def update(self, *batch: Tensor) -> tuple[float, Tensor]:
        """One pass of clipped PPO. Gives the largest gradient norm before clipping, and the loss's log-probs."""
        norms, seen = [], []
        chunks = (tensor.to(self.device).chunk(MINI_BATCHES) for tensor in batch)
        for prompts, responses, old_log_probs, advantages in zip(*chunks, strict=True):
            log_probs = self._log_probs(prompts, responses)
            ratio = (log_probs - old_log_probs).exp()
            loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            self.optimizer.zero_grad()
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0).item())
            self.optimizer.step()
            seen.append(log_probs.detach())
        return max(norms), torch.cat(seen).cpu()

    def _log_probs(self, prompts: Tensor, responses: Tensor) -> Tensor:
        return self.policy(prompts).log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)


def dispatch(worker: Worker, method: Callable[..., DataProto], key: str, *inputs: Tensor) -> Tensor:
    micro_batches = zip(*(tensor.chunk(MICRO_BATCHES) for tensor in inputs), strict=True)
    return torch.cat([worker.call(method, *micro_batch).batch[key] for micro_batch in micro_batches])


def ppo_step(worker: Worker) -> Row:
    prompts = torch.randint(VOCABULARY, (PROMPTS, LENGTH)).repeat_interleave(GROUP, 0)
    responses = dispatch(worker, worker.generate, "responses", prompts, torch.rand(prompts.shape))
    old_log_probs = dispatch(worker, worker.compute_log_prob, "old_log_probs", prompts, responses)
    rewards = (responses == (prompts + 1) % VOCABULARY).float().mean(1).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    grad_norm, log_probs = worker.update(prompts, responses, old_log_probs, advantages.view(-1, 1))
    return {
        "reward": rewards.mean().item(),
        "grad_norm": grad_norm,
        "old_log_probs": old_log_probs.flatten().numpy(),
        "log_probs": log_probs.flatten().numpy(),
    }


def train(to_host: ToHost, device: str, seeds: list[int], steps: int) -> list[Row]:
    """A row for each seed and step."""
    rows = []
    for seed in seeds:
        progress(f"Seed {seed}.")
        torch.manual_seed(seed)
        worker = Worker(device, to_host)
        rows += [{"seed": seed, "step": step, **ppo_step(worker)} for step in range(1, steps + 1)]
    return rows


def enough_work(device: str) -> Tensor:
    """A matrix whose product with itself takes this device a few milliseconds, as a small model's would."""
    for size in (256, 512, 1024, 2048, 4096, 8192):
        work = torch.ones(size, size, device=device)
        (work @ work).sum().item()  # The first product also loads its kernel.
        began = time.perf_counter()
        (work @ work).sum().item()
        if time.perf_counter() - began > 0.002:
            break
    return work
