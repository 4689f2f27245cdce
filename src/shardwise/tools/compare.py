"""`compare`: timing the best layouts on the real model, to see which is fastest."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from math import ceil
from typing import Any

import torch

from shardwise.distributed.ranks import device, is_main
from shardwise.distributed.world import World, world
from shardwise.errors import NoFitError, ShardwiseError
from shardwise.launch.failures import BAD_INPUT, FAILED, show_note
from shardwise.setup.arguments import TrainerArguments
from shardwise.setup.planning import choose_plan
from shardwise.spec.plan import Plan
from shardwise.tools.data_parallel import DataParallelLoop
from shardwise.tools.paired_rounds import Ratio, balanced_orders, median_seconds, paired_ratio
from shardwise.tools.script_profile import example_batch, workload_of
from shardwise.tools.takeover import take_over
from shardwise.trainer import Trainer

_WARM_UP_STEPS = 2
_SAMPLE_SECONDS = 0.05
"""Quicker steps are timed several at once."""


@dataclass(frozen=True)
class Candidates:
    """The plans to time, best predicted first."""

    plans: tuple[Plan, ...]
    on_gpus: bool


@dataclass(frozen=True)
class TimedPlan:
    """The measured step times of one plan, or why it failed."""

    plan: Plan | None
    """None for `nn.DataParallel`."""
    predicted_seconds: float | None
    step_seconds: tuple[tuple[float, ...], ...] = ()
    """For each repeat, its timed steps."""
    failure: str | None = None

    @property
    def name(self) -> str:
        return "nn.DataParallel" if self.plan is None else str(self.plan.layout)

    @property
    def median_seconds(self) -> float:
        return median_seconds(self.step_seconds)

    def relative_to(self, other: "TimedPlan") -> Ratio:
        """This step time over `other`'s. `nn.DataParallel` runs once, so its ratio has no interval."""
        if self.plan is None:
            return Ratio(self.median_seconds / other.median_seconds)
        return paired_ratio(self.step_seconds, other.step_seconds)


def compare(
    script: str, args: Sequence[str], *, devices: int | None, top: int, steps: int, repeats: int
) -> tuple[int, list[TimedPlan]]:
    """Times the `top` plans. Returns an exit status, and a trial for each.

    The candidates share the script's one model, so each turn builds a trainer and closes it. A failure can
    leave the ranks in any state, so the turns after it run in new processes.
    """
    first_task = partial(_plan_and_try, top=top, steps=steps, repeats=repeats)
    status, results = take_over(first_task, script, args, devices=devices)
    if not results:
        return status, []
    candidates, *outcomes = results
    plans, turns = candidates.plans, list[TimedPlan]()
    waiting = _turn_order(plans, repeats)
    while status <= BAD_INPUT:  # Higher ones are those of signals, such as Ctrl-C.
        taken = [each for each in outcomes if isinstance(each, TimedPlan)]
        turns, waiting = turns + taken, waiting[len(taken) :]
        if status != 0 and waiting:
            failed = waiting[0]
            turns.append(TimedPlan(failed, failed.step_seconds, failure=_failure_message(outcomes)))
            waiting = [plan for plan in waiting if plan != failed]
        if not waiting:
            break
        remaining = partial(try_plans, plans=waiting, steps=steps)
        status, outcomes = take_over(remaining, script, args, devices=devices)
    else:
        return status, []
    trials = [_merged([turn for turn in turns if turn.plan == plan]) for plan in plans]
    if candidates.on_gpus and plans[0].devices > 1:
        task = partial(time_data_parallel, devices=plans[0].devices, steps=steps)
        status, outcomes = take_over(task, script, args, devices=1)
        trial = TimedPlan(None, plans[0].data_parallel_seconds)
        trials.append(
            replace(trial, failure=_failure_message([]))
            if status
            else replace(trial, step_seconds=(outcomes[0],))
        )
    return (0 if fastest(trials) else FAILED), trials


def fastest(trials: Sequence[TimedPlan]) -> TimedPlan | None:
    """The fastest of the layouts that ran. `nn.DataParallel` is only a baseline, and never wins."""
    ran = [trial for trial in trials if trial.plan and trial.step_seconds]
    return min(ran, key=lambda trial: trial.relative_to(ran[0]).value, default=None)


def try_plans(arguments: TrainerArguments, *, plans: Sequence[Plan], steps: int) -> Iterator[TimedPlan | str]:
    """Yields each plan's turn, or the message of the error that is about to end these ranks."""
    os.environ.pop("SHARDWISE_LAYOUT", None)
    batch = example_batch(arguments)
    arguments = replace(arguments, scheduler=None)  # It may have fewer steps than all the trials together.
    for plan in plans:
        if is_main():
            show_note(f"timing {plan.layout}")
        try:
            trainer = Trainer(**vars(replace(arguments, layout=plan)))
            seconds = _time_steps(partial(trainer.step, batch), world(), steps)
            yield TimedPlan(plan, plan.step_seconds, (seconds,))
        except Exception as error:
            yield str(error) if isinstance(error, ShardwiseError) else f"{type(error).__name__}: {error}"
            raise
        try:
            trainer.close()
        except NoFitError:
            return  # The next candidate needs the script to build the model again.
        arguments = replace(arguments, init_from=None)


def time_data_parallel(
    arguments: TrainerArguments, *, devices: int, steps: int
) -> Iterator[tuple[float, ...]]:
    loop = DataParallelLoop(workload_of(arguments), devices)
    yield _time_steps(partial(loop.step, example_batch(arguments)), world(), steps)


def _plan_and_try(arguments: TrainerArguments, *, top: int, steps: int, repeats: int) -> Iterator[Any]:
    os.environ.pop("SHARDWISE_LAYOUT", None)
    best = choose_plan(replace(arguments, layout="auto"))
    plans = tuple(replace(each, alternatives=()) for each in (best, *best.alternatives) if each.fits)[:top]
    yield Candidates(plans, device().type == "cuda")
    yield from try_plans(arguments, plans=_turn_order(plans, repeats), steps=steps)


def _turn_order(plans: Sequence[Plan], repeats: int) -> list[Plan]:
    """Each plan `repeats` times, in an order in which a steady drift of the machine's speed cancels."""
    return list(chain.from_iterable(islice(balanced_orders(plans), repeats)))


def _merged(turns: Sequence[TimedPlan]) -> TimedPlan:
    """One plan's turns as one trial. A plan that failed once has failed."""
    if turns[-1].failure:
        return turns[-1]
    return replace(turns[0], step_seconds=tuple(repeat for turn in turns for repeat in turn.step_seconds))


def _time_steps(step: Callable[[], Any], ranks: World, samples: int) -> tuple[float, ...]:
    """`samples` step times in seconds, each the slowest rank's."""

    def sample(steps: int) -> float:
        ranks.barrier("compare")
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        return max(ranks.all_gather_object("compare", time.perf_counter() - start)) / steps

    steps_per_sample = ceil(_SAMPLE_SECONDS / min(sample(1) for _ in range(_WARM_UP_STEPS)))
    return tuple(sample(steps_per_sample) for _ in range(samples))


def _failure_message(outcomes: Sequence[Any]) -> str:
    message = outcomes[-1] if outcomes and isinstance(outcomes[-1], str) else ""
    return message.partition("\n")[0] or "A rank failed. Its error is shown above."
