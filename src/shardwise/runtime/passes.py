"""One rank's forwards and backwards in a step, in the order of its schedule."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm.groups import Work
from shardwise.data.batch import to_device
from shardwise.data.tree import map_tensors
from shardwise.model.intercept import UnitCall
from shardwise.model.randomness import mix, seed_everything
from shardwise.model.survey import Survey
from shardwise.model.weighting import Weighting
from shardwise.model.workload import Workload
from shardwise.runtime.channels import Channels
from shardwise.runtime.reducer import Reducer
from shardwise.runtime.sharding import Passage, Sharding
from shardwise.runtime.team import Team
from shardwise.spec.layout import recasts_weights
from shardwise.spec.schedule import Action, actions
from shardwise.transforms.boundary import Manifest
from shardwise.transforms.call_order import CallOrder
from shardwise.transforms.counting import SliceLoss, run_counted
from shardwise.transforms.recast import weight_copies_dropped
from shardwise.transforms.recompute import run_recomputed
from shardwise.transforms.replay import Replay, StageCalls, StageEnd


class Microbatch(NamedTuple):
    batch: Any
    count: float  # type: ignore[assignment]
    """What it counts for, as far as that is known before its forward."""


class Task(NamedTuple):
    microbatches: list[Microbatch | None]
    """None where this replica has no rows, but another has."""
    weighting: Weighting
    factor: float
    """Backward runs on a slice's loss times its count times this. A summed loss takes no count."""
    seed: int


@dataclass
class _Live:
    """What a forward leaves for its backward."""

    passage: Passage
    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor | None] = field(default_factory=list)
    """Of `outputs`. Those of an earlier stage come from the next."""
    entry_gradients: list[Tensor | None] = field(default_factory=list)
    sending: Work = field(default_factory=Work)


class Passes:
    def __init__(
        self,
        workload: Workload,
        survey: Survey,
        team: Team,
        reducer: Reducer,
        sharding: Sharding,
        compile: bool,
    ) -> None:
        self._workload = workload
        self._calls = survey.structure.calls
        self._team = team
        self._reducer = reducer
        self._sharding = sharding
        self._channels = Channels(team)
        self._order = CallOrder(survey.structure)
        stages = team.plan.stages
        self._stages = {n: StageCalls(survey.structure, stages[n].start, stages[n].stop) for n in team.stages}
        self._recomputed = frozenset(team.plan.recomputed)
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] | None = {} if compile else None
        is_cast = workload.policy.rules.autocast and not compile
        self._recasts = is_cast and recasts_weights(team.layout.fsdp, team.layout.pp)
        self._returning = Work()

    def run(self, task: Task) -> list[SliceLoss]:
        """Leaves the gradients with the reducer. Only the last stage has losses to return."""
        team, count = self._team, len(task.microbatches)
        if team.is_idle:
            return []
        self._expect_messages(sum(microbatch is not None for microbatch in task.microbatches))
        losses: list[SliceLoss] = []
        live: dict[tuple[int, int], _Live] = {}
        schedule = actions(team.layout.schedule, team.layout.pp, len(team.plan.stages), count, team.place.pp)
        with self._sharding.step(), torch.enable_grad():
            for (stage, number, backward), following in zip_longest(schedule, schedule[1:]):
                if not backward:
                    is_next = following == Action(stage, number, backward=True)
                    passage = self._sharding.passage(stage, backward_follows=is_next)
                    live[stage, number] = self._forward(task, stage, number, passage, losses)
                    continue
                if number == count - 1:
                    self._reducer.before_last_backward(stage)
                self._backward(stage, live.pop((stage, number)), task.microbatches[number] is not None)
                if number == count - 1:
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
        self, task: Task, stage: int, number: int, passage: Passage, losses: list[SliceLoss]
    ) -> _Live:
        live = _Live(passage)
        microbatch, layout, device = task.microbatches[number], self._team.layout, self._team.device
        if microbatch is None:
            live.passage.finish_forward()
            return live
        received = self._channels.after(stage - 1, backward=False).receive() if stage else (Manifest(), [])
        replay = Replay(self._stages[stage], device, *received)
        live.entry_gradients = replay.arrivals.gradients

        def around(call: UnitCall) -> Any:
            position = self._order.next(call.name)

            def run(call: UnitCall) -> Any:
                return live.passage.around(call, lambda: self._run_unit(call, position))

            return replay.around(call, position, run) if layout.pp * layout.tp > 1 else run(call)

        batch = to_device(microbatch.batch, device)
        if len(task.microbatches) * len(self._stages) > 1:
            batch = map_tensors(Tensor.clone, batch)  # A write to one slice would touch the others' graphs.
        self._order.restart()
        seed_everything(device, mix(task.seed, self._team.replica, number))
        try:
            piece = run_counted(self._workload, task.weighting, batch, microbatch.count, around)
        except StageEnd:
            piece = None
        live.passage.finish_forward()
        if piece is not None and self._stages[stage].is_last:
            losses.append(piece._replace(loss=piece.loss.detach()))
            live.outputs, live.gradients = [piece.loss], [_loss_gradient(piece, task)]
        else:
            manifest, live.outputs = replay.hand_on(stopped=piece is None)
            live.sending = self._channels.after(stage, backward=False).send(manifest, live.outputs)
        return live

    def _run_unit(self, call: UnitCall, position: int | None) -> Any:
        if self._compiled is not None:
            if call.forward not in self._compiled:
                self._compiled[call.forward] = torch.compile(call.forward)
            call = replace(call, forward=self._compiled[call.forward])
        if position is not None and torch.is_grad_enabled():
            probed = self._calls[position]
            if position in self._recomputed or (
                call.checkpointed and (probed.checkpointed or probed.recomputable)
            ):
                return run_recomputed(call, self._team.device)
        with weight_copies_dropped() if self._recasts else nullcontext():
            return call.run()

    def _backward(self, stage: int, live: _Live, has_rows: bool) -> None:
        if has_rows and not self._stages[stage].is_last:
            _, live.gradients = self._channels.after(stage, backward=True).receive()
            live.sending.wait()
        if live.passage.token is not None:
            live.outputs.append(live.passage.token)
            live.gradients.append(live.passage.token.detach())
        _run_backward(live.outputs, live.gradients)
        live.passage.finish_backward()
        if has_rows and stage > 0:
            self._returning.wait()
            self._returning = self._channels.after(stage - 1, backward=True).send(None, live.entry_gradients)


def _loss_gradient(piece: SliceLoss, task: Task) -> Tensor | None:
    if piece.count is None:
        return None
    count = 1.0 if task.weighting.by == "sum" else piece.count
    if isinstance(count, Tensor):
        return (count.double() * task.factor).to(piece.loss)
    return torch.full_like(piece.loss, count * task.factor)


def _run_backward(outputs: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Empties both lists, so that backward can free what it is done with."""
    places = [
        place for place, each in enumerate(gradients) if each is not None and outputs[place].requires_grad
    ]
    if places:
        root = _Root.apply([gradients[place] for place in places], *(outputs[place] for place in places))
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
