"""How a layout holds each unit's weights between that unit's forward and its backward."""

from typing import NamedTuple

from shardwise.planning.holdings import Holdings
from shardwise.planning.ranges import Array


class Gathering(NamedTuple):
    sharded: bool
    reshards: bool
    """`fsdp` frees what it has gathered after each use."""
    recasts: bool
    """Backward casts a weight to 16 bits again, where autocast's copy would have been kept."""

    def recast_bytes(self, holdings: Holdings) -> Array:
        return (holdings.sharded_copy_bytes if self.sharded else holdings.copy_bytes) * self.recasts

    def unsaved_bytes(self, holdings: Holdings) -> Array:
        """Of the 16-bit copies that one device would save."""
        unsaved: Array = self.recast_bytes(holdings) + holdings.spared_copy_bytes * self.sharded
        return unsaved
