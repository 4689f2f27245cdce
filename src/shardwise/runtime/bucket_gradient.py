"""One bucket's gradients, from backward to the optimizer."""

import torch
from torch import Tensor

from shardwise.comm.groups import Group, Work
from shardwise.runtime.bucket_weights import BucketWeights
from shardwise.runtime.buckets import Member
from shardwise.runtime.team import Team


class BucketGradient:
    """The sums are taken in this order: over `fsdp`, over `dp`, over the stages, over `tp`."""

    def __init__(self, weights: BucketWeights, team: Team, holders: Group) -> None:
        bucket = self.bucket = weights.bucket
        self._weights = weights
        self._team = team
        self._last_groups = [holders, *([team.tp] if bucket.kind.role == "partial" else [])]
        self.is_summed = team.layout.replicas > 1 or any(group.size > 1 for group in self._last_groups)
        """Otherwise each gradient stays a tensor of its own."""
        self.is_widened = bucket.kind.compute_dtype != bucket.kind.dtype
        """Autograd's gradients have 16 bits, and are added up in the masters' 32."""
        self._stepped = {x: held.tensor for x, held in weights.optimized.items()}
        # A shard is made anew in each step, so that a forward has its room.
        self._sum = self._allocate(len(bucket.stored) * (self.is_summed and not bucket.is_sharded)).zero_()
        self._whole = None if bucket.is_sharded else self._sum
        self._scattering: tuple[Work, Tensor] | None = None
        self._summing = Work()
        self._adopted: set[Member] = set()
        self._used = 0

    def adopt(self, member: Member) -> None:
        """Moves a new gradient into the bucket. Unless it is widened, autograd adds later ones there."""
        gradient, is_first = member.weight.grad, member not in self._adopted
        if gradient is None or not (is_first or self.is_widened):
            return
        self._adopted.add(member)
        self._used |= 1 << member.number
        if self.is_summed:
            total = member.view(self._whole_gradient())
            (total.copy_ if is_first else total.add_)(gradient)
            member.weight.grad = None if self.is_widened else total
        else:
            master, member.weight.grad = self._stepped[member], None
            master.grad = gradient.to(master.dtype) if master.grad is None else master.grad.add_(gradient)

    def start_scatter(self) -> None:
        for member in self.bucket.members:
            self.adopt(member)
            member.weight.grad = None
        whole = self._complete()
        self._adopted.clear()
        self._whole, self._scattering = None, (self._team.fsdp.reduce_scatter(whole), whole)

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
        dp = self._team.dp
        self._summing = (dp.reduce_scatter if self.bucket.divides_update else dp.all_reduce)(self._sum)

    def finish_sum(self) -> None:
        self._summing.wait()
        for group in self._last_groups:
            group.all_reduce(self._part(self.bucket.updated)).wait()

    def used(self) -> int:
        """A bit for each weight that has had a gradient on this rank."""
        if self.is_summed:
            return self._used
        return sum(1 << member.number for member, each in self._stepped.items() if each.grad is not None)

    def parts_for_norm(self) -> list[Tensor]:
        """Over all ranks, these cover each element once."""
        members, chunk = self.bucket.members, self.bucket.dp_chunk
        if not self.bucket.leads:
            return []
        if self.is_summed:
            flat = self._part(chunk)
            return [part[1] for member in members if (part := member.within(chunk, flat))]
        gradients = (each.grad for each in self._stepped.values() if each.grad is not None)
        return [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]

    def hand_to_optimizer(self, used: int) -> None:
        """A weight that no rank used keeps `grad=None`, so that decay and momentum leave it alone."""
        if not self.is_summed:
            return
        flat = self._part(self.bucket.updated)
        for member, held in self._weights.optimized.items():
            is_lacking = used >> member.number & 1 and held.tensor.grad is None
            if is_lacking and (part := self.bucket.updated_part(member, flat)):
                held.tensor.grad = part[1]

    def clear(self) -> None:
        for member in self.bucket.members:
            member.weight.grad = None
        for held in self._weights.optimized.values():
            held.tensor.grad = None
        self._adopted.clear()
        self._used = 0
        if self.bucket.is_sharded:
            self._sum = self._allocate(0)

    def _complete(self) -> Tensor:
        whole = self._whole_gradient()
        for member in self.bucket.members:
            if member not in self._adopted:
                member.view(whole).zero_()
        return whole

    def _whole_gradient(self) -> Tensor:
        if self._whole is None:
            self._whole = self._allocate(self.bucket.length)
        return self._whole

    def _part(self, items: range) -> Tensor:
        return self._sum.narrow(0, items.start - self.bucket.stored.start, len(items))

    def _allocate(self, length: int) -> Tensor:
        return torch.empty(length, dtype=self.bucket.kind.dtype, device=self._team.device)
