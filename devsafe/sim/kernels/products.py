"""Matrix products with `out_dtype`, and depthwise convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _widening(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The kernel for (addend, if any; two factors; out_dtype). Half-precision factors are exact in float32."""

    def kernel(*arguments: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
        *addends, first, second, dtype = arguments
        if first.dtype != second.dtype:
            raise RuntimeError(f"input dtypes must be the same, but got {first.dtype} and {second.dtype}")
        widens = dtype == torch.float32 and first.dtype in (torch.float16, torch.bfloat16)
        if dtype != first.dtype and not widens:
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        if any(addend.dtype not in (dtype, first.dtype) for addend in addends):
            raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
        if out is not None and out.dtype != dtype:
            raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
        return product(*(tensor.to(dtype) for tensor in (*addends, first, second)), **scalars, out=out)

    return kernel


def _depthwise(
    tensor: Tensor,
    weight: Tensor,
    kernel_size: list[int],
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *,
    out: Tensor | None = None,
) -> Tensor:
    result = aten.convolution(tensor, weight, bias, stride, padding, dilation, False, [0], tensor.size(1))
    return result if out is None else out.resize_(result.shape).copy_(result)


KERNELS = {
    f"{name}.{overload}": _widening(getattr(torch, name))
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
} | dict.fromkeys(("_conv_depthwise2d", "_conv_depthwise2d.out", "conv_depthwise3d"), _depthwise)
