"""Turns a link's description, or a network's rate, into curves of time by message size."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import TypedDict

from shardwise.errors import InputError
from shardwise.hardware.schema import LinkEntry, NetworkEntry
from shardwise.spec.cluster import Curve, Link

_WIRE_BYTES = tuple(float(4**power) for power in range(4, 19))
_RATE = re.compile(
    r"(?:(?P<ports>\d{1,3})\s*[x*\u00d7]\s*)?(?P<number>\d{1,9}(?:\.\d+)?)[\s-]*(?P<prefix>[kmgt])(?:iga|ega|era)?"
    r"(?P<unit>bits?|bytes?|be|b(?=ps|/s)|(?-i:b)|)\s*(?:ps|/s(?:ec)?)?",
    re.IGNORECASE,
)


class _Curves(TypedDict):
    all_reduce: Curve
    all_gather: Curve
    reduce_scatter: Curve
    send: Curve


def parse_rate(text: str) -> float:
    """Bytes a second, from `100Gbit`, `100 Gbps`, `25GbE`, `8x400Gb/s` or `12.5GB/s`."""
    found = _RATE.fullmatch(text.strip())
    if not found or float(found["number"]) * int(found["ports"] or 1) == 0:
        raise InputError(
            f"{text!r:.60} is not a network's rate. Give what one host can send, with a unit: "
            "100Gbit, 100 Gbps or 12.5GB/s."
        )
    rate = (
        int(found["ports"] or 1)
        * float(found["number"])
        * 1000.0 ** ("kmgt".index(found["prefix"].lower()) + 1)
    )
    is_uppercase_bps = text.rstrip().endswith("BPS")
    in_bytes = found["unit"].lower().startswith("byte") or (found["unit"] == "B" and not is_uppercase_bps)
    return rate if in_bytes else rate / 8


def network_link(nominal_bytes_per_second: float, model: NetworkEntry) -> Link:
    """The link between hosts that can each send at the nominal rate."""
    curves = _linear_curves(
        nominal_bytes_per_second * model.sustained_share, model.latency_us, model.send_latency_us
    )
    name = f"{nominal_bytes_per_second * 8 / 1e9:g} Gbit/s"
    return Link(name, **curves, measured_devices=model.measured_devices)


def build_link(key: str, entry: LinkEntry) -> Link:
    """The link that a file describes under `[links.KEY]`."""
    return Link(
        name=key if entry.name is None else entry.name,
        **_curves(entry),
        measured_devices=int(entry.measured_devices),
        busy_seconds_per_byte=entry.busy_seconds_per_byte,
        communicator_bytes=entry.communicator_bytes,
    )


def _curves(entry: LinkEntry) -> _Curves:
    if entry.all_reduce and entry.all_gather and entry.reduce_scatter and entry.send:
        return _Curves(
            all_reduce=Curve(entry.all_reduce.wire_bytes, entry.all_reduce.seconds),
            all_gather=Curve(entry.all_gather.wire_bytes, entry.all_gather.seconds),
            reduce_scatter=Curve(entry.reduce_scatter.wire_bytes, entry.reduce_scatter.seconds),
            send=Curve(entry.send.wire_bytes, entry.send.seconds),
        )
    if entry.message_bytes and entry.bus_gb_per_s:
        return _bus_curves(entry.message_bytes, entry.bus_gb_per_s, entry.measured_devices, entry.gb_per_s)
    assert entry.gb_per_s is not None
    assert entry.latency_us is not None
    return _linear_curves(entry.gb_per_s * 1e9, entry.latency_us, entry.send_latency_us)


def _linear_curves(bytes_per_second: float, latency_us: float, send_latency_us: float | None) -> _Curves:
    """`latency + bytes / rate`. The latency is an all-reduce's, whose ring has twice an all-gather's hops."""

    def line(start_us: float) -> Curve:
        return Curve(_WIRE_BYTES, tuple(start_us / 1e6 + size / bytes_per_second for size in _WIRE_BYTES))

    one_way, send = line(latency_us / 2), line(send_latency_us or latency_us / 2)
    return _Curves(all_reduce=line(latency_us), all_gather=one_way, reduce_scatter=one_way, send=send)


def _bus_curves(
    message_bytes: Sequence[float], bus_gb_per_s: Sequence[float], devices: float, gb_per_s: float | None
) -> _Curves:
    """Curves from an all-reduce's bus bandwidth, which is wire bytes over seconds.

    A switch can do an all-reduce's sums, so the other operations are slower: they follow the same
    curve past its latency, stretched to reach `gb_per_s`.
    """
    wire_bytes = tuple(2 * size * (devices - 1) / devices for size in message_bytes)
    seconds = tuple(
        accumulate((size / (rate * 1e9) for size, rate in zip(wire_bytes, bus_gb_per_s, strict=True)), max)
    )
    stretch = max(bus_gb_per_s) / gb_per_s if gb_per_s else 1.0
    other = Curve(wire_bytes, tuple(seconds[0] + (each - seconds[0]) * stretch for each in seconds))
    return _Curves(all_reduce=Curve(wire_bytes, seconds), all_gather=other, reduce_scatter=other, send=other)
