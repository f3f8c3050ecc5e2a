"""`scaled_dot_product_attention` picks a GPU's operators, which DTensor, context parallelism and FLOP counts know."""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as settings

from devsafe.sim.kernels.attention import host_fuses

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _check(query, key, value, attn_mask)
    kernel = _card_kernel(query, key, attn_mask, is_causal)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    # Whatever the CPU would not fuse is not fused here, so that the values are the CPU's.
    fused = kernel != "math" and not dropout_p and host_fuses(query, key, value, attn_mask)
    if attn_mask is not None and attn_mask.requires_grad:
        fused = False
    if fused and query.size(1) != key.size(1):
        # Our efficient kernel takes grouped heads. A GPU's does not, and tracing and sharding assume as much.
        fused = enable_gqa and (kernel == "flash" or type(query) is Tensor)

    if not fused:
        plain = aten._scaled_dot_product_attention_math
        return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[
            0
        ]
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    # Under vmap a tensor does not show that it needs a gradient, so the sums are kept whenever it might.
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, torch.is_grad_enabled(), 0.0, is_causal, scale=scale
    )[0]


def _card_kernel(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> str:
    """The first kernel that is enabled and fits. The efficient one stands in for cuDNN's."""
    if _flash_fits(query, key, mask, causal):
        return "flash"
    if _efficient_fits(query) or (query.dtype in _HALVES and settings.cudnn_sdp_enabled()):
        return "efficient"
    if query.is_cuda and not settings.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return "math"


def _flash_fits(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> bool:
    if causal and not query.is_nested and query.size(-2) != key.size(-2):
        return False
    return query.dtype in _HALVES and mask is None and settings.flash_sdp_enabled()


def _efficient_fits(query: Tensor) -> bool:
    return query.dtype in (*_HALVES, torch.float32) and settings.mem_efficient_sdp_enabled()


def can_use_flash(call: Any, debug: bool = False) -> bool:
    """Callers of this and the next go on to call the kernel by name, and ours have no dropout."""
    if not _is_on_card_by_heads(call) or call.dropout or call.query.size(3) != call.value.size(3):
        return False
    return _flash_fits(call.query, call.key, call.attn_mask, call.is_causal)


def can_use_efficient(call: Any, debug: bool = False) -> bool:
    if not _is_on_card_by_heads(call) or call.dropout or call.query.size(1) != call.key.size(1):
        return False
    return _efficient_fits(call.query)


def _is_on_card_by_heads(call: Any) -> bool:
    return all(x.is_cuda and x.dim() == 4 for x in (call.query, call.key, call.value))


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got "
            f"query.dtype: {query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"attn_mask.dtype: {mask.dtype} and query.dtype: {query.dtype} instead."
        )
