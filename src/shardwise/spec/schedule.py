"""The order in which a pipeline rank works through its stages and microbatches.

The planner simulates these lists and the runtime executes them. Between two ranks, in each
direction, messages are consumed in the order in which they are sent. Every order here also runs to its
end when a rank cannot compute while one of its sends is unmatched, as happens when CUDA
synchronises the device on its own.
"""

from typing import NamedTuple


class Action(NamedTuple):
    """One microbatch's forward or backward through one stage."""

    stage: int
    microbatch: int
    backward: bool


def actions(schedule: str, pp: int, stages: int, microbatches: int, pp_rank: int) -> list[Action]:
    """What `pp_rank` does in one step. It runs the stages `pp_rank`, `pp_rank + pp` and so on."""
    if schedule == "interleaved" and pp > 1:
        return _interleaved(pp, stages, microbatches, pp_rank)
    warmup = live_microbatches(schedule, pp, microbatches, pp_rank)
    order = [Action(pp_rank, microbatch, backward=False) for microbatch in range(warmup)]
    for microbatch in range(microbatches):
        order.append(Action(pp_rank, microbatch, backward=True))
        if microbatch + warmup < microbatches:
            order.append(Action(pp_rank, microbatch + warmup, backward=False))
    return order


def live_microbatches(schedule: str, pp: int, microbatches: int, pp_rank: int) -> int:
    """The most microbatches whose activations each stage of `pp_rank` keeps at once."""
    return min(pp - pp_rank, microbatches) if schedule == "1f1b" or pp == 1 else microbatches


def _interleaved(pp: int, stages: int, microbatches: int, pp_rank: int) -> list[Action]:
    """Waves of `pp` microbatches circle the ranks, first all forwards and then all backwards.

    Alternating the two directions would hold fewer activations, but every rank on the circle would
    then compute with a send unmatched.
    """
    own = range(pp_rank, stages, pp)
    waves = [range(first, min(first + pp, microbatches)) for first in range(0, microbatches, pp)]
    return [
        Action(stage, microbatch, backward)
        for backward in (False, True)
        for wave in waves
        for stage in (reversed(own) if backward else own)
        for microbatch in wave
    ]
