"""Two FSDP2 ranks train a small Hugging Face model, and a separate process generates from each version.

It needs three GPUs. Without them: devsafe sim --devices 3 -- python examples/fsdp_rollout.py
"""

import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import Qwen3Config, Qwen3ForCausalLM

import devsafe

RANKS, STEPS, SAMPLES, PROMPT, ANSWER = 2, 4, 16, 2, 4
LIKED = 8  # The reward is the share of an answer's tokens that are below this one.


def make_model(device: torch.device) -> Qwen3ForCausalLM:
    sizes = {"vocab_size": 33, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, tie_word_embeddings=True)).to(device)


def log_probs(model: Qwen3ForCausalLM, tokens: torch.Tensor) -> torch.Tensor:
    scores = model(tokens[:, :-1], use_cache=False).logits.log_softmax(-1)
    return scores.gather(2, tokens[:, 1:, None])[:, PROMPT - 1 :, 0]


def rewards(tokens: torch.Tensor) -> torch.Tensor:
    return (tokens[:, PROMPT:] < LIKED).float().mean(1)


def train(rank: int, store: str, name: str, mailboxes: list[Any]) -> None:
    os.environ["LOCAL_RANK"] = str(rank)  # as torchrun would
    device = devsafe.resolve_device()
    torch.accelerator.set_device_index(device.index)
    dist.init_process_group(init_method=f"file://{store}", rank=rank, world_size=RANKS, device_id=device)
    torch.manual_seed(0)
    model = make_model(device)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    with devsafe.WeightPublisher(model, name=name) as publisher:
        for _ in range(STEPS):
            publisher.publish()
            batch = mailboxes[rank].get().open(device)
            ours = log_probs(model, batch["tokens"])
            # The rollout process sampled from exactly these weights.
            torch.testing.assert_close(ours, batch["log_probs"])
            optimizer.zero_grad()
            (-batch["advantages"][:, None] * ours).mean().backward()
            optimizer.step()
    dist.destroy_process_group()


@torch.no_grad()
def generate(name: str, mailboxes: list[Any]) -> None:
    device = torch.device(devsafe.resolve_device().type, RANKS)
    model = make_model(device).eval()
    prompts = torch.ones(SAMPLES, PROMPT, dtype=torch.int64, device=device)

    with devsafe.WeightSubscriber(name, model, timeout=300) as weights:
        for version in range(1, STEPS + 1):
            weights.pull(timeout=None, at_least=version)
            tokens = model.generate(prompts, max_new_tokens=ANSWER, do_sample=True, top_k=0)
            reward = rewards(tokens)
            batch = {
                "tokens": tokens,
                "log_probs": log_probs(model, tokens),
                "advantages": reward - reward.mean(),
            }
            for rank, mailbox in enumerate(mailboxes):
                part = {key: value.chunk(RANKS)[rank] for key, value in batch.items()}
                mailbox.put(devsafe.share(part, transport="host"))
            print(f"Version {weights.version} earns {reward.mean():.2f}.", flush=True)


def main() -> None:
    torch.manual_seed(1)
    name = f"policy-{os.getpid()}"
    mailboxes = [torch.multiprocessing.get_context("spawn").SimpleQueue() for _ in range(RANKS)]
    with tempfile.TemporaryDirectory() as folder:
        trainers = torch.multiprocessing.spawn(train, (f"{folder}/store", name, mailboxes), RANKS, join=False)
        generate(name, mailboxes)
        while not trainers.join():
            pass
    print(f"{RANKS} ranks agreed with the rollout process on each of {STEPS} versions.")


if __name__ == "__main__":
    main()
