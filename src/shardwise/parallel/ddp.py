"""Data parallelism: summing gradients in buckets while backward still runs."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from shardwise._torch_compat import norms
from shardwise.distributed.groups import Group, Work
from shardwise.errors import LayoutError
from shardwise.parallel.buckets import Bucket, ParamInfo
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.storage import BucketStorage


class BucketGradient:
    """The sums are taken in this order: over `fsdp`, over `dp`, over the stages, over `tp`."""

    def __init__(self, storage: BucketStorage, context: ParallelContext, holders: Group) -> None:
        bucket = self.bucket = storage.bucket
        self._storage = storage
        self._context = context
        self._last_groups = [holders, *([context.tp] if bucket.kind.role == "partial" else [])]
        self.is_summed = context.layout.replicas > 1 or any(group.size > 1 for group in self._last_groups)
        """Otherwise each gradient stays a tensor of its own."""
        self.is_widened = bucket.kind.compute_dtype != bucket.kind.dtype
        """Autograd's gradients have 16 bits, and are added up in the masters' 32."""
        self._stepped = {x: shard.tensor for x, shard in storage.optimized.items()}
        # A shard is made anew in each step, so that a forward has its room.
        self._sum = self._allocate(len(bucket.stored) * (self.is_summed and not bucket.is_sharded)).zero_()
        self._whole = None if bucket.is_sharded else self._sum
        self._scattering: tuple[Work, Tensor] | None = None
        self._summing = Work()
        self._adopted: set[ParamInfo] = set()
        self._used = 0

    def adopt(self, info: ParamInfo) -> None:
        """Moves a new gradient into the bucket. Unless it is widened, autograd adds later ones there."""
        gradient, is_first = info.parameter.grad, info not in self._adopted
        if gradient is None or not (is_first or self.is_widened):
            return
        self._adopted.add(info)
        self._used |= 1 << info.number
        if self.is_summed:
            total = info.view(self._whole_gradient())
            (total.copy_ if is_first else total.add_)(gradient)
            info.parameter.grad = None if self.is_widened else total
        else:
            master, info.parameter.grad = self._stepped[info], None
            master.grad = gradient.to(master.dtype) if master.grad is None else master.grad.add_(gradient)

    def start_scatter(self) -> None:
        for info in self.bucket.infos:
            self.adopt(info)
            info.parameter.grad = None
        whole = self._complete()
        self._adopted.clear()
        self._whole, self._scattering = None, (self._context.fsdp.reduce_scatter(whole), whole)

    def finish_scatter(self) -> None:
        if self._scattering is not None:
            work, whole = self._scattering
            work.wait()
            mine = whole[self.bucket.stored.start : self.bucket.stored.stop]
            self._sum = self._sum.add_(mine) if len(self._sum) else mine.clone()
            self._scattering = None

    def start_sum(self) -> None:
        """Over `dp`, once no backward of this step can add to the bucket."""
        if not self.bucket.is_sharded:
            self._complete()
        dp = self._context.dp
        self._summing = (dp.reduce_scatter if self.bucket.divides_update else dp.all_reduce)(self._sum)

    def finish_sum(self) -> None:
        self._summing.wait()
        for group in self._last_groups:
            group.all_reduce(self._part(self.bucket.updated)).wait()

    def used(self) -> int:
        """A bit for each weight that has had a gradient on this rank."""
        if self.is_summed:
            return self._used
        return sum(1 << info.number for info, each in self._stepped.items() if each.grad is not None)

    def parts_for_norm(self) -> list[Tensor]:
        """Over all ranks, these cover each element once."""
        infos, chunk = self.bucket.infos, self.bucket.dp_chunk
        if not self.bucket.leads:
            return []
        if self.is_summed:
            flat = self._part(chunk)
            return [part[1] for info in infos if (part := info.within(chunk, flat))]
        gradients = (each.grad for each in self._stepped.values() if each.grad is not None)
        return [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]

    def hand_to_optimizer(self, used: int) -> None:
        """A weight that no rank used keeps `grad=None`, so that decay and momentum leave it alone."""
        if not self.is_summed:
            return
        flat = self._part(self.bucket.updated)
        for info, shard in self._storage.optimized.items():
            is_lacking = used >> info.number & 1 and shard.tensor.grad is None
            if is_lacking and (part := self.bucket.updated_part(info, flat)):
                shard.tensor.grad = part[1]

    def clear(self) -> None:
        for info in self.bucket.infos:
            info.parameter.grad = None
        for shard in self._storage.optimized.values():
            shard.tensor.grad = None
        self._adopted.clear()
        self._used = 0
        if self.bucket.is_sharded:
            self._sum = self._allocate(0)

    def _complete(self) -> Tensor:
        whole = self._whole_gradient()
        for info in self.bucket.infos:
            if info not in self._adopted:
                info.view(whole).zero_()
        return whole

    def _whole_gradient(self) -> Tensor:
        if self._whole is None:
            self._whole = self._allocate(self.bucket.length)
        return self._whole

    def _part(self, items: range) -> Tensor:
        return self._sum.narrow(0, items.start - self.bucket.stored.start, len(items))

    def _allocate(self, length: int) -> Tensor:
        return torch.empty(length, dtype=self.bucket.kind.dtype, device=self._context.device)


class Reducer:
    def __init__(self, buckets: list[Bucket], stores: list[BucketStorage], context: ParallelContext) -> None:
        holders = {bucket: context.across(bucket.positions) for bucket in buckets if bucket.kind.trainable}
        self.gradients = {
            storage.bucket: BucketGradient(storage, context, holders[storage.bucket])
            for storage in stores
            if storage.bucket.kind.trainable
        }
        self._context = context
        self._summed = [gradient for gradient in self.gradients.values() if gradient.is_summed]
        self._due: deque[BucketGradient] = deque()
        self._awaited: dict[BucketGradient, set[ParamInfo]] = {}
        self._started: set[BucketGradient] = set()
        self._hooks = [
            info.parameter.register_post_accumulate_grad_hook(partial(self._arrive, gradient, info))
            for gradient in self.gradients.values()
            if gradient.is_summed or gradient.is_widened
            for info in gradient.bucket.infos
        ]

    def before_last_backward(self, stage: int) -> None:
        """From here on, each bucket that no later backward touches is summed as soon as it is complete."""
        for gradient in self._summed:
            if min(each for each in gradient.bucket.kind.stages if each in self._context.stages) == stage:
                self._due.append(gradient)
                self._awaited[gradient] = set(gradient.bucket.infos)

    def scattered(self, gradient: BucketGradient) -> None:
        """Under `fsdp`, a bucket is complete once its shards have been summed."""
        if gradient in self._awaited:
            self._awaited[gradient].clear()
            self._start_complete()

    def after_last_backward(self) -> None:
        for gradient in self._due:
            if gradient.bucket.is_sharded and not gradient.bucket.kind.calls:
                gradient.start_scatter()
        for gradient in self._due:
            gradient.finish_scatter()
            self._awaited[gradient].clear()
        self._start_complete()

    def finish(self) -> None:
        for gradient in self._summed:
            gradient.finish_sum()

    def used(self) -> int:
        return sum(gradient.used() for gradient in self.gradients.values())

    def norm(self) -> Tensor | float:
        """Of this rank's share of the summed gradients."""
        parts = [gradient.parts_for_norm() for gradient in self.gradients.values()]
        each = [norm for tensors in parts if tensors for norm in norms(tensors)]
        return torch.linalg.vector_norm(torch.stack(each), dtype=torch.float64) if each else 0.0

    def hand_to_optimizer(self, used: int) -> None:
        for gradient in self.gradients.values():
            gradient.hand_to_optimizer(used)

    def clear(self) -> None:
        for gradient in self.gradients.values():
            gradient.clear()
        self._due.clear()
        self._awaited.clear()
        self._started.clear()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, gradient: BucketGradient, info: ParamInfo, _weight: Tensor) -> None:
        if gradient in self._started:
            raise LayoutError(
                f"{info.name} got a second gradient in one backward, after the first had been sent. The "
                "model runs a backward of its own inside the main one. Use layout='single'."
            )
        if not gradient.bucket.kind.calls:  # A unit's wait for its scatter, when the last one's room is free.
            gradient.adopt(info)
        if gradient in self._awaited and not gradient.bucket.is_sharded:
            self._awaited[gradient].discard(info)
            self._start_complete()

    def _start_complete(self) -> None:
        while self._due and not self._awaited[self._due[0]]:
            gradient = self._due.popleft()
            self._started.add(gradient)
            gradient.start_sum()
