"""Applying a plan to a model, and taking it back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from torch import Tensor, nn

from shardwise.analysis.analyse import ModelAnalysis
from shardwise.engine.batch_splitter import BatchSplitter
from shardwise.engine.optimizer import ShardedOptimizer
from shardwise.engine.ownership import Ownership
from shardwise.engine.update import FIRST_LOSS_SCALE, Progress, Updater, UpdateRule
from shardwise.model.optimizer import fused
from shardwise.model.patching import replace_parameters
from shardwise.model.placeholders import stand_ins_for_empty
from shardwise.model.tensor_parallel_plan import TensorParallelPlan
from shardwise.model.workload import Workload
from shardwise.parallel import parameters
from shardwise.parallel.buffers import Buffers
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.ddp import Reducer
from shardwise.parallel.fsdp import FSDP
from shardwise.parallel.patches import Patches
from shardwise.parallel.pipeline.executor import PipelineExecutor


class Source(parameters.ParameterSource, Protocol):
    def buffers(self) -> dict[str, Tensor]: ...


class Engine:
    """The parts that run a plan on this rank.

    The stages and the tensor split decide which part of which weight a rank holds, and `fsdp` and `zero`
    divide that. Around each call of a unit go, from the outside in: replay, gathering, recompute, compile.
    """

    def __init__(
        self,
        workload: Workload,
        analysis: ModelAnalysis,
        tp_plan: TensorParallelPlan,
        context: ParallelContext,
        rule: UpdateRule,
        *,
        seed: int,
        compile: bool,
        source: Source | None,
        from_source: frozenset[str],
    ) -> None:
        self.workload, self.analysis, self.context = workload, analysis, context
        self.progress = Progress(seed, FIRST_LOSS_SCALE if workload.policy.rules.scales_loss else None)
        self.is_broken = False
        structure, layout = analysis.structure, context.layout
        self._settings = ExitStack()
        _replace_empty_weights(workload)
        self._settings.enter_context(workload.training_setup())
        self._settings.enter_context(fused(workload.optimizer, workload.policy.master_dtype))
        self._settings.enter_context(_frozen_in_compute_types(workload))

        self.parameters = parameters.Parameters(workload, structure, tp_plan, context)
        self.parameters.fill(source, from_source)
        self.patches = Patches(workload, tp_plan, context)
        self.buffers = Buffers(workload, structure, context)
        self.buffers.fill(source.buffers() if source else {})
        self.optimizer = ShardedOptimizer(workload.optimizer, self.parameters, context)
        self.updater = Updater(workload.optimizer, self.parameters, rule)

        self.splitter = BatchSplitter(context, structure.min_rows)
        self.reducer = Reducer(self.parameters.buckets, self.parameters.stores, context)
        sharding = FSDP(self.parameters.stores, self.reducer, structure, context)
        self.passes = PipelineExecutor(workload, analysis, context, self.reducer, sharding, compile)
        is_whole = layout.dp == context.world.size and not self.parameters.has_masters
        self.ownership = Ownership(workload, is_whole=is_whole)

    @contextmanager
    def in_collectives(self) -> Iterator[None]:
        """An error in here may leave other ranks in the middle of an exchange."""
        try:
            yield
        except BaseException:
            self.is_broken = self.context.world.size > 1
            raise

    def close(self, whole: Callable[[str], Tensor | None] | None = None) -> None:
        """Without `whole`, it waits for no other rank, and weights that are not whole here become NaN."""
        self.ownership.close()
        self.reducer.close()
        self.patches.remove()
        here = {shard.name: shard.tensor for shard in self.parameters.shards() if shard.spec.is_whole}
        self.parameters.give_back(whole or here.get)
        if whole is not None:
            self.optimizer.gather_state()
        self._settings.close()
        self.optimizer.close()
        if not self.is_broken:  # Freeing a group waits for its collectives.
            self.context.groups.close()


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
    replace_parameters(workload.model, stand_ins)
    optimizer = workload.optimizer
    for group in optimizer.param_groups:
        group["params"] = [stand_ins.get(parameter, parameter) for parameter in group["params"]]
    for empty in [parameter for parameter in optimizer.state if parameter in stand_ins]:
        optimizer.state[stand_ins[empty]] = optimizer.state.pop(empty)
