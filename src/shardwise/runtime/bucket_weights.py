"""How one bucket's weights are stored on a rank: each by itself, or in a flat tensor that divides."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from shardwise.comm.groups import Work
from shardwise.model.held import Held
from shardwise.model.placeholders import placeholder
from shardwise.model.precision import PrecisionPolicy
from shardwise.runtime.buckets import Bucket, Member
from shardwise.runtime.team import Team
from shardwise.spec.piece import Piece
from shardwise.torch_private import forget_gradient_accumulator

Read = Callable[[Piece], Tensor]


class SeparateWeights:
    """Each weight keeps a tensor of its own, and the optimizer updates it there."""

    def __init__(self, bucket: Bucket, team: Team) -> None:
        self.bucket = bucket
        self._team = team
        self._primary = bucket.leads and team.place.dp == 0
        members = bucket.members if bucket.kind.trainable else []
        self.optimized = {each: Held(each.name, each.piece, each.weight, self._primary) for each in members}

    def fill(self, member: Member, read: Read) -> None:
        values = read(member.piece).to(self._team.device, self.bucket.kind.dtype)
        if values.stride() != member.strides:
            values = values.new_empty_strided(values.shape, member.strides).copy_(values)
        member.weight.data = values

    def held(self) -> list[Held]:
        return [Held(each.name, each.piece, each.weight.data, self._primary) for each in self.bucket.members]

    def publish(self) -> Work:
        return Work()


class FlatWeights:
    """The weights are views of one tensor, and the optimizer updates runs of it that ignore their shapes."""

    def __init__(self, bucket: Bucket, team: Team, dtype: torch.dtype) -> None:
        self.bucket = bucket
        self._team = team
        self._primary = bucket.leads and team.place.dp == 0
        self._flat = torch.zeros(len(bucket.stored), dtype=dtype, device=team.device)
        self._updated = self._flat.narrow(0, bucket.updated.start - bucket.stored.start, len(bucket.updated))
        self._masters = self._updated.to(bucket.kind.dtype)
        primary = bucket.leads and (bucket.divides_update or team.place.dp == 0)
        self.optimized = {
            member: Held(member.name, part[0], nn.Parameter(part[1]), primary)
            for member in bucket.members
            if bucket.kind.trainable and (part := bucket.updated_part(member, self._masters))
        }
        """What the optimizer is given in place of each weight."""

    def fill(self, member: Member, read: Read) -> None:
        member.view(self._flat).copy_(read(member.piece))
        member.weight.data = member.view(self._flat)

    def held(self) -> list[Held]:
        return [Held(x.name, x.piece, x.view(self._flat), self._primary) for x in self.bucket.members]

    def publish(self) -> Work:
        """Under `zero`, gives the other replicas the part that this one has updated."""
        for member in () if self.bucket.is_sharded else self.bucket.members:
            member.weight.data = member.view(self._flat)  # cuDNN's flatten_parameters moves weights away.
        return self._team.dp.all_gather(self._flat) if self.bucket.divides_update else Work()

    def _without_elements(self, primary: bool) -> list[Held]:
        """No run of the bucket covers these, and a checkpoint must still name them."""
        empty = (each for each in self.bucket.members if not each.items)
        return [
            Held(each.name, each.piece, self._masters.new_empty(each.piece.shape), primary) for each in empty
        ]


class MasterWeights(FlatWeights):
    """The flat tensor is a rounded copy for forward. The optimizer updates masters, which `zero` divides."""

    def fill(self, member: Member, read: Read) -> None:
        values = read(member.piece)
        super().fill(member, lambda _: values)
        if held := self.optimized.get(member):
            span = held.piece.span
            held.tensor.data.copy_(values if span is None else values.flatten()[slice(*span)])

    def held(self) -> list[Held]:
        masters = [Held(x.name, x.piece, x.tensor.data, x.primary) for x in self.optimized.values()]
        return masters + (self._without_elements(self._primary) if self.bucket.divides_update else [])

    def copies(self) -> list[Held]:
        return super().held()

    def written(self) -> Tensor:
        """A script may clamp or overwrite weights in place, and by way of `.data`, which autograd misses."""
        return (self._masters.to(self._updated.dtype) != self._updated).any()

    def adopt_writes(self) -> None:
        """An element that was not changed keeps its master's low bits."""
        is_kept = self._masters.to(self._updated.dtype) == self._updated
        torch.where(is_kept, self._masters, self._updated, out=self._masters)

    def publish(self) -> Work:
        self._updated.copy_(self._masters)
        return super().publish()


class ShardedWeights(FlatWeights):
    """The flat tensor is one shard of the masters. The weights have values only while they are gathered."""

    def __init__(self, bucket: Bucket, team: Team, policy: PrecisionPolicy) -> None:
        super().__init__(bucket, team, bucket.kind.dtype)
        self._whole = self._flat.new_empty(bucket.length, dtype=bucket.kind.compute_dtype)
        self.gathered_bytes = self._whole.nbytes
        self._views = [member.view(self._whole) for member in bucket.members]
        # Between calls, a weight that is gathered for autocast in 16 bits still shows its own type.
        self._absent = [
            placeholder(each.piece.shape, policy.compute_dtype(each.weight), team.device)
            for each in bucket.members
        ]
        self._whole.untyped_storage().resize_(0)
        self._gathering: Work | None = None
        self._is_gathered = False

    def fill(self, member: Member, read: Read) -> None:
        if part := member.within(self.bucket.stored, self._flat):
            part[1].copy_(read(part[0]))
        member.weight.data = self._absent[self.bucket.members.index(member)]

    def held(self) -> list[Held]:
        parts = ((each.name, each.within(self.bucket.stored, self._flat)) for each in self.bucket.members)
        shards = [Held(name, *part, self._primary) for name, part in parts if part]
        return shards + self._without_elements(self._primary and self._team.place.fsdp == 0)

    def start_gather(self) -> None:
        """Unless the weights are gathered already, or on their way."""
        if self._gathering is None and not self._is_gathered:
            # Views that autograd saved in forward share this storage, and so come back to life with it.
            self._whole.untyped_storage().resize_(self._whole.nbytes)
            self._whole[self.bucket.stored.start : self.bucket.stored.stop].copy_(self._flat)
            self._gathering = self._team.fsdp.all_gather(self._whole)

    def finish_gather(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()
            for member, view in zip(self.bucket.members, self._views, strict=True):
                member.weight.data = view
            self._gathering, self._is_gathered = None, True

    def begin_call(self) -> None:
        """Or autograd would hold a repeated unit's whole gradient until it is back at the first call."""
        if len(self.bucket.kind.calls) > 1 and self.bucket.kind.trainable:
            for member in self.bucket.members:
                forget_gradient_accumulator(member.weight)

    def release(self) -> None:
        if self._is_gathered:
            for member, absent in zip(self.bucket.members, self._absent, strict=True):
                member.weight.data = absent
            self._whole.untyped_storage().resize_(0)
            self._is_gathered = False


BucketWeights = SeparateWeights | FlatWeights


def store(bucket: Bucket, team: Team, policy: PrecisionPolicy) -> BucketWeights:
    kind = bucket.kind
    if bucket.is_sharded:
        return ShardedWeights(bucket, team, policy)
    if kind.compute_dtype != kind.dtype:
        return MasterWeights(bucket, team, kind.compute_dtype)
    return FlatWeights(bucket, team, kind.dtype) if bucket.divides_update else SeparateWeights(bucket, team)
