"""Operators whose CUDA kernel takes more than the CPU's does, or does not exist."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

ONLY_ON_THE_HOST = (
    "histogram.bin_ct",
    "histogram.bin_ct_out",
    "histogram.bins_tensor",
    "histogram.bins_tensor_out",
    "_histogramdd_bin_edges",
    "_histogramdd_from_bin_cts",
    "_histogramdd_from_bin_tensors",
    "_spdiags",
    "_upsample_lanczos2d_aa",
)


def no_kernel(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        f"Could not run 'aten::{name}' with arguments from the 'CUDA' backend. "
        "torch has it only for the CPU, so move its arguments there."
    )


def _svd(plain: Callable[..., Any], *args: Any, driver: str | None = None, **out: Tensor) -> Any:
    """The driver is one of cuSOLVER's methods."""
    if driver not in (None, "gesvd", "gesvdj", "gesvda"):
        raise RuntimeError(f"torch.linalg.svd: unknown svd driver {driver}")
    return plain(*args, **out)


def _fused_adam(
    plain: Callable[..., None], weights: list[Tensor], gradients: list[Tensor], *rest: Any, **options: Any
) -> None:
    """The moments of float32 weights may be bfloat16."""
    *moments, steps = rest
    if not weights or (weights[0].dtype, moments[0][0].dtype) != (torch.float32, torch.bfloat16):
        return plain(weights, gradients, *rest, **options)
    widened = [[moment.float() for moment in kind] for kind in moments]
    plain(weights, gradients, *widened, steps, **options)
    for kind, updated in zip(moments, widened, strict=True):
        for moment, value in zip(kind, updated, strict=True):
            moment.copy_(value)


def _bernoulli(plain: Callable[..., Tensor], tensor: Tensor, p: Tensor, **options: Any) -> Tensor:
    """The kernel of either side fetches its probabilities from wherever they are."""
    if tensor.is_cpu:
        return tensor.bernoulli_(p.cpu(), **options)
    return plain(tensor, p.to(tensor.device), **options)


def _lazy_clone(tensor: Tensor) -> Tensor:
    """At once, since torch shares only memory that one of its own allocators gave."""
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


KERNELS = {"_lazy_clone": _lazy_clone}
ADAPTERS: dict[str, Callable[..., Any]] = {
    "bernoulli_.Tensor": _bernoulli,
    "_linalg_svd": _svd,
    "_linalg_svd.U": _svd,
    "_fused_adam_": _fused_adam,
    "_fused_adam_.tensor_lr": _fused_adam,
    "_fused_adamw_": _fused_adam,
    "_fused_adamw_.tensor_lr": _fused_adam,
}
