"""Keeping the ranks' copies of a script alike: their random numbers, their parameters and their batches."""

import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.data.batch import fingerprint
from shardwise.data.rng_state import RNGState, rng_digest
from shardwise.data.tree import tensors_in
from shardwise.distributed.world import World
from shardwise.errors import InputError, RankError
from shardwise.whole_batch.rows import Rows

_SAMPLED = 256
_TOLERANCE = 0.03
"""Of a tensor's largest value. What a script computes on its GPU may round differently on another."""
_SEED_EARLIER = "seed every rank alike, at the top of the script"


class _View(NamedTuple):
    """What some ranks have. A field is None if they differ in it."""

    form: Hashable | None
    samples: list[Any] | None
    rng: tuple[int, ...] | None

    def merged(self, other: "_View") -> "_View":
        is_alike = self.form == other.form
        return _View(
            self.form if is_alike else None,
            _common(self.samples, other.samples) if is_alike else None,
            self.rng if self.rng == other.rng else None,
        )


def start_alike(model: nn.Module, world: World) -> None:
    """Every rank takes rank 0's RNG state, parameters and buffers."""
    take_rng_state(world)
    named = dict((*model.named_parameters(), *model.named_buffers()))
    tensors = {name: x for name, x in named.items() if not (nn.parameter.is_lazy(x) or x.is_meta)}
    found = world.all_gather_object(
        "parallelize", {k: (x.shape, x.dtype, fingerprint(x)) for k, x in tensors.items()}
    )
    for name in {key: None for each in found for key in each}:
        if len({each.get(name, ())[:2] for each in found}) > 1:
            raise InputError(
                f"The ranks differ in the shape or dtype of {name}. Build the same model on each."
            )
        if len({each[name] for each in found}) > 1:
            values = tensors[name].detach().cpu().contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), 0, group=world.control)
            tensors[name].data.copy_(values)


def take_rng_state(world: World) -> None:
    if world.size > 1:
        world.run_on_rank0("parallelize", lambda: RNGState(world.device)).restore(world.device)


def keep_rng_alike(world: World, label: str) -> None:
    """Every rank takes rank 0's RNG state, if some rank has drawn numbers of its own."""
    if world.size > 1 and len(world.all_reduce_object(label, {rng_digest(world.device)}, operator.or_)) > 1:
        take_rng_state(world)


def agreed_seed(world: World, label: str, form: Hashable, arguments: Any) -> int:
    """A seed that follows from the script's RNG state, once all ranks have shown the same arguments."""
    tensors = tensors_in(arguments)
    shapes = tuple(tuple(each.shape) for each in tensors)
    own = _View((form, shapes), _samples(tensors) if world.size > 1 else [], rng_digest(world.device))
    view = world.all_reduce_object(label, own, _View.merged)
    if view.samples is None:
        forms = world.all_gather_object(label, form)
        if len(set(forms)) > 1:
            raise RankError(
                f"The ranks call {label} in different ways: in another mode, or with other arguments or "
                "hooks. Every rank must make the same calls."
            )
        cause = f"Drop any DistributedSampler. If the data is drawn before parallelize, {_SEED_EARLIER}"
        if view.rng is None:
            cause = (
                "Their random numbers have parted since the last call, by a seed that depends on the rank, "
                "or by a draw on one rank alone. Put that inside `with torch.random.fork_rng():`"
            )
        raise InputError(
            f"The ranks passed different batches to {label}, so rows would be lost. Each must pass the same "
            f"global batch. {cause}."
        )
    if view.rng is None:  # Some rank has drawn numbers of its own, as for a log.
        take_rng_state(world)
    return (view.rng or rng_digest(world.device))[0]


def check_same_gradient(world: World, label: str, gradient: Tensor | None) -> None:
    """A hook for a call's output."""
    samples: list[Any] | None = _samples([] if gradient is None else [gradient])
    if world.all_reduce_object(f"backward through {label}", samples, _common) is None:
        raise InputError(
            f"The ranks computed different losses from the outputs of {label}: their targets differ, or a "
            f"module outside the model does. To make them equal, {_SEED_EARLIER}."
        )


def _samples(tensors: Iterable[Tensor]) -> list[Any]:
    samples = []
    for tensor in tensors:
        if not isinstance(tensor, Rows) and tensor.layout == torch.strided and not tensor.is_nested:
            flat = tensor.detach().reshape(-1)
            sample = flat[:: len(flat) // _SAMPLED | 1].cpu()
            samples.append((sample.double() if sample.is_floating_point() else sample).numpy())
    return samples


def _common(ours: list[Any] | None, theirs: list[Any] | None) -> list[Any] | None:
    if ours is None or theirs is None or [x.shape for x in ours] != [x.shape for x in theirs]:
        return None
    return ours if all(map(_is_close, ours, theirs)) else None


def _is_close(one: Any, other: Any) -> bool:
    if one.dtype.kind not in "fc":
        return np.array_equal(one, other)
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
