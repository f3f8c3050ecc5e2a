"""The steps of SyncBatchNorm, and the backward of the fused RMS norm. Statistics are float32 or wider."""

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return _wide(values).view(-1, *[1] * (like.dim() - 2))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _stats(tensor: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(tensor), _other_dims(tensor), correction=0)
    return mean, (variance + eps).rsqrt()


def _normalize(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    result = (tensor - _per_channel(mean, tensor)) * _per_channel(invstd, tensor)
    if weight is not None:
        result *= _per_channel(weight, tensor)
    if bias is not None:
        result += _per_channel(bias, tensor)
    return result.to(tensor.dtype) if out is None else out.resize_(result.shape).copy_(result)


def _gather_stats(
    tensor: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """Merge one row of statistics per rank, and update the running ones."""
    if isinstance(counts, int):
        counts = means.new_full((len(means),), counts)
    counts = _wide(counts)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
    if running_variance is not None:
        running_variance.copy_((1 - momentum) * running_variance + momentum * squares / (total - 1))
    return mean, (squares / total + eps).rsqrt()


def _backward_reduce(
    gradient: Tensor,
    tensor: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    dims = _other_dims(tensor)
    total = _wide(gradient).sum(dims)
    centred = (gradient * (tensor - _per_channel(mean, tensor))).sum(dims)
    dtype = total.dtype if weight is None else weight.dtype
    return (
        total if for_input else None,
        centred if for_input else None,
        (centred * invstd).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


def _backward_elementwise(
    gradient: Tensor,
    tensor: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    along = (tensor - _per_channel(mean, tensor)) * _per_channel(invstd.square() * centred / count, tensor)
    scale = invstd if weight is None else invstd * weight
    return ((gradient - _per_channel(total / count, tensor) - along) * _per_channel(scale, tensor)).to(
        tensor.dtype
    )


def _rms_backward(
    gradient: Tensor,
    tensor: Tensor,
    shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    dims = list(range(-len(shape), 0))
    rstd = rstd.view([*tensor.shape[: -len(shape)], *[1] * len(shape)])
    normalized = _wide(tensor) * rstd
    d_tensor = d_weight = None
    if wanted[0]:
        scaled = _wide(gradient) if weight is None else _wide(gradient) * weight
        along = normalized * (scaled * normalized).mean(dims, keepdim=True)
        d_tensor = ((scaled - along) * rstd).to(tensor.dtype)
    if wanted[1] and weight is not None:
        d_weight = (gradient * normalized).sum_to_size(shape).to(weight.dtype)
    return d_tensor, d_weight


KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_elemt.out": _normalize,
    "batch_norm_gather_stats": _gather_stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elementwise,
    "_fused_rms_norm_backward": _rms_backward,
}
