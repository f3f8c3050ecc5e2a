"""What hardware refuses, or charges for, although a CPU would not."""

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.rig import Rig
from devsafe._tools.verify.topics.mixing import operands

CHECKED = (
    "torch.addmm(host[0], card[None], card[:, None])",
    "functional.cross_entropy(card, index[0])",
    "card.masked_select(host[0] > 0)",
    "card.scatter(0, index[0], 1.0)",
    "torch.stack([card[0], host[0]])",
)
DOUBLES = (
    "torch.zeros(2, dtype=torch.float64, device=card.device)",
    "card.double()",
    "host.double().to(card.device)",
    "card.sum(dtype=torch.float64)",
)


@check(CHECKED, backends=CUDA_LIKE)
def most_kernels_take_no_host_scalar(rig: Rig, expression: str) -> None:
    """Only operators marked `device_check: NoCheck` take a scalar on the host."""
    names = operands(rig)
    with raises(RuntimeError, "same device"):
        eval(expression, names)


@check(backends=CUDA_LIKE)
def an_assignment_moves_its_indices(rig: Rig) -> None:
    """An assignment to a host tensor takes indices from a GPU, though a read does not."""
    names = operands(rig)
    names["host"][names["card_index"]] = 5
    expect("the host tensor", names["host"].tolist(), [5, 5, 1])


@check(DOUBLES, backends=("mps",))
def a_mac_has_no_float64(rig: Rig, expression: str) -> None:
    """MPS has no float64."""
    names = operands(rig)
    with raises(TypeError, "float64"):
        eval(expression, names)


@check(backends=("mps",))
def a_mac_refuses_an_unaligned_download(rig: Rig) -> None:
    """A download from MPS must start at a multiple of 4 bytes."""
    source, target = torch.ones(4, dtype=torch.half, device=rig.card), torch.zeros(6, dtype=torch.half)
    expect("an aligned download", target[2:].copy_(source).tolist(), [1] * 4)
    with raises(RuntimeError, "Unaligned blit request"):
        target[1:5].copy_(source)


@check(backends=("cuda",), platforms=("wsl2",))
def wsl2_caps_pinned_memory(rig: Rig) -> None:
    """WSL2 refuses to pin 1 GiB, and the GPU works afterwards."""
    with raises(RuntimeError, "out of memory"):
        torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    expect("a sum afterwards", torch.ones(2).pin_memory().to(rig.card).sum().item(), 2)
