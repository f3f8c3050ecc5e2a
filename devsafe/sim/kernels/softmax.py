"""Softmax from float16 to float32, which autocast picks on CUDA and the CPU kernels refuse."""

from collections.abc import Callable

import torch
from torch import Tensor


def _forward(plain: Callable[..., Tensor], tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if half_to_float:
        if tensor.dtype != torch.float16:
            raise RuntimeError("conversion is supported for Half type only")
        tensor = tensor.float()
    return plain(tensor, dim, False)


def _backward(
    plain: Callable[..., Tensor], gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    return plain(gradient, output, dim, gradient.dtype).to(input_dtype)


ADAPTERS: dict[str, Callable[..., Tensor]] = {
    "_softmax": _forward,
    "_log_softmax": _forward,
    "_softmax_backward_data": _backward,
    "_log_softmax_backward_data": _backward,
}
