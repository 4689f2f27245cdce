"""Turns a link's description, or a network's rate, into curves of time by message size."""

import re
from itertools import accumulate, pairwise

from shardwise.errors import InputError
from shardwise.hardware.checked_table import CheckedTable
from shardwise.spec.cluster import Curve, Link

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "send")
CREDIT_KEYS = ("source", "estimated", "note")
LINK_KEYS = (
    *("name", "measured_devices", "busy_seconds_per_byte"),
    *("gb_per_s", "latency_us", "send_latency_us", "message_bytes", "bus_gb_per_s"),
    *OPERATIONS,
    *CREDIT_KEYS,
)

_WIRE_BYTES = tuple(float(4**power) for power in range(4, 19))
_RATE = re.compile(
    r"(?:(?P<ports>\d{1,3})\s*[x*\u00d7]\s*)?(?P<number>\d{1,9}(?:\.\d+)?)[\s-]*(?P<prefix>[kmgt])(?:iga|ega|era)?"
    r"(?P<unit>bits?|bytes?|be|b(?=ps|/s)|(?-i:b)|)\s*(?:ps|/s(?:ec)?)?",
    re.IGNORECASE,
)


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
    shouted_bits = text.rstrip().endswith("BPS")
    in_bytes = found["unit"].lower().startswith("byte") or (found["unit"] == "B" and not shouted_bits)
    return rate if in_bytes else rate / 8


def network_link(nominal_bytes_per_second: float, model: CheckedTable) -> Link:
    """The link between hosts that can each send at the nominal rate."""
    name = f"{nominal_bytes_per_second * 8 / 1e9:g} Gbit/s"
    curves = _straight_curves(nominal_bytes_per_second * model.number("sustained_share"), model)
    return Link(name, *curves, measured_devices=int(model.number("measured_devices")))


def read_link(name: str, table: CheckedTable) -> Link:
    devices = table.number("measured_devices", 2)
    if devices < 2 or not devices.is_integer():
        raise table.wrong("measured_devices", "a whole number, 2 or more")
    if any(operation in table for operation in OPERATIONS):
        curves = (
            _listed(table, "all_reduce"),
            _listed(table, "all_gather"),
            _listed(table, "reduce_scatter"),
            _listed(table, "send"),
        )
    elif "message_bytes" in table or "bus_gb_per_s" in table:
        curves = _bus_curves(table, devices)
    else:
        curves = _straight_curves(table.number("gb_per_s") * 1e9, table)
    return Link(table.text("name", name), *curves, int(devices), table.number("busy_seconds_per_byte", 0.0))


def _straight_curves(bytes_per_second: float, table: CheckedTable) -> tuple[Curve, Curve, Curve, Curve]:
    """`latency + bytes / rate`. The latency is an all-reduce's, whose ring has twice a gather's hops."""

    def line(latency_us: float) -> Curve:
        return Curve(_WIRE_BYTES, tuple(latency_us / 1e6 + size / bytes_per_second for size in _WIRE_BYTES))

    latency_us = table.number("latency_us")
    gather = line(latency_us / 2)
    return line(latency_us), gather, gather, line(table.number("send_latency_us", latency_us / 2))


def _bus_curves(table: CheckedTable, devices: float) -> tuple[Curve, Curve, Curve, Curve]:
    """From an all-reduce's bus bandwidth, which is wire bytes over seconds.

    A switch can do an all-reduce's sums, so the other operations are slower: they follow the same
    curve past its latency, stretched to reach `gb_per_s`.
    """
    message_bytes, rates = _points(table, "message_bytes", "bus_gb_per_s")
    wire_bytes = tuple(2 * size * (devices - 1) / devices for size in message_bytes)
    seconds = tuple(
        accumulate((size / (rate * 1e9) for size, rate in zip(wire_bytes, rates, strict=True)), max)
    )
    stretch = max(rates) / table.number("gb_per_s", max(rates))
    others = Curve(wire_bytes, tuple(seconds[0] + (each - seconds[0]) * stretch for each in seconds))
    return Curve(wire_bytes, seconds), others, others, others


def _listed(link: CheckedTable, operation: str) -> Curve:
    return Curve(*_points(link.table(operation, ("wire_bytes", "seconds")), "wire_bytes", "seconds"))


def _points(
    table: CheckedTable, sizes_key: str, values_key: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    sizes, values = table.numbers(sizes_key), table.numbers(values_key)
    if len(sizes) < 2 or any(earlier >= later for earlier, later in pairwise(sizes)):
        raise table.wrong(sizes_key, "two or more sizes, ascending")
    if len(values) != len(sizes):
        raise table.wrong(values_key, f"{len(sizes)} numbers, one for each of {sizes_key}")
    return sizes, values
