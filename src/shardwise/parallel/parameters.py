"""A model's weights, dealt out to the ranks that need them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from shardwise._torch_compat import forget_gradient_accumulator
from shardwise.distributed.groups import Work
from shardwise.distributed.world import FOREVER_SECONDS
from shardwise.model.local_shard import LocalShard, take_shard
from shardwise.model.outline import TensorSpec
from shardwise.model.placeholders import placeholder
from shardwise.model.tensor_parallel_plan import TensorParallelPlan
from shardwise.model.workload import Workload
from shardwise.parallel.buckets import make_buckets
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.full_tensor import ShardedTensors
from shardwise.parallel.storage import FlatStorage, MasterStorage, Read, make_storage
from shardwise.spec.shard import ShardSpec
from shardwise.spec.structure import Structure


class ParameterSource(Protocol):
    """Start values that every rank can read by itself."""

    def read(self, name: str, spec: ShardSpec) -> Tensor: ...


class Parameters:
    """A weight that this rank does not need stays in the model as a placeholder."""

    def __init__(
        self, workload: Workload, structure: Structure, tp_plan: TensorParallelPlan, context: ParallelContext
    ) -> None:
        self.by_name = workload.parameters
        self.given = {name: TensorSpec.of(parameter) for name, parameter in self.by_name.items()}
        """Each weight's form in the user's model."""
        self.buckets = make_buckets(workload, structure, tp_plan, context)
        self.stores = [
            make_storage(bucket, context, workload.policy) for bucket in self.buckets if bucket.is_here
        ]
        self.master_types = {x.name: each.kind.dtype for each in self.buckets for x in each.infos}
        self.compute_types = {name: workload.policy.compute_dtype(x) for name, x in self.by_name.items()}
        self.has_masters = self.master_types != self.compute_types
        """Some weights in the model are only rounded copies of what the optimizer updates."""
        self._context = context

    def fill(self, source: ParameterSource | None, from_source: frozenset[str]) -> None:
        """The other weights start from rank 0's values. No rank ever holds more than one that it need not."""
        context = self._context
        fills = {x.name: partial(each.fill, x) for each in self.stores for x in each.bucket.infos}

        def place(name: str, read: Read) -> None:
            self.set(name, None)
            if name in fills:
                fills[name](read)

        def read_source() -> None:
            for name in (name for name in self.by_name if name in from_source and source is not None):
                place(name, partial(source.read, name))  # type: ignore[union-attr]

        shared = [name for name in self.by_name if name not in from_source]
        mine = (LocalShard(x, ShardSpec(self.given[x].shape), self.by_name[x].data, True) for x in shared)
        assembly = ShardedTensors("Trainer", context, mine if context.world.rank == 0 else ())
        for name in shared:
            place(name, partial(_part, assembly.whole(name, context.working_ranks, last_use=True)))
        with context.world.timeout(FOREVER_SECONDS):  # Reading takes as long as the disk needs.
            context.world.run_on_all("Trainer", read_source)

    def set(self, name: str, values: Tensor | None) -> None:
        """None puts a placeholder of the whole shape in."""
        parameter = self.by_name[name]
        parameter.grad = None
        if parameter.requires_grad:
            forget_gradient_accumulator(parameter)  # A graph that the user still holds would pin its shape.
        absent = partial(placeholder, self.given[name].shape, self.compute_types[name], self._context.device)
        parameter.data = absent() if values is None else values

    def give_back(self, whole: Callable[[str], Tensor | None]) -> None:
        """Leaves each weight as the user built it, with these values and a storage of its own."""
        for name, given in self.given.items():
            values = whole(name)
            if values is not None and (
                (values.dtype, values.stride()) != (given.dtype, given.strides)
                or values.untyped_storage().nbytes() > values.nbytes
            ):
                values = given.empty(self._context.device).copy_(values)
            self.set(name, values)

    def shards(self) -> list[LocalShard]:
        """The exact values: the masters, where there are any."""
        self.adopt_writes()
        return [shard for parameters in self.stores for shard in parameters.shards()]

    def computed_with(self) -> list[LocalShard]:
        """As `held`, but with the model's own rounded copies in place of their masters."""
        return [
            shard
            for parameters in self.stores
            for shard in (
                parameters.copies() if isinstance(parameters, MasterStorage) else parameters.shards()
            )
        ]

    def written(self) -> Tensor | bool:
        """Whether anything but the update has changed a rounded copy. It does not wait for the device."""
        flags = [parameters.written() for parameters in self.stores if isinstance(parameters, MasterStorage)]
        return torch.stack(flags).any() if flags else False

    def adopt_writes(self) -> None:
        for parameters in self.stores:
            if isinstance(parameters, MasterStorage):
                parameters.adopt_writes()

    def publish(self) -> Work:
        """All ranks call it after they have changed what is `held`, so that the next forward sees that."""
        return Work(*[parameters.publish().wait for parameters in self.stores])

    def optimized(self) -> list[LocalShard]:
        return [shard for parameters in self.stores for shard in parameters.optimized.values()]

    def addresses(self) -> dict[str, int]:
        """Of the weights that are views of a flat tensor, and so cannot be given other data."""
        flat = (parameters.bucket for parameters in self.stores if isinstance(parameters, FlatStorage))
        return {info.name: info.parameter.data_ptr() for bucket in flat for info in bucket.infos}

    def frozen(self) -> Iterator[tuple[str, nn.Parameter]]:
        buckets = (bucket for bucket in self.buckets if not bucket.kind.trainable)
        return ((info.name, info.parameter) for bucket in buckets for info in bucket.infos)


def _part(whole: Tensor | None, spec: ShardSpec) -> Tensor:
    assert whole is not None
    return whole if spec.is_whole else take_shard(spec, whole)
