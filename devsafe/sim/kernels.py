"""The few operators whose CPU kernel is missing, or is not what a device does."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
DISPATCH_KEYS = {"cuda": "CUDA", "npu": "PrivateUse1", "mps": "MPS"}
_libraries: list[torch.library.Library] = []  # kernels last as long as their library


def install(backend: str) -> None:
    key = DISPATCH_KEYS[backend]
    kernels: dict[str, Callable[..., Any]] = {
        "record_stream": lambda tensor, stream: None,
        "_use_cudnn_ctc_loss": lambda *arguments: False,
        "_use_cudnn_ctc_loss.Tensor": lambda *arguments: False,
        "_use_miopen_ctc_loss": lambda *arguments: False,
        "_use_miopen_ctc_loss.Tensor": lambda *arguments: False,
        "fill_.Tensor": _fill,
        "native_dropout": _dropout,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
        "scaled_dot_product_attention": _attention,
    }
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about overriding
        for name, kernel in kernels.items():
            library.impl(name, kernel, key, allow_override=True)
        library.impl("scaled_dot_product_attention", _attention, f"Autograd{key}", allow_override=True)
        if backend == "npu":
            # Without this, Module.to("npu") makes new parameters, which unties shared weights.
            library.impl("_has_compatible_shallow_copy_type", _same_layout, key, allow_override=True)
            library.impl(
                "_has_compatible_shallow_copy_type", _same_layout, f"Autograd{key}", allow_override=True
            )


def _same_layout(tensor: Tensor, other: Tensor) -> bool:
    return tensor.layout == other.layout and tensor.is_meta == other.is_meta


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


def _attention(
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
    """Choose between the fused and the plain kernel as the CPU does."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    choice = torch._fused_sdp_choice(*arguments, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    fused = choice == torch._C._SDPBackend.FLASH_ATTENTION.value
    if fused and not (attn_mask is not None and attn_mask.requires_grad):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    admit, forget, candidate, emit = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, forget, candidate, emit], 1)


def _lstm_cell_backward(
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    saved: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, forget, candidate, emit = saved.chunk(4, 1)
    d_hidden = torch.zeros_like(cell) if d_hidden is None else d_hidden
    d_cell = _biased(aten.tanh_backward(d_hidden * emit, new_cell.tanh()), d_cell)
    parts = [
        aten.sigmoid_backward(d_cell * candidate, admit),
        aten.sigmoid_backward(d_cell * cell, forget),
        aten.tanh_backward(d_cell * admit, candidate),
        aten.sigmoid_backward(d_hidden * new_cell.tanh(), emit),
    ]
    d_gates = torch.cat(parts, 1)
    return d_gates, d_cell * forget, d_gates.sum(0) if has_bias else None


def _gru_cell(
    inputs: Tensor,
    hidden: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(inputs, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (state - new), torch.cat([reset, keep, new, state, hidden_new], 1)


def _gru_cell_backward(d_state: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, state, hidden_new = saved.chunk(5, 1)
    d_keep = aten.sigmoid_backward(d_state * (state - new), keep)
    d_new = aten.tanh_backward(d_state * (1 - keep), new)
    d_reset = aten.sigmoid_backward(d_new * hidden_new, reset)
    d_inputs, d_hidden = (
        torch.cat([d_reset, d_keep, d_new], 1),
        torch.cat([d_reset, d_keep, d_new * reset], 1),
    )
    d_biases = (d_inputs.sum(0), d_hidden.sum(0)) if has_bias else (None, None)
    return d_inputs, d_hidden, d_state * keep, *d_biases
