"""Operators that only CUDA has, or that do more there than on the CPU. Attention has its own file."""

from functools import partial

import torch

from simgpu.operators import register_fused

aten = torch.ops.aten


def register():
    register_fused("native_dropout", _dropout)
    register_fused("record_stream", lambda tensor, stream: None)
    register_fused("histc", _histc)
    register_fused("_chunk_cat.out", _chunk_cat)
    register_fused("_thnn_fused_lstm_cell", _lstm_cell)
    register_fused("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward)
    for name in ("_softmax", "_log_softmax"):
        register_fused(name, partial(_softmax, getattr(aten, name).out))
        backward = f"{name}_backward_data"
        register_fused(backward, partial(_softmax_backward, getattr(aten, backward).out))


def _dropout(x, p, train):
    """It has no generator argument, so the CPU's kernel would draw from the CPU's."""
    p = 0.0 if train is False else p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _histc(x, bins=100, min=0, max=0):
    """CUDA counts integers, and the CPU does not. transformers' experts rely on that."""
    return torch.histc(x.float(), bins, min, max, out=x.new_empty(bins, dtype=torch.float)).to(x.dtype)


def _chunk_cat(tensors, dim, num_chunks, *, out):
    """FSDP2 packs gradients with this. On CUDA it pads, joins and casts in one pass."""
    chunked = aten._chunk_cat(tensors, dim, num_chunks)
    return out.resize_(chunked.shape).copy_(chunked)


def _softmax(kernel, x, dim, half_to_float):
    """fp16 autocast asks for `half_to_float`, which the CPU refuses."""
    x = x.float() if half_to_float else x
    return kernel(x, dim, False, out=x.new_empty(x.shape))


def _softmax_backward(kernel, grad, output, dim, input_dtype):
    out_name = kernel._schema.arguments[-1].name
    return kernel(grad, output, dim, grad.dtype, **{out_name: grad.new_empty(grad.shape)}).to(input_dtype)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """What `nn.LSTM` runs on a GPU without cuDNN. The third result holds the gates, for the backward pass."""
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    next_cell = forget * cell + admit * candidate
    return emit * next_cell.tanh(), next_cell, torch.cat([admit, forget, candidate, emit], 1)


def _lstm_cell_backward(grad_hidden, grad_next_cell, cell, next_cell, gates, has_bias):
    admit, forget, candidate, emit = gates.chunk(4, 1)
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    grad = grad_hidden * emit * (1 - next_cell.tanh().square())
    if grad_next_cell is not None:
        grad = grad + grad_next_cell
    by_gate = [
        grad * candidate * admit * (1 - admit),
        grad * cell * forget * (1 - forget),
        grad * admit * (1 - candidate.square()),
        grad_hidden * next_cell.tanh() * emit * (1 - emit),
    ]
    grad_gates = torch.cat(by_gate, 1)
    return grad_gates, grad * forget, grad_gates.sum(0) if has_bias else None
