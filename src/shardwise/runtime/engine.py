"""Applying a plan to a model, and taking it back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from torch import Tensor, nn

from shardwise.model.optimizers import fused
from shardwise.model.placeholders import replace_weights, stand_ins_for_empty
from shardwise.model.splits import Splits
from shardwise.model.survey import Survey
from shardwise.model.workload import Workload
from shardwise.runtime import weights
from shardwise.runtime.buffers import Buffers
from shardwise.runtime.feed import Feed
from shardwise.runtime.optimizer_share import OptimizerShare
from shardwise.runtime.ownership import Ownership
from shardwise.runtime.passes import Passes
from shardwise.runtime.patches import Patches
from shardwise.runtime.reducer import Reducer
from shardwise.runtime.sharding import Sharding
from shardwise.runtime.team import Team
from shardwise.runtime.update import FIRST_LOSS_SCALE, Progress, Updater, UpdateRule


class Source(weights.Source, Protocol):
    def buffers(self) -> dict[str, Tensor]: ...


class Engine:
    """The parts that run a plan on this rank.

    The stages and the tensor split decide which part of which weight a rank holds, and `fsdp` and `zero`
    divide that. Around each call of a unit go, from the outside in: replay, gathering, recompute, compile.
    """

    def __init__(
        self,
        workload: Workload,
        survey: Survey,
        splits: Splits,
        team: Team,
        rule: UpdateRule,
        *,
        seed: int,
        compile: bool,
        source: Source | None,
        from_source: frozenset[str],
    ) -> None:
        self.workload, self.survey, self.team = workload, survey, team
        self.progress = Progress(seed, FIRST_LOSS_SCALE if workload.policy.rules.scales_loss else None)
        self.is_broken = False
        structure, layout = survey.structure, team.layout
        self._settings = ExitStack()
        _replace_empty_weights(workload)
        self._settings.enter_context(workload.training_setup())
        self._settings.enter_context(fused(workload.optimizer, workload.master_type))
        self._settings.enter_context(_frozen_in_compute_types(workload))

        self.weights = weights.Weights(workload, structure, splits, team)
        self.weights.fill(source, from_source)
        self.patches = Patches(workload, splits, team)
        self.buffers = Buffers(workload, structure, team)
        self.buffers.fill(source.buffers() if source else {})
        self.optimizer = OptimizerShare(workload.optimizer, self.weights, team)
        self.updater = Updater(workload.optimizer, self.weights, rule)

        self.feed = Feed(team, structure.min_rows)
        self.reducer = Reducer(self.weights.buckets, self.weights.stores, team)
        sharding = Sharding(self.weights.stores, self.reducer, structure, team)
        self.passes = Passes(workload, survey, team, self.reducer, sharding, compile)
        is_whole = layout.dp == team.world.size and not self.weights.has_masters
        self.ownership = Ownership(workload, is_whole=is_whole)

    @contextmanager
    def in_collectives(self) -> Iterator[None]:
        """An error in here may leave other ranks in the middle of an exchange."""
        try:
            yield
        except BaseException:
            self.is_broken = self.team.world.size > 1
            raise

    def close(self, whole: Callable[[str], Tensor | None] | None = None) -> None:
        """Without `whole`, it waits for no other rank, and weights that are not whole here become NaN."""
        self.ownership.close()
        self.reducer.close()
        self.patches.remove()
        here = {held.name: held.tensor for held in self.weights.held() if held.piece.is_whole}
        self.weights.give_back(whole or here.get)
        if whole is not None:
            self.optimizer.gather_state()
        self._settings.close()
        self.optimizer.close()
        if not self.is_broken:  # Freeing a group waits for its collectives.
            self.team.groups.close()


@contextmanager
def _frozen_in_compute_types(workload: Workload) -> Iterator[None]:
    """The values that this rounds wait on the host, and come back at the end."""
    policy = workload.policy
    parameters = nn.ModuleList(workload.frozen).parameters()
    originals = {each: each.data.cpu() for each in parameters if policy.compute_dtype(each) != each.dtype}
    for parameter in originals:
        parameter.data = parameter.data.to(policy.compute_dtype(parameter))
    try:
        with policy.casts(workload.frozen):
            yield
    finally:
        for parameter, original in originals.items():
            parameter.data = original.to(parameter.device)


def _replace_empty_weights(workload: Workload) -> None:
    stand_ins = stand_ins_for_empty(workload.model, workload.device)
    replace_weights(workload.model, stand_ins)
    optimizer = workload.optimizer
    for group in optimizer.param_groups:
        group["params"] = [stand_ins.get(weight, weight) for weight in group["params"]]
    for empty in [weight for weight in optimizer.state if weight in stand_ins]:
        optimizer.state[stand_ins[empty]] = optimizer.state.pop(empty)
