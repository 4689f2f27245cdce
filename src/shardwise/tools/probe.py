"""Measures the devices and links at hand, well enough to keep the figures in a file."""

from collections.abc import Iterator

from shardwise.distributed.world import world
from shardwise.profiling.machine import measure_cluster
from shardwise.spec.cluster import Cluster


def probe() -> Iterator[Cluster]:
    yield measure_cluster(world(), thorough=True)
