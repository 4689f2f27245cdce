"""The devices and links that a cluster may name, matched as people and drivers spell them."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from shardwise.errors import InputError
from shardwise.hardware.checked_table import CheckedTable, nearest
from shardwise.hardware.links import CREDIT_KEYS, LINK_KEYS, network_link, parse_rate, read_link
from shardwise.spec.cluster import Device, Link
from shardwise.spec.quantities import parse_bytes

_DECORATION = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|oam|gpus?|hbm\d?e?(?!\d)|\b\d+ ?w\b")
_FORM = re.compile(r"(sxm)\d?(?!\d)|(pci)-?e")
_MEMORY = re.compile(r"(?<![a-z\d])([1-9]\d*) ?gi?b?(?![a-z\d])|(?<=\d)[- ]([1-9]\d)$")
_DEVICE_KEYS = (
    *("like", "name", "kind", "memory", "fp32_tflops", "bf16_tflops", "fp16_tflops", "memory_gb_per_s"),
    *("speed", "best_matmul_share", "link", "network"),
    *CREDIT_KEYS,
)


class _Variant(NamedTuple):
    name: str
    family: str
    form: str | None
    memory: str | None


def match_device(typed: str, names: Sequence[str]) -> list[str]:
    """Every one of `names`, which end in their memory, that `typed` may mean, in their order."""
    variants = [_variant(name) for name in names]
    rest, form, memory = _parts(typed)
    for family in sorted({variant.family for variant in variants}, key=len, reverse=True):
        # A capital S is no plural: it names another card, as in V100S.
        plural = "s|" if typed.endswith("s") else ""
        if found := re.fullmatch(rf"{family}(?:{plural}([1-9]\d*)gi?b?)?", rest):
            return _narrow(typed, [v for v in variants if v.family == family], form, memory or found[1])
    if rest in ("cpu", "cpus") or re.fullmatch(r"\d{1,3}", rest):
        raise InputError(
            f"{typed!r:.60} names no GPU. Write a count and a device, as in 8xH100. To plan for this host's "
            "own devices, leave the cluster out, or give the file from `shardwise probe -o cluster.toml`."
        )
    close = get_close_matches(rest, dict.fromkeys(variant.family for variant in variants), cutoff=0.4)
    nearest = [next(v.name for v in variants if v.family == family) for family in close] or names
    raise InputError(
        f"No device is known as {typed!r:.60}. The nearest known: {', '.join(nearest)}. "
        "For another, describe it in a cluster file, or run `shardwise probe -o cluster.toml` on it."
    )


def _narrow(typed: str, family: list[_Variant], form: str | None, memory: str | None) -> list[str]:
    matches = [
        variant.name
        for variant in family
        if (form is None or variant.form in (form, None)) and memory in (None, variant.memory)
    ]
    if not matches:
        known = ", ".join(variant.name for variant in family)
        raise InputError(f"No such variant as {typed!r:.60} is known. Use one of: {known}.")
    return matches


def _variant(name: str) -> _Variant:
    return _Variant(name, *_parts(name))


def _parts(name: str) -> tuple[str, str | None, str | None]:
    """The family, as letters and digits without makers' words; the form, SXM or PCIe; the gigabytes."""
    text = _DECORATION.sub(" ", name.casefold().replace("_", " ")).strip()
    form, memory = _FORM.search(text), _MEMORY.search(text)
    family = re.sub(r"[^a-z0-9]", "", _FORM.sub(" ", _MEMORY.sub(" ", text, count=1)))
    return family, form and (form[1] or form[2]), memory and (memory[1] or memory[2])


@dataclass(frozen=True)
class Part:
    """A device, with what usually connects it."""

    device: Device
    link: str | None
    network: str | None
    assumptions: tuple[str, ...]


@cache
def built_in() -> CheckedTable:
    text = files("shardwise.hardware").joinpath("catalogue.toml").read_text(encoding="utf-8")
    return CheckedTable(tomllib.loads(text), "The catalogue")


