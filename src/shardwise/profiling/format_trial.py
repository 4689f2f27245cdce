"""Settling on a reading of the example's rows that the loss can run on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from shardwise.data.batch_format import BatchFormat, opaque
from shardwise.distributed.errors import RemoteTraceback, is_lost_contact
from shardwise.errors import NoFitError, RankError, ShardwiseError
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.workload import Workload

T = TypeVar("T")


def with_first_working_format(
    workload: Workload, formats: Sequence[BatchFormat], attempt: Callable[[Workload], T]
) -> T:
    """`attempt`'s result under the first format on whose slices it does not fail, or else on opaque batches.

    Equal lengths may be chance, as in a graph's square adjacency matrix, and only the loss can show that.
    If it fails on the whole example too, that error is raised.
    """
    first: Exception | None = None
    for batch_format in formats:
        try:
            return attempt(replace(workload, batch_format=batch_format))
        except Exception as error:
            if batch_format.refusal or not _may_come_from_slicing(error):
                raise
            first = first or error
    found = f"{type(first).__name__}: {first!s:.200}".rstrip(".")
    why = f"set-up fails on some rows of the example ({found}), but not on all of it, so its rows may not be"
    whole = opaque(f"{why} where they seem")
    try:
        return attempt(replace(workload, batch_format=whole))
    except NoFitError:
        assert first is not None
        raise first from first.__cause__


def _may_come_from_slicing(error: Exception) -> bool:
    """The same on every rank, since `World` raises one rank's error on all."""
    if is_lost_contact(error) or is_out_of_memory(error):
        return False
    could_not_be_pickled = type(error) is RankError and isinstance(error.__cause__, RemoteTraceback)
    return could_not_be_pickled or not isinstance(error, ShardwiseError)
