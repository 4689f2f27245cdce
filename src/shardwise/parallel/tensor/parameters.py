"""Giving the glue the whole of a parameter that `tp` has split, as for a penalty on weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.distributed.groups import Group
from shardwise.model.tensor_parallel_plan import Division, TensorParallelPlan
from shardwise.parallel.tensor.collectives import reduce_from_tp


def whole_parameters(
    model: nn.Module, tp_plan: TensorParallelPlan, group: Group
) -> dict[int, Callable[[], Tensor]]:
    """By a parameter's id: makes one device's tensor, whose gradient goes to this rank's part."""
    if group.size == 1:
        return {}
    makers: dict[int, Callable[[], Tensor]] = {}
    for name, (dim, division) in tp_plan.divisions.items():
        shard = model.get_parameter(name)
        makers[id(shard)] = partial(_gathered, shard, dim, division, group)
    for parameter in map(model.get_parameter, tp_plan.partial_parameters):
        makers[id(parameter)] = partial(_counted_once, parameter, group)
    return makers


def _gathered(shard: Tensor, dim: int, division: Division, group: Group) -> Tensor:
    spans = division.ranges(group.size, group.rank)
    positions = torch.cat([torch.arange(*span, device=shard.device) for span in spans])
    whole = shard.new_zeros(*shard.shape[:dim], sum(division.sections), *shard.shape[dim:][1:])
    return reduce_from_tp(whole.index_copy(dim, positions, shard), group)


def _counted_once(parameter: Tensor, group: Group) -> Tensor:
    """Its gradient is summed over the ranks, and here each of them finds all of it."""
    return parameter.view_as(parameter) if group.rank == 0 else parameter.detach()
