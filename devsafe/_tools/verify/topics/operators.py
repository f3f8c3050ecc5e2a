"""Which kernels a GPU has, where that differs from the CPU."""

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect, raises
from devsafe._tools.verify.rig import Rig

FLOATS_ONLY = (
    "x[0, 0] @ x[0, 0]",
    "x[0] @ x[0]",
    "x[0, 0, 0] @ x[0, 0, 0]",
    "functional.conv2d(x, x)",
    "functional.max_pool2d(x, 2)",
    "functional.avg_pool2d(x, 2)",
)


@check(FLOATS_ONLY, backends=CUDA_LIKE)
def products_take_no_integers(rig: Rig, expression: str) -> None:
    """Matrix products, convolutions and pooling refuse integers, which the CPU takes."""
    x = torch.ones(1, 1, 2, 2, dtype=torch.int64)
    eval(expression, {"functional": functional, "x": x})
    with raises(RuntimeError, "not implemented for 'Long'"):
        eval(expression, {"functional": functional, "x": x.to(rig.card)})


@check(backends=CUDA_LIKE)
def some_operators_are_only_for_the_host(rig: Rig) -> None:
    """`torch.histogram` has no kernel for a GPU."""
    with raises(NotImplementedError, "aten::histogram"):
        torch.histogram(torch.ones(4, device=rig.card))


@check(backends=CUDA_LIKE)
def card_memory_cannot_be_pinned(rig: Rig) -> None:
    """A factory refuses `pin_memory=True` for a GPU."""
    with raises(RuntimeError, "Only dense CPU tensors can be pinned"):
        torch.empty(4, device=rig.card, pin_memory=True)


@check(backends=("cuda",))
def attention_picks_its_kernel_by_dtype(rig: Rig) -> None:
    """Float32 attention uses the efficient kernel, and fails if only the flash kernel is enabled."""
    x = torch.ones(1, 2, 8, 16, device=rig.card, requires_grad=True)
    node = functional.scaled_dot_product_attention(x, x, x).grad_fn
    expect("the backward node", node and node.name(), "ScaledDotProductEfficientAttentionBackward0")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), raises(RuntimeError, "No available kernel"):
        functional.scaled_dot_product_attention(x, x, x)
