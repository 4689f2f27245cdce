"""CUDA's flash, memory-efficient and cuDNN attention operators, all by the plain formula in fp32."""

import torch

from simgpu.operators import register_fused


def register():
    for name, forward, backward in (
        ("flash", _flash, _flash_backward),
        ("efficient", _efficient, _efficient_backward),
        ("cudnn", _cudnn, _cudnn_backward),
    ):
        register_fused(f"_scaled_dot_product_{name}_attention", forward)
        register_fused(f"_scaled_dot_product_{name}_attention_backward", backward)


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    out, logsumexp, seed, offset = _forward(q, k, v, None, dropout_p, is_causal, scale)
    return out, logsumexp, None, None, q.size(2), k.size(2), seed, offset, q.new_empty(0)


def _flash_backward(grad, q, k, v, *saved, scale=None):
    *_, dropout_p, is_causal, seed, offset = saved
    *grads, _ = _backward(grad, q, k, v, None, dropout_p, is_causal, scale, seed, offset)
    return _with_strides_of((q, k, v), grads)


def _efficient(q, k, v, bias, compute_logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    return _forward(q, k, v, bias, dropout_p, is_causal, scale)


def _efficient_backward(
    grad, q, k, v, bias, out, logsumexp, seed, offset, dropout_p, is_wanted, is_causal=False, *, scale=None
):
    *grads, grad_bias = _backward(grad, q, k, v, bias, dropout_p, is_causal, scale, seed, offset)
    return *map(_sequence_major, grads), grad_bias if is_wanted[3] else None


def _cudnn(
    q, k, v, bias, compute_logsumexp, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None
):
    out, logsumexp, seed, offset = _forward(q, k, v, bias, dropout_p, is_causal, scale)
    return out, logsumexp[..., None], None, None, q.size(2), k.size(2), seed, offset, None


def _cudnn_backward(grad, q, k, v, out, logsumexp, seed, offset, bias, *saved, scale=None):
    *_, dropout_p, is_causal = saved
    *grads, _ = _backward(grad, q, k, v, bias, dropout_p, is_causal, scale, seed, offset)
    return _with_strides_of((q, k, v), grads)


def _forward(q, k, v, bias, dropout_p, is_causal, scale):
    """The output, the scores' logsumexp, and the seed and offset that give the dropout mask again."""
    generator = torch.cuda.default_generators[q.device.index]
    seed = torch.tensor(generator.initial_seed() % 2**63, device="cpu")
    offset = torch.tensor(generator.get_offset(), device="cpu")
    if dropout_p:
        generator.set_offset(generator.get_offset() + 4)
    scores = _scores(q, k, bias, is_causal, scale)
    weights = torch._safe_softmax(scores, -1)
    out = (weights * _dropout_factors(weights, dropout_p, seed, offset)) @ _for_each_query_head(v, q)
    return _sequence_major(out.to(q.dtype)), scores.logsumexp(-1), seed, offset


def _backward(grad, q, k, v, bias, dropout_p, is_causal, scale, seed, offset):
    """The gradients of the queries, keys, values and scores."""
    grad, weights = grad.float(), torch._safe_softmax(_scores(q, k, bias, is_causal, scale), -1)
    factors = _dropout_factors(weights, dropout_p, seed, offset)
    grad_weights = grad @ _for_each_query_head(v, q).mT * factors
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    grad_q = grad_scores @ _for_each_query_head(k, q) * _scale(q, scale)
    grad_k, grad_v = (
        each.unflatten(1, (k.size(1), -1)).sum(2)  # Over the query heads that share a key/value head.
        for each in (grad_scores.mT @ q.float() * _scale(q, scale), (weights * factors).mT @ grad)
    )
    return [each.to(q.dtype) for each in (grad_q, grad_k, grad_v, grad_scores)]


def _scores(q, k, bias, is_causal, scale):
    scores = q.float() @ _for_each_query_head(k, q).mT * _scale(q, scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(is_future, -torch.inf)
    return scores


def _scale(q, scale):
    return q.size(-1) ** -0.5 if scale is None else scale


def _for_each_query_head(keys_or_values, q):
    return keys_or_values.float().repeat_interleave(q.size(1) // keys_or_values.size(1), 1)


def _dropout_factors(weights, dropout_p, seed, offset):
    if not dropout_p:
        return 1.0
    generator = torch.Generator(weights.device)
    generator.manual_seed(int(seed)).set_offset(int(offset))
    return torch.empty_like(weights).bernoulli_(1 - dropout_p, generator=generator) / (1 - dropout_p)


# The compiler counts on CUDA's strides, which these two give.
def _sequence_major(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _with_strides_of(inputs, grads):
    return tuple(torch.empty_like(each).copy_(grad) for each, grad in zip(inputs, grads, strict=True))
