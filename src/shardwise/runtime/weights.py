"""A model's weights, dealt out to the ranks that need them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from shardwise.comm.groups import Work
from shardwise.comm.world import FOREVER_SECONDS
from shardwise.model.held import Held, take
from shardwise.model.outline import TensorSpec
from shardwise.model.placeholders import placeholder
from shardwise.model.splits import Splits
from shardwise.model.workload import Workload
from shardwise.runtime.assembly import Assembly
from shardwise.runtime.bucket_weights import FlatWeights, MasterWeights, Read, store
from shardwise.runtime.buckets import make_buckets
from shardwise.runtime.team import Team
from shardwise.spec.piece import Piece
from shardwise.spec.structure import Structure
from shardwise.torch_private import forget_gradient_accumulator


class Source(Protocol):
    """Start values that every rank can read by itself."""

    def read(self, name: str, piece: Piece) -> Tensor: ...


class Weights:
    """A weight that this rank does not need stays in the model as a placeholder."""

    def __init__(self, workload: Workload, structure: Structure, splits: Splits, team: Team) -> None:
        self.by_name = workload.weights
        self.given = {name: TensorSpec.of(weight) for name, weight in self.by_name.items()}
        """Each weight's form in the user's model."""
        self.buckets = make_buckets(workload, structure, splits, team)
        self.stores = [store(bucket, team, workload.policy) for bucket in self.buckets if bucket.is_here]
        self.master_types = {x.name: each.kind.dtype for each in self.buckets for x in each.members}
        self.compute_types = {name: workload.policy.compute_dtype(x) for name, x in self.by_name.items()}
        self.has_masters = self.master_types != self.compute_types
        """Some weights in the model are only rounded copies of what the optimizer updates."""
        self._team = team

    def fill(self, source: Source | None, from_source: frozenset[str]) -> None:
        """The other weights start from rank 0's values. No rank ever holds more than one that it need not."""
        team = self._team
        fills = {x.name: partial(each.fill, x) for each in self.stores for x in each.bucket.members}

        def place(name: str, read: Read) -> None:
            self.set(name, None)
            if name in fills:
                fills[name](read)

        def read_source() -> None:
            for name in (name for name in self.by_name if name in from_source and source is not None):
                place(name, partial(source.read, name))  # type: ignore[union-attr]

        shared = [name for name in self.by_name if name not in from_source]
        mine = (Held(x, Piece(self.given[x].shape), self.by_name[x].data, True) for x in shared)
        assembly = Assembly("Trainer", team, mine if team.world.rank == 0 else ())
        for name in shared:
            place(name, partial(_part, assembly.whole(name, team.working_ranks, last_use=True)))
        with team.world.deadline(FOREVER_SECONDS):  # Reading takes as long as the disk needs.
            team.world.together("Trainer", read_source)

    def set(self, name: str, values: Tensor | None) -> None:
        """None puts a placeholder of the whole shape in."""
        weight = self.by_name[name]
        weight.grad = None
        if weight.requires_grad:
            forget_gradient_accumulator(weight)  # A graph that the user still holds would pin its shape.
        absent = partial(placeholder, self.given[name].shape, self.compute_types[name], self._team.device)
        weight.data = absent() if values is None else values

    def give_back(self, whole: Callable[[str], Tensor | None]) -> None:
        """Leaves each weight as the user built it, with these values and a storage of its own."""
        for name, given in self.given.items():
            values = whole(name)
            if values is not None and (
                (values.dtype, values.stride()) != (given.dtype, given.strides)
                or values.untyped_storage().nbytes() > values.nbytes
            ):
                values = given.empty(self._team.device).copy_(values)
            self.set(name, values)

    def held(self) -> list[Held]:
        """The exact values: the masters, where there are any."""
        self.adopt_writes()
        return [held for weights in self.stores for held in weights.held()]

    def computed_with(self) -> list[Held]:
        """As `held`, but with the model's own rounded copies in place of their masters."""
        return [
            held
            for weights in self.stores
            for held in (weights.copies() if isinstance(weights, MasterWeights) else weights.held())
        ]

    def written(self) -> Tensor | bool:
        """Whether anything but the update has changed a rounded copy. It does not wait for the device."""
        flags = [weights.written() for weights in self.stores if isinstance(weights, MasterWeights)]
        return torch.stack(flags).any() if flags else False

    def adopt_writes(self) -> None:
        for weights in self.stores:
            if isinstance(weights, MasterWeights):
                weights.adopt_writes()

    def publish(self) -> Work:
        """All ranks call it after they have changed what is `held`, so that the next forward sees that."""
        return Work(*[weights.publish().wait for weights in self.stores])

    def optimized(self) -> list[Held]:
        return [held for weights in self.stores for held in weights.optimized.values()]

    def addresses(self) -> dict[str, int]:
        """Of the weights that are views of a flat tensor, and so cannot be given other data."""
        flat = (weights.bucket for weights in self.stores if isinstance(weights, FlatWeights))
        return {member.name: member.weight.data_ptr() for bucket in flat for member in bucket.members}

    def frozen(self) -> Iterator[tuple[str, nn.Parameter]]:
        buckets = (bucket for bucket in self.buckets if not bucket.kind.trainable)
        return ((member.name, member.weight) for bucket in buckets for member in bucket.members)


def _part(whole: Tensor | None, piece: Piece) -> Tensor:
    assert whole is not None
    return whole if piece.is_whole else take(piece, whole)
