"""This rank's place in a plan, and the groups that it talks in."""

from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from shardwise.distributed.groups import Group, Groups
from shardwise.distributed.world import World
from shardwise.spec.communicators import pipeline_communicators
from shardwise.spec.mesh import Mesh, MeshCoordinate
from shardwise.spec.plan import Plan


class ParallelContext:
    """Making a group takes every rank, so all ranks ask for the same groups in the same order.

    On GPUs each group takes memory, which the planner charges by `spec.communicators`. So there is none of
    all the ranks: what concerns them all goes along one axis after another.
    """

    def __init__(self, world: World, plan: Plan, timeout_seconds: float) -> None:
        self.world = world
        self.device = world.device
        self.plan = plan
        self.layout = plan.layout
        self.mesh = Mesh(plan.layout, plan.axes)
        place = self.mesh.coordinate(world.rank)
        self.is_idle = place is None
        self.coordinate = place or MeshCoordinate(0, 0, 0, 0)
        self.replica = self.replica_at(self.coordinate)
        self.stages = (
            range(0) if self.is_idle else range(self.coordinate.pp, len(plan.stages), self.layout.pp)
        )
        self.groups = Groups(world, timeout_seconds)
        self._shared: dict[tuple[tuple[int, ...], ...], Group] = {}
        self.pp, self.dp, self.fsdp, self.tp = (
            self._among(self.mesh.groups(x)) for x in MeshCoordinate._fields
        )
        self.all_ranks = range(world.size)
        self.working_ranks = range(self.layout.devices)
        self._idle_and_main = self.groups.new_group(
            [[0, *self.all_ranks[self.layout.devices :]]], control=True
        )

    def replica_at(self, place: MeshCoordinate) -> int:
        return self.mesh.replica(place)

    def across(self, positions: Collection[int]) -> Group:
        """The ranks at these positions of this rank's pipeline. Not for use while a schedule runs."""
        return self._among(self._at(positions))

    def open_pipeline_groups(self) -> list[Group]:
        """Those of `pipeline_communicators`."""
        others = pipeline_communicators(self.layout.pp, len(self.plan.stages))[1:]
        return [self.pp, *(self.groups.new_group(self._at(positions)) for positions in others)]

    def broadcast(self, tensor: Tensor, source: int, *, to_idle: bool) -> None:
        """From a working rank to all the others. The idle ones get it through the host."""
        origin = self.mesh.coordinate(source)
        assert origin is not None
        if not self.is_idle:
            for axis, group in enumerate((self.pp, self.dp, self.fsdp, self.tp)):
                if self.coordinate[axis + 1 :] == origin[axis + 1 :]:  # One member has it by now.
                    group.broadcast(tensor, origin[axis]).wait()
        if to_idle and self._idle_and_main.size > 1:
            on_host = tensor.cpu()
            self._idle_and_main.broadcast(on_host, 0).wait()
            if self.is_idle:
                tensor.copy_(on_host)

    def _at(self, positions: Collection[int]) -> list[list[int]]:
        return [[line[position] for position in sorted(positions)] for line in self.mesh.groups("pp")]

    def _among(self, sets: Iterable[Sequence[int]]) -> Group:
        partition = tuple(tuple(ranks) for ranks in sets)
        if partition not in self._shared:
            self._shared[partition] = self.groups.new_group(partition)
        return self._shared[partition]
