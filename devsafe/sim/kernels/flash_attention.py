"""The flash attention kernels."""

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


def _flash_parts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    causal: bool,
    options: dict[str, Any],
) -> Iterator[tuple[Attention, Any, Any]]:
    """Each packed sequence, or the whole of a dense batch, with its rows in the query and in the key."""
    if any(options.get(name) is not None for name in ("seqused_k", "alibi_slopes", "block_table")):
        refuse()
    _require_half(query)
    for rows, columns in zip(sequences(starts_q), sequences(starts_k), strict=True):
        parts = [x.transpose(-3, -2) for x in (query[rows], key[columns], value[columns])]
        attention = Attention(parts[0], parts[1], parts[2], options.get("scale"), None)
        right = 0 if causal else options.get("window_size_right")
        attention.limit(options.get("window_size_left"), right, offset=parts[1].size(-2) - parts[0].size(-2))
        yield attention, rows, columns


def _require_half(query: Tensor) -> None:
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    longest_q: int,
    longest_k: int,
    dropout_p: float,
    causal: bool,
    debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    """On (batch, length, heads, width), or on packed sequences of (length, heads, width)."""
    if dropout_p or debug_mask:
        refuse()
    output = torch.zeros_like(query)
    logsumexp = query.new_zeros(query.transpose(-3, -2).shape[:-1], dtype=torch.float32)
    for attention, rows, _ in _flash_parts(query, key, value, starts_q, starts_k, causal, options):
        result, logsumexp[..., rows] = attention.forward()
        output[rows] = result.transpose(-3, -2)
    return output, logsumexp, *_unused_results(query)


def _unused_results(query: Tensor) -> tuple[Tensor, ...]:
    """Dropout's state and the debug mask."""
    state = query.new_zeros(2, dtype=torch.uint64)
    return state, state.new_zeros(()), query.new_empty(0)


def _flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    longest_q: int,
    longest_k: int,
    dropout_p: float,
    causal: bool,
    *random_state: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    if dropout_p:
        refuse()
    d_query, d_key, d_value = (torch.zeros_like(x) for x in (query, key, value))
    for attention, rows, columns in _flash_parts(query, key, value, starts_q, starts_k, causal, options):
        parts = attention.backward(
            gradient[rows].transpose(-3, -2), output[rows].transpose(-3, -2), logsumexp[..., rows]
        )
        d_query[rows], d_key[columns], d_value[columns] = (x.transpose(-3, -2) for x in parts[:3])
    return d_query, d_key, d_value


def _host_flashes(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, causal: bool) -> bool:
    """A causal mask starts at the top left on the CPU, and at the bottom right in the flash kernel."""
    _require_half(query)
    if dropout_p or (causal and query.size(2) != key.size(2)):
        return False
    return host_fuses(query, key, value, None)


def _flash_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    causal: bool = False,
    debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    lengths = query.size(2), key.size(2)
    if _host_flashes(query, key, value, dropout_p, causal) and not debug_mask:
        output, logsumexp = host_forward(query, key, value, 0.0, causal, scale=scale)
    else:
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        output, logsumexp, *_ = _flash_forward(
            query, key, value, None, None, *lengths, dropout_p, causal, debug_mask, scale=scale
        )
        output = output.transpose(1, 2)
    return output, logsumexp.contiguous(), None, None, *lengths, *_unused_results(query)


def _flash_by_heads_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    (query, key, value), (dropout_p, causal) = arguments[1:4], arguments[10:12]
    if _host_flashes(query, key, value, dropout_p, causal):
        gradients = host_backward(*arguments[:6], 0.0, causal, scale=scale)
        # A traced graph counts on each gradient having its input's strides.
        return tuple(
            torch.empty_like(x).copy_(d) for x, d in zip((query, key, value), gradients, strict=True)
        )
    tensors = [x.transpose(1, 2) for x in arguments[:5]]
    return tuple(x.transpose(1, 2) for x in _flash_backward(*tensors, *arguments[5:], scale=scale))


KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_flash_attention": _flash_by_heads,
    "_scaled_dot_product_flash_attention_backward": _flash_by_heads_backward,
}
