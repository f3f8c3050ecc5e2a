"""Ragged rollout batches, as an RL actor receives them, and a small language model to learn from them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Any]

VOCABULARY, WIDTH, PROMPT = 24, 16, 2
PER_TOKEN = ("log_probs", "ref_log_probs", "advantages", "values", "returns")


class Model(nn.Module):
    """Predicts each token from the one before it, and from the sample's image if it has one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.see = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(4, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY + 1)

    def forward(self, tokens: Tensor, image: dict[str, Tensor] | None) -> tuple[Tensor, Tensor]:
        """The log-probability of each token after the first, and the value of the state before it."""
        hidden = self.embed(tokens[:-1])
        if image is not None:
            hidden = hidden + self.see(image["pixel_values"])
        logits, values = self.head(hidden.tanh()).split([VOCABULARY, 1], -1)
        return logits.log_softmax(-1).gather(-1, tokens[1:, None])[:, 0], values[:, 0]


def on_host(model: Model) -> Model:
    return copy.deepcopy(model).cpu()


def _continue(model: Model, length: int, image: Any, generator: torch.Generator) -> list[int]:
    tokens = torch.randint(VOCABULARY, (PROMPT,), generator=generator).tolist()
    hidden = model.embed.weight + (0 if image is None else model.see(image["pixel_values"]))
    table = model.head(hidden.tanh())[:, :VOCABULARY].softmax(-1)
    while len(tokens) < length:
        tokens.append(int(torch.multinomial(table[tokens[-1]], 1, generator=generator)))
    return tokens


@torch.no_grad()
def rollout(model: Model, samples: int, seed: int) -> Batch:
    """What the sampler sends on the native path. The reward is the share of even tokens in the response."""
    model, generator = on_host(model), torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, 20, (samples,), generator=generator).tolist()
    images = [{"pixel_values": torch.rand(4, generator=generator)} if i % 2 else None for i in range(samples)]
    tokens = [_continue(model, *sample, generator) for sample in zip(lengths, images, strict=True)]
    return {
        "tokens": tokens,
        "loss_masks": [[0] * (PROMPT - 1) + [1] * (length - PROMPT) for length in lengths],
        "multimodal_train_inputs": images,
        "routed_experts": [torch.randint(64, (length, 32, 8), generator=generator) for length in lengths],
        "total_lengths": lengths,
        "rewards": [sum(token % 2 == 0 for token in row[PROMPT:]) / len(row[PROMPT:]) for row in tokens],
        "prompts": [f"prompt {index}" for index in range(samples)],
        "temperature": 1.0,
    }


@torch.no_grad()
def per_token(model: Model, frozen: Model, batch: Batch) -> Batch:
    """The five per-token entries, on the device of the models. `frozen` is the reference policy."""
    found: Batch = {key: [] for key in PER_TOKEN}
    for tokens, image, reward in zip(
        batch["tokens"], batch["multimodal_train_inputs"], batch["rewards"], strict=True
    ):
        log_probs, values = model(tokens, image)
        returns = torch.full_like(values, reward)
        entries = log_probs, frozen(tokens, image)[0], returns - values, values, returns
        for key, entry in zip(PER_TOKEN, entries, strict=True):
            found[key].append(entry)
    return found


def from_client(model: Model, frozen: Model, batch: Batch, *, lists: bool = False) -> Batch:
    """The same rollout as a client sends it: scored already, in host tensors or, with `lists`, in floats."""
    batch = batch | {key: [torch.tensor(row) for row in batch[key]] for key in ("tokens", "loss_masks")}
    scores = per_token(on_host(model), on_host(frozen), batch)
    return batch | {key: [row.tolist() if lists else row for row in rows] for key, rows in scores.items()}
