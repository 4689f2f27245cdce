"""Reading many scalars with one wait for the device."""

from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor

from shardwise.data.tree import map_tensors, tensors_in

T = TypeVar("T")


def scalars_on_host(tree: T, device: torch.device) -> T:
    """`tree`, with each of its one-element tensors on `device` replaced by a float64 one on the host."""
    if device.type == "cpu":
        return tree
    by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors_in(tree):
        if tensor.device.type == device.type:
            by_type[tensor.dtype].append(tensor)
    if not by_type:
        return tree
    with torch.no_grad():
        stacks = [torch.stack([each.reshape(()) for each in like]).double() for like in by_type.values()]
        values = torch.cat(stacks).cpu().unbind()
    read = dict(zip((each for like in by_type.values() for each in like), values, strict=True))
    result: T = map_tensors(lambda tensor: read.get(tensor, tensor), tree)
    return result
