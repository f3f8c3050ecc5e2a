"""Which operators take tensors from both the host and a GPU."""

from typing import Any

import torch
from torch.nn import functional

from devsafe._tools.verify.checks import check, expect, raises
from devsafe._tools.verify.rig import Rig

MIXTURES = (
    "card + host",
    "host + card",
    "host + card[0]",
    "host[0].add_(card[0])",
    "torch.cat([card, host])",
    "card[None] @ host[:, None]",
    "card.gather(0, index)",
    "functional.embedding(index, card[:, None])",
    "card.index_put_((index,), host[:2])",
    "torch.where(host > 0, card, card)",
    "functional.mse_loss(card[0], host[0])",
    "torch.clamp(card, min=host[0])",
    "torch._foreach_add([card], [host])",
)
EXCEPTIONS = (
    "card + host[0]",
    "host[0] * card",
    "card[index]",
    "card[host > 0]",
    "card.index_put_((index,), host[0])",
    "card.masked_fill_(card > 0, host[0])",
    "card.fill_(host[0])",
    "torch.where(card > 0, card, host[0])",
    "card.copy_(host)",
)


def operands(rig: Rig) -> dict[str, Any]:
    """The names that an expression may use."""
    card, index = torch.ones(3, device=rig.card), torch.tensor([0, 1])
    return {
        "torch": torch,
        "functional": functional,
        "card": card,
        "host": torch.ones(3),
        "index": index,
        "card_index": index.to(rig.card),
        "mask": card > 0,
    }


@check(MIXTURES)
def mixing_devices_raises(rig: Rig, expression: str) -> None:
    """An operator refuses tensors from two devices."""
    names = operands(rig)
    with raises(RuntimeError, rig.cuda_says("Expected all tensors to be on the same device")):
        eval(expression, names)


@check(EXCEPTIONS)
def host_scalars_indices_and_copies_may_mix(rig: Rig, expression: str) -> None:
    """Host scalars, host indices and copies are the exceptions."""
    expect("the result's device", eval(expression, operands(rig)).device, rig.card)


@check()
def a_host_tensor_takes_no_device_index(rig: Rig) -> None:
    """A host tensor takes no index from a GPU."""
    names = operands(rig)
    with raises(RuntimeError, "indices should be either on cpu or on the same device"):
        names["host"][names["card_index"]]
