"""Running one rank's microbatches, forward and backward, in the order of its pipeline schedule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.analysis.loss_normalization import LossNormalization
from shardwise.data.batch import to_device
from shardwise.data.tree import map_tensors
from shardwise.distributed.groups import Work
from shardwise.model.intercept import UnitCall
from shardwise.model.rng import mix_seed, seed_everything
from shardwise.model.workload import Workload
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.ddp import Reducer
from shardwise.parallel.fsdp import FSDP, MicrobatchState
from shardwise.parallel.pipeline.boundary import MessageHeader
from shardwise.parallel.pipeline.p2p import Channels
from shardwise.parallel.pipeline.replay import CallOrder, Replay, StageCalls, StageEnd
from shardwise.parallel.slice_loss import SliceLoss, run_counted
from shardwise.spec.schedule import Action, actions
from shardwise.spec.structure import Structure


class Microbatch(NamedTuple):
    batch: Any
    count: float  # type: ignore[assignment]
    """What it counts for, as far as that is known before its forward."""


class Task(NamedTuple):
    """One replica's work on a batch."""

    microbatches: list[Microbatch | None]
    """None where this replica has no rows, but another has."""
    normalization: LossNormalization
    factor: float
    """Backward runs on a slice's loss times its count times this. A summed loss takes no count."""
    seed: int


@dataclass
class _Live:
    """What a forward leaves for its backward."""

    fsdp_state: MicrobatchState
    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor | None] = field(default_factory=list)
    """Of `outputs`. Those of an earlier stage come from the next."""
    entry_gradients: list[Tensor | None] = field(default_factory=list)
    sending: Work = field(default_factory=Work)


class PipelineExecutor:
    """Runs this rank's forwards and backwards. Without `pp` there is one stage, and nothing to send."""

    def __init__(
        self,
        workload: Workload,
        structure: Structure,
        context: ParallelContext,
        *,
        reducer: Reducer,
        fsdp: FSDP,
        run_unit: Callable[[UnitCall, int | None], Any],
    ) -> None:
        """`run_unit` takes a call, and its index among the traced calls if it has one."""
        self._workload = workload
        self._context = context
        self._reducer, self._fsdp, self._run_unit = reducer, fsdp, run_unit
        self._channels = Channels(context)
        self._order = CallOrder(structure)
        stages = context.plan.stages
        self._stages = {n: StageCalls(structure, stages[n].start, stages[n].stop) for n in context.stages}
        self._returning = Work()

    def run(self, task: Task, *, reduce: bool) -> list[SliceLoss]:
        """Leaves the gradients with the reducer, and returns the losses, which only the last stage has.

        With `reduce`, the sum over `dp` starts during the last microbatch's backward.
        """
        context, layout, count = self._context, self._context.layout, len(task.microbatches)
        self._expect_messages(sum(microbatch is not None for microbatch in task.microbatches))
        losses: list[SliceLoss] = []
        live: dict[tuple[int, int], _Live] = {}
        schedule = actions(layout.schedule, layout.pp, len(context.plan.stages), count, context.coordinate.pp)
        with self._fsdp.root_gathered(), torch.enable_grad():
            for (stage, number, backward), following in zip_longest(schedule, schedule[1:]):
                if not backward:
                    is_next = following == Action(stage, number, backward=True)
                    fsdp_state = self._fsdp.microbatch(stage, backward_follows=is_next)
                    live[stage, number] = self._forward(task, stage, number, fsdp_state, losses)
                    continue
                if reduce and number == count - 1:
                    self._reducer.before_last_backward(stage)
                self._backward(stage, live.pop((stage, number)), task.microbatches[number] is not None)
                if number == count - 1:
                    self._fsdp.scatter_root(stage)
                    self._reducer.after_last_backward()
        self._returning.wait()
        return losses

    def _expect_messages(self, microbatches: int) -> None:
        inboxes = [self._channels.after(n - 1, backward=False) for n in self._stages if n > 0]
        inboxes += [
            self._channels.after(n, backward=True) for n in self._stages if not self._stages[n].is_last
        ]
        for inbox in dict.fromkeys(inboxes):
            inbox.expect(microbatches * inboxes.count(inbox))

    def _forward(
        self, task: Task, stage: int, number: int, fsdp_state: MicrobatchState, losses: list[SliceLoss]
    ) -> _Live:
        live = _Live(fsdp_state)
        microbatch, layout, device = task.microbatches[number], self._context.layout, self._context.device
        if microbatch is None:
            live.fsdp_state.finish_forward()
            return live
        received = (
            self._channels.after(stage - 1, backward=False).receive() if stage else (MessageHeader(), [])
        )
        replay = Replay(self._stages[stage], device, *received)
        live.entry_gradients = replay.arrivals.gradients

        def around(call: UnitCall) -> Any:
            call_index = self._order.next(call.name)

            def run(call: UnitCall) -> Any:
                return live.fsdp_state.around(call, lambda: self._run_unit(call, call_index))

            return replay.around(call, call_index, run) if layout.pp * layout.tp > 1 else run(call)

        batch = to_device(microbatch.batch, device)
        if len(task.microbatches) * len(self._stages) > 1:
            batch = map_tensors(Tensor.clone, batch)  # A write to one slice would touch the others' graphs.
        self._order.restart()
        seed_everything(device, mix_seed(task.seed, self._context.replica, number))
        try:
            slice_loss = run_counted(self._workload, task.normalization, batch, microbatch.count, around)
        except StageEnd:
            slice_loss = None
        live.fsdp_state.finish_forward()
        if slice_loss is not None and self._stages[stage].is_last:
            losses.append(slice_loss._replace(loss=slice_loss.loss.detach()))
            live.outputs, live.gradients = [slice_loss.loss], [_loss_gradient(slice_loss, task)]
        else:
            header, live.outputs = replay.outputs(stopped=slice_loss is None)
            live.sending = self._channels.after(stage, backward=False).send(header, live.outputs)
        return live

    def _backward(self, stage: int, live: _Live, has_rows: bool) -> None:
        if has_rows and not self._stages[stage].is_last:
            _, live.gradients = self._channels.after(stage, backward=True).receive()
            live.sending.wait()
        if live.fsdp_state.token is not None:
            live.outputs.append(live.fsdp_state.token)
            live.gradients.append(live.fsdp_state.token.detach())
        _run_backward(live.outputs, live.gradients)
        live.fsdp_state.finish_backward()
        if has_rows and stage > 0:
            self._returning.wait()
            self._returning = self._channels.after(stage - 1, backward=True).send(None, live.entry_gradients)


def _loss_gradient(slice_loss: SliceLoss, task: Task) -> Tensor | None:
    if slice_loss.count is None:
        return None
    count = 1.0 if task.normalization.by == "sum" else slice_loss.count
    if isinstance(count, Tensor):
        return (count.double() * task.factor).to(slice_loss.loss)
    return torch.full_like(slice_loss.loss, count * task.factor)


def _run_backward(outputs: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Empties both lists, so that backward can free what it is done with."""
    indices = [
        index for index, each in enumerate(gradients) if each is not None and outputs[index].requires_grad
    ]
    if indices:
        root = _Root.apply([gradients[index] for index in indices], *(outputs[index] for index in indices))
        outputs.clear()
        gradients.clear()
        root.backward()


class _Root(torch.autograd.Function):
    """Hands autograd all the starting points at once. Given one by one, a GPU's thread may run them early."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=outputs[-1].device)

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *gradients
