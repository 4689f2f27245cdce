"""The state around the model: each rank's RNG state, and the scheduler."""

from typing import Any

import numpy as np
import torch

from shardwise.data.rng_state import RNGState


def capture_generators(device: torch.device) -> dict[str, Any]:
    state = RNGState(device)
    version, words, spare_draw = state.python
    python = (version, np.array(words, dtype="<u4"), spare_draw)  # Half the size as an array.
    return {"torch": state.torch, "python": python, "numpy": state.numpy}


def restore_generators(saved: dict[str, Any], device: torch.device) -> None:
    """A GPU's generator is restored only from a checkpoint that has one."""
    state = RNGState(device)
    version, words, spare_draw = saved["python"]
    state.python, state.numpy = (version, tuple(words.tolist()), spare_draw), saved["numpy"]
    state.torch = saved["torch"][: len(state.torch)] + state.torch[len(saved["torch"]) :]
    state.restore()


def describe_scheduler(scheduler: Any) -> dict[str, Any] | None:
    if scheduler is None:
        return None
    return {"class": type(scheduler).__name__, "state": _without_functions(scheduler.state_dict())}


def _without_functions(state: Any) -> Any:
    """A hand-written scheduler may keep its curve as an attribute. The script builds that again."""
    if type(state) is list:
        return [_without_functions(item) for item in state]
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    return state
