"""Rollout batches in miles' format, and a small model to learn from them. Call `with_miles.start` first."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from casebook.device_mismatch.with_miles import ARGS

Batch = dict[str, Any]

VOCABULARY = 24
PER_TOKEN = ("log_probs", "ref_log_probs", "advantages", "values", "returns")


def new_model(seed: int) -> nn.Module:
    """For each token, it gives the next one's logits, and then the state's value. A prompt is one token."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Tanh(), nn.Linear(16, VOCABULARY + 1))


def _read(model: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of each token of the response, and the value of the state before it."""
    logits, values = model(tokens[:-1]).split(VOCABULARY, -1)
    return logits.log_softmax(-1).gather(-1, tokens[1:, None])[:, 0], values[:, 0]


@torch.no_grad()
def rollout(model: nn.Module, samples: int, seed: int) -> Batch:
    """What the sampler sends on the native path. The reward is the share of even tokens in the response."""
    table = copy.deepcopy(model).cpu()(torch.arange(VOCABULARY))[:, :VOCABULARY].softmax(-1)
    torch.manual_seed(seed)
    lengths = torch.randint(4, 19, (samples,)).tolist()
    tokens = torch.randint(VOCABULARY, (samples, 1)).tolist()
    for row, length in zip(tokens, lengths, strict=True):
        for _ in range(length):
            row.append(int(torch.multinomial(table[row[-1]], 1)))
    return {
        "tokens": tokens,
        "loss_masks": [[1] * length for length in lengths],
        "rollout_routed_experts": [np.zeros((length, 32, 8), np.int32) for length in lengths],
        "total_lengths": [len(row) for row in tokens],
        "response_lengths": lengths,
        "rewards": [float(np.mean(np.array(row[1:]) % 2 == 0)) for row in tokens],
        "partition": list(range(samples)),
    }


@torch.no_grad()
def scored(model: nn.Module, frozen: nn.Module, batch: Batch) -> Batch:
    """The batch with the five per-token entries. Unless it has them, they are computed on the models' device.

    frozen: the reference policy.
    """
    if PER_TOKEN[0] in batch:
        return batch
    found: Batch = {key: [] for key in PER_TOKEN}
    for row in batch["tokens"]:
        tokens = torch.as_tensor(row)
        log_probs, values = _read(model, tokens)
        returns = (tokens[1:] % 2 == 0).float()
        entries = log_probs, _read(frozen, tokens)[0], returns - values, values, returns
        for key, entry in zip(PER_TOKEN, entries, strict=True):
            found[key].append(entry)
    return batch | found


def from_client(model: nn.Module, frozen: nn.Module, batch: Batch) -> Batch:
    """The same rollout as a client sends it: scored already, in host tensors."""
    return scored(copy.deepcopy(model).cpu(), copy.deepcopy(frozen).cpu(), batch)


@torch.no_grad()
def with_teacher(batch: Batch, teacher: nn.Module) -> Batch:
    """A client's batch with one more key: how likely a teacher, on the host, finds each token."""
    return batch | {"teacher_log_probs": [_read(teacher, torch.tensor(row))[0] for row in batch["tokens"]]}


def miles_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The sum of miles' policy loss and value loss. A teacher takes the reference's place in the KL penalty."""
    from miles.backends.training_utils import loss

    logits, values = model(torch.cat(batch["tokens"]))[None].split(VOCABULARY, -1)
    reference = batch.get("teacher_log_probs", batch["ref_log_probs"])
    batch = batch | {"unconcat_tokens": batch["tokens"], "ref_log_probs": reference}
    reduce = loss.get_sum_of_sample_mean(
        batch["total_lengths"], batch["response_lengths"], batch["loss_masks"]
    )
    policy_loss, _ = loss.policy_loss_function(ARGS, batch, logits, reduce)
    value_loss, _ = loss.value_loss_function(ARGS, batch, values, reduce)
    return policy_loss + value_loss
