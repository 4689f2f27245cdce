"""Telling a lack of memory from other errors, so that set-up can try again with less."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from shardwise.errors import NoFitError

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
def shortage_explained() -> Iterator[None]:
    """For work that is already on the fewest rows."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise NoFitError(
            "A device ran out of memory while it ran one layer on the fewest rows that the model accepts, "
            "so the model cannot be measured. Use shorter rows, precision='bf16', or larger devices."
        ) from error
