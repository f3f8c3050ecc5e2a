"""GRPO on Ray: a controller, one trainer and several rollout workers teach a language model to count on.

Given a digit, the model earns a reward for each next digit that is one higher: 8 should go on 9, 0.
Run this file where a Ray cluster is up. With fewer GPUs than actors, the actors share them.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import ray
import torch
import transformers
from safetensors.torch import save_file
from tensordict import TensorDict
from torch import Tensor, nn

import devsafe
from devsafe.relay import Relay

ZERO = 15  # The token for "0" in GPT-2. Sampling keeps to the ten tokens from here on, whatever the model.
PROMPTS, GROUP, ANSWER = 24, 12, 2  # prompts in a step, answers to each, digits in an answer
TINY = {"vocab_size": 32, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2, "eos_token_id": 0}
Metrics = dict[str, float]


def write_checkpoint(model: str, folder: str) -> None:
    torch.manual_seed(0)
    if model:
        policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    else:
        config = transformers.GPT2Config(**TINY, bos_token_id=0, tie_word_embeddings=False)
        policy = transformers.AutoModelForCausalLM.from_config(config)
    policy.config.save_pretrained(folder)
    save_file({name: t.clone() for name, t in policy.state_dict().items()}, f"{folder}/model.safetensors")


def load_policy(folder: str) -> tuple[nn.Module, torch.device]:
    device = devsafe.resolve_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    config = transformers.AutoConfig.from_pretrained(folder)
    policy = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    policy.load_state_dict(devsafe.load(folder))
    return policy, device


def next_digit(policy: nn.Module, digits: Tensor) -> Tensor:
    """Log-probabilities of the ten digits, after each position."""
    return policy(digits + ZERO, use_cache=False).logits[..., ZERO : ZERO + 10].log_softmax(-1)


def questions(generator: torch.Generator) -> TensorDict:
    """The sampler's random numbers are drawn here, so that a run is the same on any device."""
    prompts = torch.randint(10, (PROMPTS, 1), generator=generator).repeat_interleave(GROUP, 0)
    noise = torch.rand(len(prompts), ANSWER, generator=generator)
    return TensorDict(digits=prompts, noise=noise, batch_size=len(prompts))


@torch.no_grad()
def sample(policy: nn.Module, batch: TensorDict) -> TensorDict:
    digits, log_probs = batch["digits"], []
    for noise in batch["noise"].split(1, dim=1):
        scores = next_digit(policy, digits)[:, -1]
        drawn = (scores.exp().cumsum(-1)[:, :-1] < noise).sum(-1, keepdim=True)
        digits = torch.cat([digits, drawn], dim=1)
        log_probs.append(scores.gather(1, drawn))
    return TensorDict(digits=digits, log_probs=torch.cat(log_probs, dim=1), batch_size=len(digits))


def score(batch: TensorDict) -> float:
    """Add each answer's advantage over the others of its group, and return the mean reward."""
    digits = batch["digits"]
    rewards = (digits[:, 1:] == (digits[:, :-1] + 1) % 10).float().mean(1).view(PROMPTS, GROUP)
    spread = rewards.std(1, keepdim=True) + 1e-4
    batch["advantages"] = ((rewards - rewards.mean(1, keepdim=True)) / spread).view(-1, 1)
    return rewards.mean().item()


def learn(policy: nn.Module, optimizer: torch.optim.Optimizer, batch: TensorDict) -> Metrics:
    digits, advantages = batch["digits"], batch["advantages"]
    log_probs = next_digit(policy, digits[:, :-1]).gather(2, digits[:, 1:, None]).squeeze(2)
    log_ratio = log_probs - batch["log_probs"]
    ratio = log_ratio.exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    optimizer.zero_grad()
    loss.backward()
    grad_norm = nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    # From sampler to trainer. They should hold the same weights, so this should be zero.
    kl = (ratio - 1 - log_ratio).mean()
    return {"grad_norm": grad_norm.item(), "kl": kl.item()}


class Trainer:
    def __init__(self, folder: str, lr: float) -> None:
        self.policy, self.device = load_policy(folder)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr, betas=(0.9, 0.99))
        self.publisher = devsafe.WeightPublisher(self.policy)
        self.relay = Relay(self.publisher.name)  # for workers on other nodes

    def weights(self) -> tuple[str, int]:
        return self.publisher.name, self.publisher.publish()

    def update(self, batch: TensorDict) -> Metrics:
        batch = devsafe.move(batch, self.device)
        return learn(self.policy, self.optimizer, batch)

    def close(self) -> None:
        self.relay.close()
        self.publisher.close()


class Rollout:
    def __init__(self, folder: str) -> None:
        self.policy, self.device = load_policy(folder)
        self.subscriber: devsafe.WeightSubscriber | None = None

    def generate(self, weights: tuple[str, int], batch: TensorDict) -> TensorDict:
        name, version = weights
        self.subscriber = self.subscriber or devsafe.WeightSubscriber(name, self.policy, timeout=300)
        self.subscriber.pull(timeout=None, at_least=version)
        answers = sample(self.policy, devsafe.move(batch, self.device))
        return devsafe.move(answers, "cpu")


def train(trainer: Any, rollouts: list[Any], steps: int) -> Iterator[Metrics]:
    generator = torch.Generator().manual_seed(0)
    for step in range(1, steps + 1):
        began, weights = time.perf_counter(), trainer.weights.remote()
        shares = zip(rollouts, questions(generator).chunk(len(rollouts)), strict=False)
        batch = torch.cat(ray.get([rollout.generate.remote(weights, share) for rollout, share in shares]))
        reward = score(batch)
        metrics = ray.get(trainer.update.remote(batch))
        yield {"step": step, "reward": reward, **metrics, "seconds": time.perf_counter() - began}
    ray.get(trainer.close.remote())


def card_share(actors: int) -> dict[str, Any]:
    """Ray's options for one actor: a GPU, a part of one, or none if the cluster has none."""
    kind = "NPU" if "NPU" in ray.cluster_resources() else "GPU"
    gpus = ray.cluster_resources().get(kind, 0)
    share = gpus and math.floor(100 / math.ceil(actors / gpus)) / 100
    return {"num_cpus": 0, **({"num_gpus": share} if kind == "GPU" else {"resources": {kind: share}})}


def main(model: str, steps: int, workers: int, lr: float, scratch: str | None = None) -> list[Metrics]:
    """Train on the Ray that this process is connected to, and return each step's metrics."""
    history, actor = [], ray.remote(**card_share(1 + workers))
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_checkpoint(model, folder)
        trainer = actor(Trainer).remote(folder, lr)
        for metrics in train(trainer, [actor(Rollout).remote(folder) for _ in range(workers)], steps):
            print("  ".join(f"{name} {value:.4g}" for name, value in metrics.items()), flush=True)
            history.append(metrics)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="a Hub name or a folder (default: a tiny random GPT-2)")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--workers", type=int, default=3, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--lr", type=float, default=0.01, help="try 1e-4 for a pretrained model")
    parser.add_argument("--scratch", help="with several nodes, a folder that all of them can read")
    arguments = parser.parse_args()
    ray.init(address="auto")  # joins a running cluster, or the one in RAY_ADDRESS, and never starts one
    main(**vars(arguments))
