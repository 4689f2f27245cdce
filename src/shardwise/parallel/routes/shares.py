"""The global batch, from the replicas' shares of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.data.batch_format import BatchFormat
from shardwise.data.tree import map_tensors, member_at, with_members
from shardwise.data.uncollated import Uncollated
from shardwise.errors import InputError
from shardwise.parallel.routes.replicas import ReplicaExchange
from shardwise.parallel.routes.task import Task
from shardwise.whole_batch.rows import Rows


def whole_batch(task: Task, exchange: ReplicaExchange, shares: Sequence[Any] | None) -> Any:
    """On the device. `shares` are the replicas' `outline`s, or None if the task has the global batch."""
    if shares is None:
        whole = task.whole.collated() if isinstance(task.whole, Uncollated) else task.whole
        return task.on_device(whole, is_shared=False)
    batch_format, sizes = task.model.workload.batch_format, task.rows_by_replica
    if 0 in sizes or any(isinstance(share, Uncollated) for share in shares):
        return task.on_device(joined(shares, sizes, batch_format), is_shared=False)
    own, changes = task.on_device(task.own, is_shared=False), {}
    for path, value, kind in batch_format.fields(own, sizes[exchange.part]):
        parts = [member_at(share, path) for share in shares]
        if kind == "rows" and isinstance(value, Tensor):
            exchange.is_ragged |= len({part.shape[1:] for part in parts}) > 1
            changes[path] = Rows(value, sizes, exchange)
        elif kind != "shared":
            changes[path] = task.on_device(_concatenated(parts, kind), is_shared=False)
    return with_members(own, changes)


def outline(share: Any, rows: int, batch_format: BatchFormat, *, keeps_rows: bool) -> Any:
    """What the other replicas need to know of a share. Without `keeps_rows`, only the shapes of its rows."""
    if isinstance(share, Uncollated):  # Its function may not be one that pickle takes.
        return Uncollated(
            outline(list(share.rows), rows, batch_format, keeps_rows=True), list, seed=share.seed
        )
    if share is not None and not keeps_rows:
        fields = (each for each in batch_format.fields(share, rows) if each.kind == "rows")
        share = with_members(
            share, {x.path: x.value.to("meta") for x in fields if isinstance(x.value, Tensor)}
        )
    # A view would be pickled with all of its base.
    return map_tensors(lambda tensor: tensor if tensor.is_meta else tensor.to("cpu", copy=True), share)


def joined(shares: Sequence[Any], sizes: Sequence[int], batch_format: BatchFormat) -> Any:
    present = [share for share, rows in zip(shares, sizes, strict=True) if rows]
    if len(present) == 1:
        return present[0]
    if isinstance(present[0], Uncollated):
        return Uncollated(
            [row for share in present for row in share.rows], present[0].collate, seed=present[0].seed
        )
    fields = (
        each for each in batch_format.fields(present[0], next(filter(None, sizes))) if each.kind != "shared"
    )
    return with_members(
        present[0],
        {x.path: _concatenated([member_at(each, x.path) for each in present], x.kind) for x in fields},
    )


def _concatenated(parts: list[Any], kind: str) -> Any:
    if kind == "items":
        return type(parts[0])(item for part in parts for item in part)
    is_array = kind == "rows" and isinstance(parts[0], Tensor | np.ndarray)
    if not is_array or len({part.shape[1:] for part in parts}) > 1:
        raise InputError(
            "The loss needs the whole batch, and the replicas' shares cannot be joined: they are packed, or "
            "padded to different lengths. Pad to a fixed length, or pass the global batch."
        )
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)
