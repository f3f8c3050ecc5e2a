"""The memory-efficient attention kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from devsafe.sim.kernels.attention import (
    Attention,
    host_backward,
    host_forward,
    host_fuses,
    refuse,
    sequences,
)

_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # where a causal mask starts


def _efficient_call(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float | None
) -> Attention:
    attention = Attention(query, key, value, scale, bias)
    if causal:
        attention.limit(None, 0, offset=0)
    return attention


def _is_metal() -> bool:
    return torch.accelerator.current_accelerator() == torch.device("mps")


def _in_kernels_layout(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_metal():
        return tensor.to(dtype).contiguous()
    return tensor.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    with_logsumexp: bool,
    dropout_p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout_p:
        refuse()
    if host_fuses(query, key, value, bias):
        output, logsumexp = host_forward(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    else:
        output, logsumexp = _efficient_call(query, key, value, bias, causal, scale).forward()
    if with_logsumexp:
        padding = 0 if _is_metal() else -query.size(2) % 32
        logsumexp = torch.nn.functional.pad(logsumexp, (0, padding), value=torch.inf).contiguous()
    else:
        logsumexp = logsumexp[..., :0]
    return _in_kernels_layout(output, query.dtype), logsumexp, *_unused_seed_and_offset()


def _unused_seed_and_offset() -> list[Tensor]:
    return [torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2)]


def _efficient_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if dropout_p:
        refuse()
    logsumexp, for_bias = logsumexp[..., : query.size(2)], wanted[3] and bias is not None
    if host_fuses(query, key, value, bias) and not for_bias:
        gradients = host_backward(
            gradient, query, key, value, output, logsumexp, 0.0, causal, attn_mask=bias, scale=scale
        )
    else:
        attention = _efficient_call(query, key, value, bias, causal, scale)
        gradients = attention.backward(gradient, output, logsumexp)
    d_bias = gradients[3].to(query.dtype) if for_bias else None
    return *(_in_kernels_layout(x, query.dtype) for x in gradients[:3]), d_bias


def _parts(
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    mask_type: int,
    options: dict[str, Any],
) -> Iterator[tuple[Attention, slice, slice, Any]]:
    """Each packed sequence, or a whole dense batch, with its rows in the query, the key and logsumexp."""
    if options.get("seqlen_k") is not None or options.get("shared_storage_dqdkdv"):
        refuse()
    query, key, value = (x.transpose(1, 2) for x in inputs)
    for number, (rows, columns) in enumerate(zip(sequences(starts_q), sequences(starts_k), strict=True)):
        attention = Attention(
            query[:, :, rows], key[:, :, columns], value[:, :, columns], options.get("scale"), bias
        )
        length, keys = attention.scores.shape[-2:]
        if mask_type in (_TOP_LEFT, _BOTTOM_RIGHT):
            left = (options.get("window_size") or 0) - 1
            attention.limit(left, 0, offset=keys - length if mask_type == _BOTTOM_RIGHT else 0)
        batch = slice(None) if starts_q is None else slice(number, number + 1)
        yield attention, rows, columns, (batch, slice(None), slice(length))


def _by_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    longest_q: int | None,
    longest_k: int | None,
    dropout_p: float,
    mask_type: int,
    with_logsumexp: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """On (batch, length, heads, width). Packed sequences are one batch entry."""
    if dropout_p:
        refuse()
    count = query.size(0) if starts_q is None else len(starts_q) - 1
    if starts_q is None or longest_q is None or longest_k is None:
        longest_q, longest_k = query.size(1), key.size(1)
    output = query.new_zeros(*query.shape[:3], value.size(3))
    logsumexp = query.new_zeros(count, query.size(2), longest_q + -longest_q % 32, dtype=torch.float32)
    for attention, rows, _, sums in _parts((query, key, value), bias, starts_q, starts_k, mask_type, options):
        result, logsumexp[sums] = attention.forward()
        output[:, rows] = result.transpose(1, 2)
    if not with_logsumexp:
        logsumexp = logsumexp[..., :0]
    return output, logsumexp, *_unused_seed_and_offset(), longest_q, longest_k


def _by_rows_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    longest_q: int,
    longest_k: int,
    logsumexp: Tensor,
    dropout_p: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    for_bias: bool,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if dropout_p:
        refuse()
    inputs, d_bias = (query, key, value), None
    d_query, d_key, d_value = (x.new_zeros(x.shape) for x in inputs)
    for attention, rows, columns, sums in _parts(inputs, bias, starts_q, starts_k, mask_type, options):
        *parts, d_scores = attention.backward(
            gradient[:, rows].transpose(1, 2), output[:, rows].transpose(1, 2), logsumexp[sums]
        )
        d_query[:, rows], d_key[:, columns], d_value[:, columns] = (x.transpose(1, 2) for x in parts)
        if for_bias:
            d_bias = d_scores.to(query.dtype)
    return d_query, d_key, d_value, d_bias


KERNELS = {
    "_efficient_attention_forward": _by_rows,
    "_efficient_attention_backward": _by_rows_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
