"""Laying weights that are treated alike end to end, so that one collective serves them all."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.model.outline import TensorSpec
from shardwise.model.precision import PrecisionPolicy
from shardwise.model.splits import Splits
from shardwise.model.workload import Workload
from shardwise.runtime.team import Team
from shardwise.spec.piece import Piece
from shardwise.spec.structure import Structure, Weight

_ALIGNMENT_BYTES = 64
"""Matrix kernels take a slower path for weights that are not aligned."""


class Kind(NamedTuple):
    dtype: torch.dtype
    """The master type, in which the weights are stored and updated, and their gradients summed."""
    compute_dtype: torch.dtype
    """What forward is given, and so what `fsdp` gathers."""
    trainable: bool
    stages: tuple[int, ...]
    role: Literal["whole", "divided", "partial"]
    """Under `tp`. A partial weight is whole, but each rank computes only a part of its gradient."""
    calls: tuple[int, ...]
    """Under `fsdp`, the calls of one unit for which the weights are gathered. With none, for a whole step."""


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    number: int
    """Its place among the model's weights."""
    weight: nn.Parameter
    piece: Piece
    """The part that this rank computes with."""
    strides: tuple[int, ...]
    items: range
    """Where it lies in the bucket."""

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.items.start : self.items.stop].as_strided(self.piece.shape, self.strides)

    def within(self, items: range, flat: Tensor) -> tuple[Piece, Tensor] | None:
        """Its part of `flat`, which stores `items` of the bucket."""
        start, stop = max(self.items.start, items.start), min(self.items.stop, items.stop)
        if start >= stop:
            return None
        piece = replace(self.piece, span=(start - self.items.start, stop - self.items.start))
        return piece, flat[start - items.start : stop - items.start]


class Bucket:
    def __init__(self, kind: Kind, members: list[Member], team: Team) -> None:
        layout, place = team.layout, team.place
        self.kind = kind
        self.members = members
        self.positions = frozenset(stage % layout.pp for stage in kind.stages)
        self.is_here = not team.is_idle and place.pp in self.positions
        self.leads = place.pp == min(self.positions) and (kind.role == "divided" or place.tp == 0)
        """Among the pipeline and tensor ranks that hold the same elements, this one answers for them."""
        self.is_sharded = layout.fsdp > 1
        self.divides_update = _divides_update(kind, team)
        self.length = _round_up(members[-1].items.stop, layout.replicas * _alignment(kind))
        self.stored = _chunk(range(self.length), layout.fsdp, place.fsdp)
        self.dp_chunk = _chunk(self.stored, layout.dp, place.dp)
        """The part of `stored` that this rank updates under `zero`, and always takes the norm of."""
        self.updated = self.dp_chunk if self.divides_update else self.stored

    def updated_part(self, member: Member, flat: Tensor) -> tuple[Piece, Tensor] | None:
        """A member's part of `flat`, which stores `updated`. It keeps its shape where that is all of it."""
        if self.is_sharded or self.divides_update:
            return member.within(self.updated, flat)
        return member.piece, member.view(flat)


def make_buckets(workload: Workload, structure: Structure, splits: Splits, team: Team) -> list[Bucket]:
    """The buckets of every pipeline position, in the order in which backward completes them."""
    parameters = workload.weights
    numbers = {name: number for number, name in enumerate(parameters)}
    first_use = {weight.name: min(weight.segments, default=-1) for weight in structure.weights}
    names_by_kind: dict[Kind, list[str]] = defaultdict(list)
    for weight in sorted(structure.weights, key=lambda weight: first_use[weight.name])[::-1]:
        kind = _kind(weight, parameters[weight.name], workload.policy, splits, team)
        names_by_kind[kind].append(weight.name)

    def member(name: str, kind: Kind, start: int) -> Member:
        weight = parameters[name]
        piece = splits.piece(name, tuple(weight.shape), team.layout.tp, team.place.tp)
        keeps_strides = piece.ranges is None and team.layout.fsdp == 1 and not _divides_update(kind, team)
        strides = TensorSpec.of(weight if keeps_strides else torch.empty(piece.shape, device="meta")).strides
        return Member(name, numbers[name], weight, piece, strides, range(start, start + prod(piece.shape)))

    def fill(kind: Kind, names: list[str]) -> Iterator[Bucket]:
        members: list[Member] = []
        for name in names:
            start = _round_up(members[-1].items.stop, _alignment(kind)) if members else 0
            if members and not kind.calls and start * kind.dtype.itemsize >= team.plan.bucket_bytes:
                yield Bucket(kind, members, team)
                members, start = [], 0
            members.append(member(name, kind, start))
        yield Bucket(kind, members, team)

    buckets = (bucket for kind, names in names_by_kind.items() for bucket in fill(kind, names))
    return sorted(buckets, key=lambda bucket: -first_use[bucket.members[-1].name])


def _kind(weight: Weight, parameter: Tensor, policy: PrecisionPolicy, splits: Splits, team: Team) -> Kind:
    stages = tuple(
        number
        for number, stage in enumerate(team.plan.stages)
        if not weight.segments or any(stage.start <= segment < stage.stop for segment in weight.segments)
    )
    role: Literal["whole", "divided", "partial"] = "whole"
    if team.layout.tp > 1 and weight.name in splits.divisions:
        role = "divided"
    elif team.layout.tp > 1 and weight.name in splits.partial_weights:
        role = "partial"
    compute_dtype = policy.compute_dtype(parameter)
    calls: tuple[int, ...] = ()
    if team.layout.fsdp > 1:
        compute_dtype = policy.half_dtype if weight.autocast_only and policy.half_dtype else compute_dtype
        calls = weight.segments if weight.unit is not None else ()
    return Kind(policy.master_dtype(parameter), compute_dtype, weight.trainable, stages, role, calls)


def _divides_update(kind: Kind, team: Team) -> bool:
    return kind.trainable and team.layout.zero == 1 and team.layout.dp > 1


def _alignment(kind: Kind) -> int:
    return _ALIGNMENT_BYTES // kind.compute_dtype.itemsize


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _chunk(items: range, parts: int, index: int) -> range:
    size = len(items) // parts
    return items[index * size : (index + 1) * size]
