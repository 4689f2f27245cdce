"""Noticing which parameters some code writes, at no cost for each operator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from shardwise._torch_compat import data_intercepted, storage_key, version


@contextmanager
def writes_noticed(parameters: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """At the end, the list holds the name of each parameter that was written, or given other data.

    A version counter shows a write in place. Each `.data` has a counter of its own, so those are kept.
    """
    versions = list(map(version, parameters.values()))
    aliases: list[tuple[Tensor, Tensor]] = []
    given: set[int] = set()

    def on_set(parameter: Tensor, data: Tensor) -> None:
        if storage_key(parameter) != storage_key(data):
            given.add(id(parameter))

    written: list[str] = []
    try:
        with data_intercepted(lambda *pair: aliases.append(pair), on_set):
            yield written
    finally:
        given.update(id(owner) for owner, alias in aliases if not alias.is_inference() and version(alias))
        pairs = zip(parameters.items(), versions, strict=True)
        written += (name for (name, each), count in pairs if version(each) != count or id(each) in given)
