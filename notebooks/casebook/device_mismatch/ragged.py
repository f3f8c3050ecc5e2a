"""For notebook 03: ragged rollout batches, as an RL actor receives them, and a small model to learn from them."""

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
def scored(model: Model, frozen: Model, batch: Batch) -> Batch:
    """The batch with the five per-token entries. Unless it has them, they are computed on the models' device.

    frozen: the reference policy.
    """
    if PER_TOKEN[0] in batch:
        return batch
    found: Batch = {key: [] for key in PER_TOKEN}
    for tokens, image, reward in zip(
        batch["tokens"], batch["multimodal_train_inputs"], batch["rewards"], strict=True
    ):
        log_probs, values = model(tokens, image)
        returns = torch.full_like(values, reward)
        entries = log_probs, frozen(tokens, image)[0], returns - values, values, returns
        for key, entry in zip(PER_TOKEN, entries, strict=True):
            found[key].append(entry)
    return batch | found


def from_client(model: Model, frozen: Model, batch: Batch, *, lists: bool = False) -> Batch:
    """The same rollout as a client sends it: scored already, in host tensors or, with `lists`, in floats."""
    batch = batch | {key: [torch.tensor(row) for row in batch[key]] for key in ("tokens", "loss_masks")}
    batch = scored(on_host(model), on_host(frozen), batch)
    if lists:
        return batch | {key: [row.tolist() for row in batch[key]] for key in PER_TOKEN}
    return batch


@torch.no_grad()
def with_teacher(batch: Batch, teacher: Model) -> Batch:
    """A client's batch with one more key: how likely a teacher, on the host, finds each token."""
    samples = zip(batch["tokens"], batch["multimodal_train_inputs"], strict=True)
    return batch | {"teacher_log_probs": [teacher(*sample)[0] for sample in samples]}


def rows_to(rows: list[Any], device: str) -> list[Any]:
    """One key's entries as tensors on `device`, with a copy for each. An entry may be a dict of them, or None."""
    moved = []
    for row in rows:
        if isinstance(row, dict):
            moved.append({name: tensor.to(device) for name, tensor in row.items()})
        elif row is None:
            moved.append(None)
        else:
            moved.append(torch.as_tensor(row).to(device))
    return moved


def ppo_loss(model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective and value loss, with a KL penalty. Also gives the KL from sampler to trainer."""
    outputs = map(model, batch["tokens"], batch["multimodal_train_inputs"])
    log_probs, values = map(torch.cat, zip(*outputs, strict=True))
    old_log_probs = torch.cat(batch["log_probs"])
    ratio = torch.exp(-(old_log_probs - log_probs))

    advantages, old_values, returns = (torch.cat(batch[key]) for key in ("advantages", "values", "returns"))
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    clipped = old_values + (values - old_values).clamp(-0.2, 0.2)
    value_error = torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)
    drift = torch.cat(batch.get("teacher_log_probs", batch["ref_log_probs"])) - log_probs
    losses = 0.5 * value_error + 0.01 * (drift.exp() - 1 - drift) - gain
    kl = ratio - 1 - ratio.log()
    mask = torch.cat(batch["loss_masks"])
    return (losses * mask).sum() / mask.sum(), (kl * mask).sum() / mask.sum()


def try_loss(model: Model, batch: Batch) -> tuple[float | None, str | None]:
    """The loss, or the text of an error about mixed devices. Any other error is raised."""
    try:
        return ppo_loss(model, batch)[0].item(), None
    except RuntimeError as error:
        if "same device" not in str(error):
            raise
        return None, str(error)
