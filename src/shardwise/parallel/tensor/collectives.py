"""The four ways in which a tensor passes between whole and divided work, each with its gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.distributed.groups import Group
from shardwise.model.tensor_parallel_plan import Division


def copy_to_tp(whole: Tensor, group: Group) -> Tensor:
    """A tensor that every rank holds, for divided work. Its gradient is the sum of the ranks'."""
    if not (whole.requires_grad and torch.is_grad_enabled()):
        return whole
    # Under autocast the gradient comes out of a 16-bit product, so sending 32 bits would add nothing.
    is_cast = torch.is_autocast_enabled(whole.device.type) and whole.dtype == torch.float32
    wire_dtype = torch.get_autocast_dtype(whole.device.type) if is_cast else whole.dtype
    result: Tensor = _Copy.apply(whole, wire_dtype, group)
    return result


def reduce_from_tp(partial: Tensor, group: Group) -> Tensor:
    result: Tensor = _Reduce.apply(partial, group)
    return result


def gather_from_tp(share: Tensor, division: Division, group: Group) -> Tensor:
    """The ranks' shares, joined along the last dimension. `division` has one section."""
    result: Tensor = _Gather.apply(share, division, group)
    return result


def scatter_to_tp(whole: Tensor, division: Division, group: Group) -> Tensor:
    result: Tensor = _Scatter.apply(whole, division, group)
    return result


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, wire_dtype: torch.dtype, group: Group) -> Tensor:
        ctx.wire_dtype, ctx.group = wire_dtype, group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum(gradient, ctx.wire_dtype, ctx.group).to(gradient.dtype), None, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        return _sum(partial, partial.dtype, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, division: Division, group: Group) -> Tensor:
        ctx.division, ctx.group = division, group
        return _gather(share, division, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.division.shard(gradient, ctx.group.size, ctx.group.rank), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, division: Division, group: Group) -> Tensor:
        ctx.division, ctx.group = division, group
        return division.shard(whole, group.size, group.rank)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, ctx.division, ctx.group), None, None


def _sum(partial: Tensor, dtype: torch.dtype, group: Group) -> Tensor:
    total = partial.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if torch.compiler.is_compiling():  # The compiler keeps torch's own collectives in one graph, in order.
        dist.all_reduce(total, group=group.process_group)
        # torch 2.11 loses the gradient of a Function that returns a tensor which it has written in place.
        return total.clone()
    group.all_reduce(total).wait()
    return total


def _gather(share: Tensor, division: Division, group: Group) -> Tensor:
    sizes = [division.size(group.size, index) for index in range(group.size)]
    shares = share.new_empty((group.size, *share.shape[:-1], sizes[0]))
    if torch.compiler.is_compiling():
        padded = torch.nn.functional.pad(share, (0, sizes[0] - sizes[group.rank]))
        dist.all_gather_into_tensor(shares.view(-1), padded.reshape(-1), group=group.process_group)
    else:
        shares[group.rank, ..., : sizes[group.rank]] = share
        group.all_gather(shares.view(-1)).wait()
    return torch.cat([shares[index, ..., :size] for index, size in enumerate(sizes)], dim=-1)
