"""The fused LSTM and GRU cells."""

import torch
from torch import Tensor

aten = torch.ops.aten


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


KERNELS = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
