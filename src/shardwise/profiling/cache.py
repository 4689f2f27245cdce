"""Keeping measured costs in the user's cache folder. Any trouble with it means measuring again."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise.analysis.analyse import ModelAnalysis
from shardwise.analysis.full_precision import fp32_precisions
from shardwise.data.tree import tensors_in
from shardwise.errors import InputError
from shardwise.model.tensor_parallel_plan import TensorParallelPlan
from shardwise.model.units import signature
from shardwise.model.workload import Workload
from shardwise.profiling.segments import Costs
from shardwise.spec import profile
from shardwise.spec.files import read_small_text, write_atomically

VERSION = 1
_MAX_BYTES = 64 * 2**20
_MOST_ENTRIES = 500
_CLASSES = {
    each.__name__: each
    for each in (
        *(Costs, profile.Segment, profile.Work, profile.Operator, profile.ByRows, profile.Collective),
        *(profile.OptimizerCost, profile.Timings, profile.SegmentTime),
    )
}


def entry_name(
    workload: Workload, analysis: ModelAnalysis, tp_plan: TensorParallelPlan, setting: object
) -> str:
    """Equal for jobs that cost the same. The traced operators stand for the model's and the loss's code."""
    assert analysis.trace is not None
    description = (
        (VERSION, torch.__version__, fp32_precisions(), workload.precision, setting),
        [
            (node.operator, [(each.shape, each.dtype) for each in node.inputs])
            for node in analysis.trace.nodes
        ],
        (
            analysis.structure.calls,
            analysis.structure.cuts,
            analysis.structure.parameters,
            signature(workload.model),
        ),
        [(tensor.shape, tensor.dtype) for tensor in tensors_in(workload.example)],
        (type(workload.optimizer), [_choices(group) for group in workload.optimizer.param_groups]),
        (sorted(map(str, tp_plan.divided_operators)), tp_plan.segment_exchanges),
    )
    return _checksum(repr(description))


def read_costs(name: str) -> Costs | None:
    with suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
        header, body = read_small_text(_folder() / f"{name}.jsonl", "profile", _MAX_BYTES).splitlines()
        if json.loads(header) == _header(name, body):
            costs = json.loads(body, object_hook=_decode)
            return costs if isinstance(costs, Costs) else None
    return None


def write_costs(name: str, costs: Costs) -> None:
    body = json.dumps(costs, default=_encode, separators=(",", ":"))
    with suppress(OSError, RuntimeError, InputError):  # No home folder, or one that is read-only or full.
        _folder().mkdir(parents=True, exist_ok=True)
        write_atomically(_folder() / f"{name}.jsonl", f"{json.dumps(_header(name, body))}\n{body}\n")
        entries = sorted(_folder().glob("*.jsonl"), key=lambda path: path.stat().st_mtime)
        for path in entries[:-_MOST_ENTRIES]:
            path.unlink()


def _folder() -> Path:
    if chosen := os.environ.get("SHARDWISE_CACHE"):
        return Path(chosen) / "shardwise-profiles"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise-profiles"


def _choices(group: dict[str, Any]) -> list[object]:
    """Whether a setting is on changes an update's cost. Its value does not, and the rate's may be zero."""
    switches = (key for key, value in group.items() if isinstance(value, int | float) and "lr" not in key)
    return [len(group["params"]), *((key, bool(group[key])) for key in switches)]


def _header(name: str, body: str) -> dict[str, object]:
    return {"version": VERSION, "name": name, "checksum": _checksum(body)}


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _encode(value: Any) -> dict[str, list[Any]]:
    assert is_dataclass(value)
    return {type(value).__name__: [getattr(value, field.name) for field in fields(value)]}


def _decode(entry: dict[str, list[Any]]) -> object:
    [(name, values)] = entry.items()
    return _CLASSES[name](*_tuples(values))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
