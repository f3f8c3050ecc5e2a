"""Dtypes that an operator's CUDA kernel takes and its CPU kernel does not. The work is done in a wider one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def _in_single_precision(plain: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if first.dtype not in _WIDER:
        return plain(first, *args, **kwargs)

    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))

    def narrow(tensor: Tensor) -> Tensor:
        return tensor.to(torch.complex32 if tensor.is_complex() else first.dtype.to_real())

    return tree_map_only(Tensor, narrow, plain(*tree_map_only(Tensor, widen, (first, *args)), **kwargs))


def _histogram(plain: Callable[..., Tensor], tensor: Tensor, *args: Any) -> Tensor:
    """Mixtures of experts count their tokens this way."""
    if tensor.is_floating_point():
        return plain(tensor, *args)
    return plain(tensor.double(), *args).to(tensor.dtype)


_HALF_PRECISION = (
    "_fft_c2c",
    "_fft_c2r",
    "_fft_r2c",
    "_upsample_bicubic2d_aa",
    "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa",
    "_upsample_bilinear2d_aa_backward",
    "avg_pool3d",
    "avg_pool3d_backward",
    "multi_margin_loss",
    "multi_margin_loss_backward",
    "multilabel_margin_loss_backward",
    "multilabel_margin_loss_forward",
)
ADAPTERS: dict[str, Callable[..., Any]] = dict.fromkeys(_HALF_PRECISION, _in_single_precision)
ADAPTERS["histc"] = _histogram
