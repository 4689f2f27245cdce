"""BatchNorm in training mode with the whole batch's statistics: one all-reduce, and one in backward."""

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.whole_batch.exchange import Exchange, Sizes


def synchronised_batch_norm(
    sizes: Sizes,
    exchange: Exchange,
    local: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """After `sizes` and `exchange`, it takes the arguments of `functional.batch_norm`."""
    x = local.to(torch.promote_types(local.dtype, torch.float32))
    own = torch.stack(torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
    # Means and variances are combined, since sums of squares would cancel where the mean is large.
    padded = functional.pad(own[None], (0, 0, 0, 0, exchange.part, len(sizes) - 1 - exchange.part))
    variances, means = exchange.reduce(padded, like=x).unbind(1)
    shares = torch.tensor(sizes, dtype=x.dtype).to(x.device, non_blocking=True)[:, None] / sum(sizes)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        count = sum(sizes) * x[0, 0].numel()
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    factors = torch.stack([mean, scale, torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)])
    mean, scale, shift = exchange.broadcast(factors).view(3, -1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift, x - mean, scale).to(local.dtype)
