"""`verify` for a script with its own loop: it runs again with plain models, and the two runs are compared."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch

from shardwise.errors import InputError
from shardwise.spec.quantities import counted
from shardwise.tools.loop_recorder import LoopRecorder, ModelRecord, Recording
from shardwise.tools.reference import Run
from shardwise.tools.verify import BATCH_NORM_NOTE, Baseline, VerifyResult, judge, rounding_of
from shardwise.tools.verify_errors import gradient_errors, tolerance_for

SEED = 0
"""Of every run, unless the script sets its own."""
_UNREPEATABLE = (
    "Two runs of the script on one device give different gradients or updates, so a layout cannot be checked "
    "against them. It seeds from the time, has a generator with no seed such as numpy's default_rng(), or "
    "its model draws from numpy or `random`. Give each a seed, or turn it off, while you verify."
)


def verify_loop(
    found: Recording, recorder: Callable[..., LoopRecorder], run: Callable[[LoopRecorder], Recording]
) -> list[VerifyResult]:
    """A result for each model that was trained.

    `found` is what `recorder()` recorded. `run` runs the script again, on as many ranks and from `SEED`.
    """
    reference = partial(recorder, is_reference=True)
    expected = run(reference())
    trained = [place for place, each in enumerate(expected.models) if each.steps]
    if trained != [place for place, each in enumerate(found.models) if each.steps]:
        raise InputError(
            f"The script trains other models under the layout than on one device. {_UNREPEATABLE}"
        )
    if not any(x is not None for place in trained for x in expected.models[place].gradients.values()):
        raise InputError(
            "On one device, no step had a finite gradient, so there is nothing to compare with. Give the "
            "script data that the model trains on."
        )

    def run_with_noise() -> Recording:
        runs = {place: (_run(found, place), _run(expected, place)) for place in trained}
        noise = {
            place + 1: rounding_of(*pair)
            for place, pair in runs.items()
            if _is_rounding(found.models[place], expected.models[place])
        }
        return run(reference(noise=noise))

    again, noisy = cache(lambda: run(reference(host_seed=1))), cache(run_with_noise)

    def result(place: int) -> VerifyResult:
        ours, theirs = found.models[place], expected.models[place]
        if ours.plan is None:
            raise InputError(
                f"The script stepped {ours.name} but made no training call of it, so no layout was used."
            )
        baseline = Baseline(
            expected=_run(expected, place),
            start=theirs.start,
            dtype=_coarsest_dtype(theirs),
            again=lambda: _run(again(), place),
            noisy=lambda: _run(noisy(), place),
            unrepeatable=_UNREPEATABLE,
        )
        name = ours.name if len(expected.models) == 1 else f"{ours.name} (model {place + 1})"
        plan, notes = replace(ours.plan, model=name), tuple(_notes(expected, theirs))
        return judge(_run(found, place), baseline, plan, theirs.steps, notes)

    return list(map(result, trained))


def _run(recording: Recording, place: int) -> Run:
    record = recording.models[place]
    return Run(record.gradients, recording.losses | record.norms, record.state)


def _coarsest_dtype(record: ModelRecord) -> torch.dtype:
    return max(record.dtypes | {torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)


def _is_rounding(ours: ModelRecord, theirs: ModelRecord) -> bool:
    """Whether the first gradients match."""
    dtype = _coarsest_dtype(theirs)
    errors = gradient_errors(ours.gradients, theirs.gradients, dtype)
    return all(each.relative_error <= tolerance_for(dtype) for each in errors)


def _notes(recording: Recording, record: ModelRecord) -> Iterator[str]:
    yield (
        f"The script's own loop ran on both sides, for {counted(len(recording.losses), 'backward')}. Inside "
        "the model, dropout was off and every row drew the same random numbers."
    )
    if record.has_batch_norm:
        yield BATCH_NORM_NOTE
    if record.plan is not None:
        yield "One device ran under the layout single, since plain PyTorch cannot run this model as given."
    for each in recording.models:
        if not each.steps:
            yield f"No optimizer stepped {each.name}, so only its effect on this model was compared."
