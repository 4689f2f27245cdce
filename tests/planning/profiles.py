"""Small profiles and clusters with round figures, for planning without torch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardwise.spec.cluster import Cluster, Curve, Device, Link
from shardwise.spec.profile import (
    ByRows,
    Collective,
    Operator,
    OptimizerCost,
    PartCost,
    Profile,
    Segment,
    SegmentTime,
    TensorSplit,
    Timings,
)
from shardwise.spec.structure import Call, Cut, ParameterSpec, Structure

MIB = 2**20
GIB = 2**30
ADAMW = OptimizerCost("AdamW", state_ratio=2, scratch_ratio=0, updates_all_at_once=False)
CPU = Device("CPU", "cpu", 8 * GIB, 5e10, 5e10, 5e10, 1e10)


@dataclass(frozen=True)
class Layer:
    """All but the weights are for one row. The backward takes twice the forward."""

    flops: float
    weight_bytes: int
    saved_bytes: int
    output_bytes: int
    splittable: bool = False


def counted(layers: Sequence[Layer], rows: int, *, half: bool = False, heads: int = 8) -> Profile:
    names = [f"layers.{index}" for index in range(len(layers))]
    structure = Structure(
        calls=tuple(Call(name, index, True, False) for index, name in enumerate(names)),
        cuts=(Cut(refusal="nothing comes before it"), *(Cut() for _ in layers[1:])),
        parameters=tuple(
            ParameterSpec(f"{name}.{part}", (layer.weight_bytes // 16,), 4, True, (index,), name)
            for index, (name, layer) in enumerate(zip(names, layers, strict=True))
            for part in "abcd"
        ),
        dense_slots=frozenset(),
        changed_buffers=(),
        batch_norm=False,
        min_rows=1,
    )
    divided = frozenset(each.name for each in structure.parameters if layers[each.segments[0]].splittable)
    entries = [0, *(layer.output_bytes for layer in layers)]
    return Profile(
        model="Stack",
        structure=structure,
        segments=tuple(_segment(layer, entry, half) for layer, entry in zip(layers, entries, strict=False)),
        optimizer=ADAMW,
        precision="bf16" if half else "fp32",
        example_rows=rows,
        batch_bytes=ByRows(per_row=64),
        constant_bytes=0,
        tensor_split=TensorSplit(divided, ((heads, "heads of layers.0"),) if divided else ()),
    )


def timed(layers: Sequence[Layer], rows: int, flops_per_second: float, fixed_seconds: float) -> Profile:
    """As if measured on a device where each forward also costs `fixed_seconds`."""

    def times(layer: Layer, count: int) -> SegmentTime:
        forward = fixed_seconds + count * layer.flops / flops_per_second
        return SegmentTime(forward, 2 * forward, 0.0, 0.0)

    sizes = (1, rows)
    segments = tuple(tuple(times(layer, count) for layer in layers) for count in sizes)
    return replace(counted(layers, rows), timings=Timings(sizes, segments, 1.2e-9, 1e-5, 5e9))


def transformer(layers: int, width: int, tokens: int, rows: int) -> Profile:
    block = Layer(
        24 * width**2 * tokens, 48 * width**2, 34 * width * tokens, 2 * width * tokens, splittable=True
    )
    return counted([block] * layers, rows, half=True)


def random_layers(generator: random.Random, count: int) -> list[Layer]:
    def size(most: int) -> int:
        return 16 * generator.randint(most // 160, most // 16)

    splittable = generator.random() < 0.5
    return [Layer(size(10**9), size(40 * MIB), size(16 * MIB), size(MIB), splittable) for _ in range(count)]


def link(bytes_per_second: float, latency_seconds: float = 1e-4, busy_seconds_per_byte: float = 0.0) -> Link:
    sizes = (1.0, float(GIB))
    curve = Curve(sizes, tuple(latency_seconds + size / bytes_per_second for size in sizes))
    return Link("link", curve, curve, curve, curve, 2, busy_seconds_per_byte)


LOOPBACK = link(1e9, busy_seconds_per_byte=8e-10)
GIGABIT = link(1.25e8, busy_seconds_per_byte=8e-10)


def cpus(
    speeds: Sequence[float], within: Link = LOOPBACK, *, per_host: int = 64, between: Link = GIGABIT
) -> Cluster:
    devices = tuple(replace(CPU, speed=speed) for speed in speeds)
    hosts = tuple(rank // per_host for rank in range(len(devices)))
    return Cluster(
        f"{len(devices)} x CPU", devices, hosts, within, between if hosts[-1] else None, measured=True
    )


def _segment(layer: Layer, entry_bytes: int, half: bool) -> Segment:
    moved = ByRows(layer.weight_bytes / 4, layer.saved_bytes / 4)
    product = Operator("matmul", 4, ByRows(per_row=layer.flops / 4), moved, half, layer.splittable)
    saved, entry = ByRows(per_row=layer.saved_bytes), ByRows(per_row=entry_bytes)
    divided = ByRows(per_row=0.7 * layer.saved_bytes * layer.splittable)
    scratch = ByRows(per_row=layer.saved_bytes + 2 * layer.output_bytes)
    unit = PartCost((product,), (product, product), saved, divided, entry, scratch, scratch)
    output = ByRows(per_row=layer.output_bytes)
    collectives = tuple(
        Collective("all_reduce", output, backward) for backward in (False, True) * 2 * layer.splittable
    )
    return Segment(unit, PartCost(), entry, entry, collectives)
