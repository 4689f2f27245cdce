"""How one bucket's weights are stored on a rank: each by itself, or in a flat tensor that divides."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from shardwise._torch_compat import forget_gradient_accumulator
from shardwise.distributed.groups import Work
from shardwise.model.local_shard import LocalShard
from shardwise.model.placeholders import placeholder
from shardwise.model.precision import PrecisionPolicy
from shardwise.parallel.buckets import Bucket, ParamInfo
from shardwise.parallel.context import ParallelContext
from shardwise.spec.shard import ShardSpec

Read = Callable[[ShardSpec], Tensor]


class SeparateStorage:
    """Each weight keeps a tensor of its own, and the optimizer updates it there."""

    def __init__(self, bucket: Bucket, context: ParallelContext) -> None:
        self.bucket = bucket
        self._context = context
        self._primary = bucket.leads and context.coordinate.dp == 0
        infos = bucket.infos if bucket.kind.trainable else []
        self.optimized = {
            each: LocalShard(each.name, each.spec, each.parameter, self._primary) for each in infos
        }

    def fill(self, info: ParamInfo, read: Read) -> None:
        values = read(info.spec).to(self._context.device, self.bucket.kind.dtype)
        if values.stride() != info.strides:
            values = values.new_empty_strided(values.shape, info.strides).copy_(values)
        info.parameter.data = values

    def shards(self) -> list[LocalShard]:
        return [
            LocalShard(each.name, each.spec, each.parameter.data, self._primary) for each in self.bucket.infos
        ]

    def publish(self) -> Work:
        return Work()


class FlatStorage:
    """The weights are views of one tensor, and the optimizer updates runs of it that ignore their shapes."""

    def __init__(self, bucket: Bucket, context: ParallelContext, dtype: torch.dtype) -> None:
        self.bucket = bucket
        self._context = context
        self._primary = bucket.leads and context.coordinate.dp == 0
        self._flat = torch.zeros(len(bucket.stored), dtype=dtype, device=context.device)
        self._updated = self._flat.narrow(0, bucket.updated.start - bucket.stored.start, len(bucket.updated))
        self._masters = self._updated.to(bucket.kind.dtype)
        primary = bucket.leads and (bucket.divides_update or context.coordinate.dp == 0)
        self.optimized = {
            info: LocalShard(info.name, part[0], nn.Parameter(part[1]), primary)
            for info in bucket.infos
            if bucket.kind.trainable and (part := bucket.updated_part(info, self._masters))
        }
        """What the optimizer is given in place of each weight."""

    def fill(self, info: ParamInfo, read: Read) -> None:
        info.view(self._flat).copy_(read(info.spec))
        info.parameter.data = info.view(self._flat)

    def shards(self) -> list[LocalShard]:
        return [LocalShard(x.name, x.spec, x.view(self._flat), self._primary) for x in self.bucket.infos]

    def publish(self) -> Work:
        """Under `zero`, gives the other replicas the part that this one has updated."""
        for info in () if self.bucket.is_sharded else self.bucket.infos:
            info.parameter.data = info.view(self._flat)  # cuDNN's flatten_parameters moves weights away.
        return self._context.dp.all_gather(self._flat) if self.bucket.divides_update else Work()

    def _without_elements(self, primary: bool) -> list[LocalShard]:
        """No run of the bucket covers these, and a checkpoint must still name them."""
        empty = (each for each in self.bucket.infos if not each.items)
        return [
            LocalShard(each.name, each.spec, self._masters.new_empty(each.spec.shape), primary)
            for each in empty
        ]


class MasterStorage(FlatStorage):
    """The flat tensor is a rounded copy for forward. The optimizer updates masters, which `zero` divides."""

    def fill(self, info: ParamInfo, read: Read) -> None:
        values = read(info.spec)
        super().fill(info, lambda _: values)
        if shard := self.optimized.get(info):
            span = shard.spec.span
            shard.tensor.data.copy_(values if span is None else values.flatten()[slice(*span)])

    def shards(self) -> list[LocalShard]:
        masters = [LocalShard(x.name, x.spec, x.tensor.data, x.primary) for x in self.optimized.values()]
        return masters + (self._without_elements(self._primary) if self.bucket.divides_update else [])

    def copies(self) -> list[LocalShard]:
        return super().shards()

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


class ShardedStorage(FlatStorage):
    """The flat tensor is one shard of the masters. The weights have values only while they are gathered."""

    def __init__(self, bucket: Bucket, context: ParallelContext, policy: PrecisionPolicy) -> None:
        super().__init__(bucket, context, bucket.kind.dtype)
        self._whole = self._flat.new_empty(bucket.length, dtype=bucket.kind.compute_dtype)
        self.gathered_bytes = self._whole.nbytes
        self._views = [info.view(self._whole) for info in bucket.infos]
        # Between calls, a weight that is gathered for autocast in 16 bits still shows its own type.
        self._absent = [
            placeholder(each.spec.shape, policy.compute_dtype(each.parameter), context.device)
            for each in bucket.infos
        ]
        self._whole.untyped_storage().resize_(0)
        self._gathering: Work | None = None
        self._is_gathered = False

    def fill(self, info: ParamInfo, read: Read) -> None:
        if part := info.within(self.bucket.stored, self._flat):
            part[1].copy_(read(part[0]))
        info.parameter.data = self._absent[self.bucket.infos.index(info)]

    def shards(self) -> list[LocalShard]:
        parts = ((each.name, each.within(self.bucket.stored, self._flat)) for each in self.bucket.infos)
        shards = [LocalShard(name, *part, self._primary) for name, part in parts if part]
        return shards + self._without_elements(self._primary and self._context.coordinate.fsdp == 0)

    def start_gather(self) -> None:
        """Unless the weights are gathered already, or on their way."""
        if self._gathering is None and not self._is_gathered:
            # Views that autograd saved in forward share this storage, and so come back to life with it.
            self._whole.untyped_storage().resize_(self._whole.nbytes)
            self._whole[self.bucket.stored.start : self.bucket.stored.stop].copy_(self._flat)
            self._gathering = self._context.fsdp.all_gather(self._whole)

    def finish_gather(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()
            for info, view in zip(self.bucket.infos, self._views, strict=True):
                info.parameter.data = view
            self._gathering, self._is_gathered = None, True

    def begin_call(self) -> None:
        """Or autograd would hold a repeated unit's whole gradient until it is back at the first call."""
        if len(self.bucket.kind.calls) > 1 and self.bucket.kind.trainable:
            for info in self.bucket.infos:
                forget_gradient_accumulator(info.parameter)

    def release(self) -> None:
        if self._is_gathered:
            for info, absent in zip(self.bucket.infos, self._absent, strict=True):
                info.parameter.data = absent
            self._whole.untyped_storage().resize_(0)
            self._is_gathered = False


BucketStorage = SeparateStorage | FlatStorage


def make_storage(bucket: Bucket, context: ParallelContext, policy: PrecisionPolicy) -> BucketStorage:
    kind = bucket.kind
    if bucket.is_sharded:
        return ShardedStorage(bucket, context, policy)
    if kind.compute_dtype != kind.dtype:
        return MasterStorage(bucket, context, kind.compute_dtype)
    return (
        FlatStorage(bucket, context, kind.dtype)
        if bucket.divides_update
        else SeparateStorage(bucket, context)
    )
