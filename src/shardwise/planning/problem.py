"""One model on one cluster at one batch size, with the tables that its layouts share."""

from collections import Counter
from functools import cache, cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from shardwise.planning.cost import constants
from shardwise.planning.cost.activations import Sizes
from shardwise.planning.cost.communication import Route
from shardwise.planning.cost.compute import Compute
from shardwise.planning.cost.memory import Activations
from shardwise.planning.cost.parameters import Gathering, ParameterTables
from shardwise.planning.cost.passes import PassCosts
from shardwise.planning.cost.ranges import Array
from shardwise.planning.placement import Degrees, DeviceRole, Fleet, Placement
from shardwise.spec.cluster import Cluster, Device
from shardwise.spec.communicators import count_communicators
from shardwise.spec.layout import Layout, recasts_weights
from shardwise.spec.profile import Profile
from shardwise.spec.rounds import rounds_per_step
from shardwise.spec.structure import model_digest


class Candidate(NamedTuple):
    """Everything about a plan but its cuts."""

    layout: Layout
    placement: Placement
    stages: int
    recomputed: tuple[int, ...]
    bucket_bytes: int


class Problem:
    def __init__(self, profile: Profile, cluster: Cluster, batch_size: int, limit_bytes: int | None) -> None:
        self.profile = profile
        self.cluster = cluster
        self.batch_size = batch_size
        self.limit_bytes = limit_bytes
        self.segments = len(profile.segments)
        self.min_rows = profile.structure.min_rows
        self.compute = Compute(profile, cluster.measured)
        self.sizes = Sizes(profile)
        self.fleet = Fleet(cluster, self._speed, limit_bytes)
        calls = profile.structure.calls
        self.blocks = [index for index, call in enumerate(calls) if call.recomputable]
        self._checkpointed = np.array([call.checkpointed for call in calls])

        self.holdings = cache(lambda tp: ParameterTables(profile, tp))
        self.placement = cache(self._placement)
        self.control_seconds = cache(self._control_seconds)
        self.unlike_gpus = cache(self._unlike_gpus)
        self.open_cuts = cache(self._open_cuts)
        self.recomputed = cache(self._recomputed)
        self._passes = cache(self._make_passes)
        self._activations = cache(self._make_activations)

    @cached_property
    def digest(self) -> str:
        return model_digest(self.profile.structure.parameters)

    @cached_property
    def weight_items(self) -> int:
        return sum(parameter.numel for parameter in self.profile.structure.parameters)

    @cached_property
    def host_devices(self) -> int:
        return max(Counter(self.cluster.hosts).values())

    def _control_seconds(self, working_ranks: int) -> float:
        """What every step costs: its bookkeeping, and the rounds in which all ranks agree on its result."""
        ranks = len(self.cluster.devices)
        farthest = self.fleet.routes.among(np.array([[0, ranks - 1]]))
        each = float(farthest.seconds("send", np.ones(1))[0]) + constants.COLLECTIVE_SECONDS
        return constants.STEP_SECONDS + rounds_per_step(ranks, working_ranks) * each

    def microbatches(self, rows: int, asked: int) -> int:
        """How many of the `asked` microbatches get any rows."""
        return max(1, min(asked, rows // self.min_rows))

    def candidate(self, layout: Layout, placement: Placement, stages: int) -> Candidate:
        recomputed = self.recomputed(layout.recompute, layout.pp > 1)
        return Candidate(layout, placement, stages, recomputed, placement.dp.bucket_bytes)

    def passes(
        self,
        placement: Placement,
        seat: DeviceRole,
        microbatches: int,
        recomputed: tuple[int, ...],
        reshard: int,
    ) -> PassCosts:
        rows = seat.rows / self.microbatches(seat.rows, microbatches)
        gathering = self._gathering(placement.degrees, reshard)
        return self._passes(seat.device, rows, placement.tp, placement.fsdp, recomputed, gathering)

    def activations(
        self, degrees: Degrees, seat: DeviceRole, microbatches: int, recomputed: tuple[int, ...], reshard: int
    ) -> Activations:
        rows = ceil(seat.rows / self.microbatches(seat.rows, microbatches))
        return self._activations(
            rows, degrees.tp, degrees.pp > 1, recomputed, self._gathering(degrees, reshard)
        )

    def context_bytes(self, seat: DeviceRole, communicators: int) -> int:
        """A measured device's memory is what was free, so its context is already out of it."""
        if seat.device.kind != "cuda":
            return 0
        links = (self.cluster.within_host, self.cluster.between_hosts)
        measured = [x.communicator_bytes for x in links if x and x.communicator_bytes is not None]
        each = max(measured, default=constants.COMMUNICATOR_BYTES)
        return communicators * each + constants.CONTEXT_BYTES * (not self.cluster.measured)

    def room_bytes(self, seat: DeviceRole, degrees: Degrees) -> float:
        """What a seat has for tensors, if it holds only the communicators that all positions do."""
        communicators = count_communicators(Layout(*degrees), position=0, stages=degrees.pp)
        room_bytes = seat.limit_bytes - self.context_bytes(seat, communicators)
        return max(1.0, room_bytes / (1 + constants.MEMORY_MARGIN))

    def _gathering(self, degrees: Degrees, reshard: int) -> Gathering:
        recasts = recasts_weights(degrees.fsdp, degrees.pp) and not self.profile.compiled
        return Gathering(sharded=degrees.fsdp > 1, reshards=reshard == 1, recasts=recasts)

    def _unlike_gpus(self, tp: int) -> tuple[int, int] | None:
        """The first two neighbours that `tp` would join, and that are GPUs of different models."""
        devices = self.cluster.devices
        later = (rank for rank in range(1, len(devices)) if rank % tp and devices[rank].kind == "cuda")
        return next(((x - 1, x) for x in later if devices[x - 1].name != devices[x].name), None)

    def _speed(self, device: Device) -> float:
        rows = max(1, self.batch_size // len(self.cluster.devices))
        return 1 / max(float(self.compute.seconds(device, rows, 1).sum()), 1e-12)

    def _placement(
        self, degrees: Degrees, axes: tuple[str, ...], shares: tuple[float, ...] | None = None
    ) -> Placement:
        return Placement(self.fleet, degrees, axes, (self.batch_size, self.min_rows), shares)

    def _open_cuts(self, split_tensors: bool, mixed_models: bool) -> Array:
        closed = self.profile.tensor_split.joined if split_tensors else frozenset()
        cuts = enumerate(self.profile.structure.cuts)
        usable = (at for at, cut in cuts if not (cut.refusal or (cut.shares_rng and mixed_models)))
        return np.array([at for at in usable if at and at not in closed], dtype=int)

    def cuts_for(self, degrees: Degrees) -> Array:
        """The segments at which a stage may start."""
        kinds = self.fleet.kinds
        working = set(self.fleet.kind_of_rank[: degrees.devices].tolist()) if len(kinds) > 1 else {0}
        return self.open_cuts(degrees.tp > 1, len({kinds[kind].name for kind in working}) > 1)

    def _recomputed(self, share: float, pipelined: bool) -> tuple[int, ...]:
        """The blocks that save most, and the earliest of equals. In a pipeline, blocks all along it."""
        count = ceil(share * len(self.blocks) - 1e-9)
        if pipelined:
            return tuple(self.blocks[index * len(self.blocks) // count] for index in range(count))
        unit = self.sizes.unit(self.profile.example_rows, 1)
        freed = unit.saved - unit.recomputed_saved
        return tuple(sorted(sorted(self.blocks, key=lambda block: -freed[block])[:count]))

    def _mask(self, recomputed: tuple[int, ...]) -> Array:
        mask = self._checkpointed.copy()
        mask[list(recomputed)] = True
        return mask

    def _make_passes(
        self,
        device: Device,
        rows: float,
        tp: Route,
        fsdp: Route,
        recomputed: tuple[int, ...],
        gathering: Gathering,
    ) -> PassCosts:
        holdings = self.holdings(tp.devices)
        return PassCosts(
            self.compute, self.sizes, holdings, device, rows, (tp, fsdp), self._mask(recomputed), gathering
        )

    def _make_activations(
        self, rows: int, tp: int, pipelined: bool, recomputed: tuple[int, ...], gathering: Gathering
    ) -> Activations:
        return Activations(
            self.sizes,
            self.holdings(tp),
            rows,
            tp,
            self._mask(recomputed),
            pipelined=pipelined,
            gathering=gathering,
        )
