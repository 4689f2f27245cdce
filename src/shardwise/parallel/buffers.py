"""What every rank holds whole: the model's buffers, and the `frozen` modules."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwise._torch_compat import RunningNorm, version
from shardwise.model.buffers import BufferRef, buffer_refs
from shardwise.model.local_shard import LocalShard
from shardwise.model.workload import Workload
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.full_tensor import ShardedTensors
from shardwise.spec.mesh import MeshCoordinate
from shardwise.spec.shard import ShardSpec
from shardwise.spec.structure import Structure


class Buffers:
    def __init__(self, workload: Workload, structure: Structure, context: ParallelContext) -> None:
        self._workload = workload
        self._context = context
        self._homes = buffer_refs(workload.model)
        self._stored = {name: home for name, home in self._homes.items() if home.is_persistent}
        self._statistics = [home for home in self._stored.values() if isinstance(home.module, RunningNorm)]
        self._others = {name: home for name, home in self._stored.items() if home not in self._statistics}
        self._writers = {
            module: context.mesh.rank(MeshCoordinate(number % context.layout.pp, 0, 0, 0))
            for number, stage in enumerate(context.plan.stages)
            for call in structure.calls[stage.start : stage.stop]
            for module in workload.units[call.unit].modules()
        }

    def fill(self, stored: dict[str, Tensor]) -> None:
        """Starts every rank from `stored`, and otherwise from rank 0's values."""
        context, frozen = self._context, nn.ModuleList(self._workload.frozen).to(self._context.device)
        moved: dict[Tensor, Tensor] = {}
        for name, home in self._homes.items():
            if home.tensor not in moved:  # A buffer that two modules share stays shared.
                moved[home.tensor] = stored.get(name, home.tensor).to(context.device)
            home.set(moved[home.tensor])
        homes = self._homes | {f"frozen.{name}": home for name, home in buffer_refs(frozen).items()}
        homes |= {
            f"frozen.{path}.{key}": BufferRef(module, key)
            for path, module in frozen.named_modules()
            for key, _ in module.named_parameters(recurse=False)
        }
        self._copy("Trainer", homes, dict.fromkeys(homes, 0))

    def shards(self, label: str) -> list[LocalShard]:
        """The persistent buffers, after every rank has been given those that a stage has written."""
        if self._context.layout.pp > 1 or self._context.working_ranks != self._context.all_ranks:
            writers = {name: self._writers.get(home.module, 0) for name, home in self._stored.items()}
            self._copy(label, self._stored, writers)
        firsts = {home.tensor: name for name, home in reversed(self._stored.items())}
        primary = self._context.world.rank == 0
        return [
            LocalShard(name, ShardSpec(tuple(each.shape)), each, primary) for each, name in firsts.items()
        ][::-1]

    def average_statistics(self, rows_by_replica: Sequence[int]) -> None:
        """Gives all replicas the mean of their running statistics, weighted by rows."""
        tensors = [home.tensor for home in self._statistics if home.module.training]
        if tensors and self._context.layout.replicas > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors]).double()
            flat *= rows_by_replica[self._context.replica] / sum(rows_by_replica)
            for group in (self._context.fsdp, self._context.dp):
                group.all_reduce(flat).wait()
            for tensor, mean in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_((mean if tensor.is_floating_point() else mean.round()).view_as(tensor))

    def marks(self) -> dict[str, tuple[Tensor, int]]:
        return {name: (home.tensor, version(home.tensor)) for name, home in self._others.items()}

    def written_since(self, marks: dict[str, tuple[Tensor, int]]) -> str | None:
        """A buffer that has changed, running statistics aside."""
        now = self.marks()
        return next(
            (x for x, (was, count) in marks.items() if now[x][0] is not was or now[x][1] != count), None
        )

    def _copy(self, label: str, homes: dict[str, BufferRef], sources: dict[str, int]) -> None:
        context = self._context
        mine = {name: homes[name].tensor for name, rank in sources.items() if rank == context.world.rank}
        shards = (
            LocalShard(name, ShardSpec(tuple(tensor.shape)), tensor, True) for name, tensor in mine.items()
        )
        assembly = ShardedTensors(label, context, shards)
        for name in assembly.names:
            values, tensor = assembly.whole(name, context.all_ranks), homes[name].tensor
            if name not in mine and values is not None:
                if tensor.shape == values.shape and 0 not in tensor.stride():
                    tensor.data.copy_(values)
                else:
                    tensor.data = values
