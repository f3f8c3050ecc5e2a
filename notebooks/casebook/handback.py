"""A PPO job in verl's shape: a controller on the host, and a worker that hands back TensorDicts."""

import pickle
import time
from collections.abc import Callable
from typing import Any

import tensordict
import torch
from tensordict import TensorDict
from torch import Tensor, nn

import devsafe
from devsafe.sanitizer import sanitize

VOCABULARY, LENGTH, PROMPTS, GROUP = 16, 8, 8, 8
MICRO_BATCHES, MINI_BATCHES, LEARNING_RATE, CLIP = 4, 2, 0.02, 0.2

ToHost = Callable[[TensorDict], TensorDict]


def with_to(output: TensorDict) -> TensorDict:
    return output.to("cpu")


def with_devsafe(output: TensorDict) -> TensorDict:
    return devsafe.move(output, "cpu")


class Worker:
    def __init__(self, device: str, to_host: ToHost) -> None:
        self.device, self.to_host = device, to_host
        layers = nn.Embedding(VOCABULARY, 32), nn.Tanh(), nn.Linear(32, VOCABULARY)
        self.policy = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=LEARNING_RATE)

    def call(self, method: Callable[..., TensorDict], *inputs: Tensor) -> TensorDict:
        """Run `method` on the card, and pickle its reply as Ray does with a return value."""
        with torch.no_grad():
            output = method(*(tensor.to(self.device) for tensor in inputs))
        return pickle.loads(pickle.dumps(self.to_host(output)))

    def generate(self, prompts: Tensor, draws: Tensor) -> TensorDict:
        # The controller draws the random numbers, so that every device samples the same tokens.
        below = self.policy(prompts).softmax(-1).cumsum(-1)[..., :-1] < draws[..., None]
        return TensorDict({"responses": below.sum(-1)}, [len(prompts)])

    def compute_log_prob(self, prompts: Tensor, responses: Tensor) -> TensorDict:
        return TensorDict({"old_log_probs": self._log_probs(prompts, responses)}, [len(prompts)])

    def update(self, *batch: Tensor) -> float:
        """One pass of clipped PPO over the batch. Returns the largest gradient norm, before clipping."""
        norms = []
        chunks = (tensor.to(self.device).chunk(MINI_BATCHES) for tensor in batch)
        for prompts, responses, old_log_probs, advantages in zip(*chunks, strict=True):
            ratio = (self._log_probs(prompts, responses) - old_log_probs).exp()
            loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            self.optimizer.zero_grad()
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0).item())
            self.optimizer.step()
        return max(norms)

    def _log_probs(self, prompts: Tensor, responses: Tensor) -> Tensor:
        return self.policy(prompts).log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)


def dispatch(worker: Worker, method: Callable[..., TensorDict], key: str, *inputs: Tensor) -> Tensor:
    micro_batches = zip(*(tensor.chunk(MICRO_BATCHES) for tensor in inputs), strict=True)
    return torch.cat([worker.call(method, *micro_batch)[key] for micro_batch in micro_batches])


def ppo_step(worker: Worker) -> dict[str, float]:
    prompts = torch.randint(VOCABULARY, (PROMPTS, LENGTH)).repeat_interleave(GROUP, 0)
    responses = dispatch(worker, worker.generate, "responses", prompts, torch.rand(prompts.shape))
    old_log_probs = dispatch(worker, worker.compute_log_prob, "old_log_probs", prompts, responses)
    rewards = (responses == (prompts + 1) % VOCABULARY).float().mean(1).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    grad_norm = worker.update(prompts, responses, old_log_probs, advantages.view(-1, 1))
    return {"reward": rewards.mean().item(), "grad_norm": grad_norm}


def train(to_host: ToHost, device: str, seeds: list[int], steps: int) -> list[dict[str, float]]:
    """One row per seed and step."""
    rows = []
    for seed in seeds:
        torch.manual_seed(seed)
        worker = Worker(device, to_host)
        rows += [{"seed": seed, "step": step, **ppo_step(worker)} for step in range(1, steps + 1)]
    return rows


def echo(to_host: ToHost, device: str) -> list[tuple[int, int]]:
    """What the card computed and what the controller received, for four replies in a row."""
    worker, pairs = Worker(device, to_host), []
    for value in (11, 22, 33, 44):
        reply = worker.call(lambda tensor: TensorDict({"value": tensor}), torch.tensor([value]))
        pairs.append((value, reply["value"].item()))
    return pairs


def study(to_host: ToHost, device: str, seeds: list[int], steps: int) -> dict[str, Any]:
    """Train, then echo four values, then run one step under the sanitizer."""
    rows, echoes = train(to_host, device, seeds, steps), echo(to_host, device)
    with sanitize(raises=False) as report:
        train(to_host, device, seeds[:1], steps=1)
    return {"tensordict": tensordict.__version__, "rows": rows, "echoes": echoes, "report": report}


def on_either_card(backend: str, seeds: list[int], steps: int) -> dict[str, Any]:
    """The job on the current card and on one that this process never selects, and the time of a reply."""
    assert torch.accelerator.current_device_index() == 0
    studies = {
        "td.to, current card": study(with_to, f"{backend}:0", seeds, steps),
        "td.to, other card": study(with_to, f"{backend}:1", seeds, steps),
        "devsafe, other card": study(with_devsafe, f"{backend}:1", seeds, steps),
    }
    return {"studies": studies, "times": time_replies(f"{backend}:0", [1, 4, 16, 64])}


def time_replies(device: str, key_counts: list[int], repeats: int = 21) -> list[dict[str, Any]]:
    """The CPU time of each way to the host, in turns, for replies of 8 KiB tensors."""
    rows = []
    for keys in key_counts:
        output = TensorDict({f"key{i}": torch.rand(16, 128, device=device) for i in range(keys)}, [16])
        for name, to_host in [("td.to", with_to), ("devsafe.move", with_devsafe)] * repeats:
            waits, start = _waits(), time.thread_time()
            to_host(output)
            milliseconds = 1000 * (time.thread_time() - start)
            rows.append({"way": name, "keys": keys, "ms": milliseconds, "waits": _waits() - waits})
    return rows


def _waits() -> int:
    return sum(card.waits for card in devsafe.sim.stats())