class Catalogue:
    def __init__(self, own: CheckedTable | None = None) -> None:
        """`own` is a cluster file, whose `devices` and `links` come before ours."""
        own = own or CheckedTable({}, "")
        self._own_devices, self._own_links = own.table("devices"), own.table("links")
        # A slip in an entry is reported even if no host uses it.
        self._parts = {_fold(name): _read_part(name, self._own_devices) for name in self._own_devices.values}
        for name in self._own_links.values:
            self.link(name)

    def part(self, typed: str) -> Part:
        if _fold(typed) not in self._parts:
            self._parts[_fold(typed)] = self._built_in_part(typed)
        return self._parts[_fold(typed)]

    def link(self, typed: str) -> Link:
        found = self._link_table(typed)
        if found is None:
            known = [*self._own_links.values, *built_in().table("links").values]
            raise InputError(f"No link is known as {typed!r:.60}. {nearest(typed, known)}")
        return read_link(*found)

    def is_estimated(self, link: str) -> bool:
        found = self._link_table(link)
        return found is not None and "gb_per_s" in found[1].texts("estimated")

    def network(self, typed: str) -> Link:
        """The link of that name, or a network of that rate."""
        if self._link_table(typed):
            return self.link(typed)
        return network_link(parse_rate(typed), built_in().table("network"))

    def _link_table(self, typed: str) -> tuple[str, CheckedTable] | None:
        for links in (self._own_links, built_in().table("links")):
            for name in links.values:
                if _fold(name) == _fold(typed):
                    return name, links.table(name, LINK_KEYS)
        return None

    def _built_in_part(self, typed: str) -> Part:
        devices = built_in().table("devices")
        try:
            name, *others = match_device(typed, list(devices.values))
        except InputError as error:
            if not self._own_devices.values:
                raise
            raise InputError(f"{error} The file defines: {', '.join(self._own_devices.values)}.") from None
        return _read_part(name, devices, *_taken_as(typed, name, others))


def _taken_as(typed: str, name: str, others: list[str]) -> list[str]:
    return [f"{typed} is taken as {name}, not {' or '.join(others)}."] if others else []


def _fold(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _read_part(name: str, devices: CheckedTable, *assumptions: str) -> Part:
    table = devices.table(name, _DEVICE_KEYS)
    if "like" in table:
        ours = built_in().table("devices")
        model, *others = match_device(table.text("like"), list(ours.values))
        assumptions = (*assumptions, *_taken_as(table.text("like"), model, others))
        inherited = ours.values[model]
        inherited = ours.values.get(inherited.get("like"), {}) | inherited
        estimated = [key for key in inherited.get("estimated", ()) if key not in table]
        table = CheckedTable(inherited | {"estimated": estimated} | table.values, table.place)
    if any(key.endswith("_tflops") for key in table.texts("estimated")):
        assumptions = (*assumptions, f"Some of the compute rates of {name} are estimates.")
    link, network = (table.text(key) if key in table else None for key in ("link", "network"))
    return Part(_read_device(name, table), link, network, assumptions)


def _read_device(name: str, table: CheckedTable) -> Device:
    kind = table.text("kind", "cuda")
    if kind not in ("cuda", "cpu"):
        raise table.wrong("kind", '"cuda" or "cpu"')
    bf16, fp16 = (
        table.number(key) * 1e12 if key in table else None for key in ("bf16_tflops", "fp16_tflops")
    )
    return Device(
        name=table.text("name", name),
        kind="cpu" if kind == "cpu" else "cuda",
        memory_bytes=_memory_bytes(table),
        fp32_flops=table.number("fp32_tflops") * 1e12,
        bf16_flops=bf16,
        fp16_flops=fp16,
        memory_bytes_per_second=table.number("memory_gb_per_s") * 1e9,
        speed=table.number("speed", 1.0),
        best_matmul_share=table.number("best_matmul_share", Device.best_matmul_share),
    )


def _memory_bytes(table: CheckedTable) -> int:
    wrong = table.wrong("memory", 'a size with a unit, such as "24GiB"')
    memory = table.values.get("memory")
    if not isinstance(memory, int | str):
        raise wrong
    try:
        memory_bytes = parse_bytes(memory)
    except InputError:
        raise wrong from None
    if memory_bytes < 2**20:  # `memory = 24` means gigabytes to its writer.
        raise wrong
    return memory_bytes
