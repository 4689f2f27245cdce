"""Telling a lack of memory from other errors, so that set-up can try again with less."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from shardwise.errors import NoFitError
from shardwise.spec.precision import POLICIES, Precision

T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def unless_out_of_memory(attempt: Callable[[], T]) -> T | None:
    """`attempt()`, or None if it ran out of memory. What it held is then free again."""
    try:
        return attempt()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # Outside the handler, whose traceback holds the attempt's tensors.
    return None


@contextmanager
def shortage_explained(precision: Precision) -> Iterator[None]:
    """Turns an out-of-memory error into advice, for work that is already on the fewest rows."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        in_16_bits = ", precision='bf16'," if POLICIES[precision].half is None else ""
        raise NoFitError(
            "A device ran out of memory while it ran one layer on the fewest rows that the model accepts, "
            f"so the model cannot be measured. Use shorter rows{in_16_bits} or larger devices."
        ) from error
