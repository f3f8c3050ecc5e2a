"""Fills and dropout."""

import torch
from torch import Tensor


def _fill(tensor: Tensor, value: Tensor) -> Tensor:
    if value.dim():
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    return tensor.copy_(value.clone()) if tensor.device == value.device else tensor.fill_(value.item())


def _dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel takes no generator, and would draw from the host's."""
    if train is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    keep = torch.empty_like(tensor).bernoulli_(1 - p)
    return tensor * (keep / (1 - p) if p < 1 else keep), keep.bool()


def _fused_dropout(
    tensor: Tensor, keep: float, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(tensor, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return _masked_scale(tensor, mask, 1 / keep), mask


def _masked_scale(tensor: Tensor, mask: Tensor, scale: float) -> Tensor:
    return tensor * mask * scale


KERNELS = {
    "fill_.Tensor": _fill,
    "native_dropout": _dropout,
    "_fused_dropout": _fused_dropout,
    "_masked_scale": _masked_scale,
}
