"""Plans as JSON. Reading builds nothing but our own dataclasses, and checks every value."""

import json
import os
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from itertools import pairwise
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from shardwise.errors import InputError
from shardwise.spec.files import read_small_text, write_atomically
from shardwise.spec.layout import DEGREES
from shardwise.spec.plan import Plan

VERSION = 2
MAX_FILE_BYTES = 16 * 2**20
_DERIVED = ("peak_bytes", "tensor_bytes", "fits")
"""Written for other programs to read, and worked out afresh here."""


def inconsistency(plan: Plan) -> str | None:
    layout, stages = plan.layout, plan.stages
    rounds, spare = divmod(len(stages), layout.pp)
    interleaved = layout.schedule == "interleaved" and layout.pp > 1
    if spare or (rounds < 2 if interleaved else rounds != 1):
        return f"it has {len(stages)} stages, which do not suit {layout}"
    in_order = all(earlier.stop == later.start for earlier, later in pairwise(stages))
    calls = range(stages[-1].stop)
    checks = (
        (
            stages[0].start == 0 and in_order and all(stage.start < stage.stop for stage in stages),
            "its stages do not follow one another",
        ),
        (layout.devices <= plan.devices, f"{layout} needs more than its {plan.devices} devices"),
        (
            len(plan.shares) == layout.replicas
            and min(plan.shares) >= 0
            and abs(sum(plan.shares) - 1) < 1e-3,
            f"its shares are not {layout.replicas} parts that add up to 1",
        ),
        (
            sorted(plan.axes) == sorted(DEGREES)
            and plan.axes[-1] == "tp"
            and plan.axes.index("dp") < plan.axes.index("fsdp"),
            "its axes are not pp, dp, fsdp and tp, with dp before fsdp and tp last",
        ),
        (all(call in calls for call in plan.recomputed), "it recomputes calls that no stage has"),
        (
            bool(plan.recomputed) == bool(layout.recompute),
            f"the calls that it recomputes do not suit {layout}",
        ),
        (len(plan.memory) == layout.pp, f"it has memory figures for {len(plan.memory)} positions"),
        (
            min(
                plan.bucket_bytes,
                plan.batch_size,
                plan.step_seconds,
                *(each.limit_bytes for each in plan.memory),
            )
            > 0,
            "its bucket size, batch size, step time and memory limits are not all positive",
        ),
    )
    return next((problem for holds, problem in checks if not holds), None)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {"version": VERSION, **_encode(plan)}


def write_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    write_atomically(path, json.dumps(plan_to_json(plan), indent=1) + "\n")


def read_plan(path: str | os.PathLike[str]) -> Plan:
    text = read_small_text(path, "plan file", MAX_FILE_BYTES)
    remedy = "Write it again with `shardwise plan -o`."
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a plan file, or is damaged: it is not JSON ({error}). {remedy}"
        ) from None
    version = content.pop("version", None) if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a plan file: it has no format version. {remedy}")
    if version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this shardwise reads up to {VERSION}. "
            "Upgrade shardwise, or plan again with this one."
        )
    try:
        plan: Plan = _decode(Plan, _from_version_1(content) if version == 1 else content, "plan")
    except (InputError, RecursionError) as error:
        raise InputError(f"The plan file {path} is damaged: {str(error).rstrip('.')}. {remedy}") from None
    if broken := next(filter(None, map(inconsistency, (plan, *plan.alternatives))), None):
        raise InputError(f"The plan file {path} is damaged: {broken}. {remedy}")
    return plan


def _from_version_1(plan: Any) -> Any:
    """It had no `reshard`, which it always did, and did not record the weights' types."""
    match plan:
        case {"layout": dict(layout), "alternatives": list(alternatives)}:
            others = [_from_version_1(each) for each in alternatives]
            return {"weight_types": [], **plan, "layout": {"reshard": 1, **layout}, "alternatives": others}
    return plan


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if not is_dataclass(value):
        return value
    names = [field.name for field in fields(value)]
    if isinstance(value, Plan):
        names = list(dict.fromkeys(("layout", "step_seconds", *_DERIVED, *names)))
    return {name: _encode(getattr(value, name)) for name in names}


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_decode(kinds[at], item, f"{where}[{at}]") for at, item in enumerate(value))
    elif is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where)
    elif origin is Literal:
        if value in arguments:
            return value
    elif kind in (int, float):
        if type(value) in (int, kind) and 0 <= value < 2**63:
            return kind(value)
    elif type(value) is kind:
        return value
    raise InputError(f"{where} cannot be {value!r:.60}")


def _decode_fields(kind: Any, value: dict[str, Any], where: str) -> Any:
    kinds = _field_kinds(kind)
    for key in value:
        if key not in kinds and not (kind is Plan and key in _DERIVED):
            hint = "".join(f" (did you mean {name}?)" for name in get_close_matches(key[:60], kinds, n=1))
            raise InputError(f"{where} has the unknown key {key!r:.60}{hint}")
    if missing := [name for name in kinds if name not in value]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    return kind(**{name: _decode(kinds[name], value[name], f"{where}.{name}") for name in kinds})


@cache
def _field_kinds(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
