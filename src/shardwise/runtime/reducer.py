"""Summing gradients over the ranks while backward still runs, in an order that all ranks share."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from shardwise.errors import LayoutError
from shardwise.runtime.bucket_gradient import BucketGradient
from shardwise.runtime.bucket_weights import BucketWeights
from shardwise.runtime.buckets import Bucket, Member
from shardwise.runtime.team import Team
from shardwise.torch_private import norms


class Reducer:
    def __init__(self, buckets: list[Bucket], stores: list[BucketWeights], team: Team) -> None:
        holders = {bucket: team.across(bucket.positions) for bucket in buckets if bucket.kind.trainable}
        self.gradients = {
            weights.bucket: BucketGradient(weights, team, holders[weights.bucket])
            for weights in stores
            if weights.bucket.kind.trainable
        }
        self._team = team
        self._summed = [gradient for gradient in self.gradients.values() if gradient.is_summed]
        self._due: deque[BucketGradient] = deque()
        self._awaited: dict[BucketGradient, set[Member]] = {}
        self._started: set[BucketGradient] = set()
        self._hooks = [
            member.weight.register_post_accumulate_grad_hook(partial(self._arrive, gradient, member))
            for gradient in self.gradients.values()
            if gradient.is_summed or gradient.is_widened
            for member in gradient.bucket.members
        ]

    def before_last_backward(self, stage: int) -> None:
        """From here on, each bucket that no later backward touches is summed as soon as it is complete."""
        for gradient in self._summed:
            if min(each for each in gradient.bucket.kind.stages if each in self._team.stages) == stage:
                self._due.append(gradient)
                self._awaited[gradient] = set(gradient.bucket.members)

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

    def _arrive(self, gradient: BucketGradient, member: Member, _weight: Tensor) -> None:
        if gradient in self._started:
            raise LayoutError(
                f"{member.name} got a second gradient in one backward, after the first had been sent. The "
                "model runs a backward of its own inside the main one. Use layout='single'."
            )
        if not gradient.bucket.kind.calls:  # A unit's wait for its scatter, when the last one's room is free.
            gradient.adopt(member)
        if gradient in self._awaited and not gradient.bucket.is_sharded:
            self._awaited[gradient].discard(member)
            self._start_complete()

    def _start_complete(self) -> None:
        while self._due and not self._awaited[self._due[0]]:
            gradient = self._due.popleft()
            self._started.add(gradient)
            gradient.start_sum()
