"""When `fsdp` gathers a unit's parameters. The runtime follows these rules, and the planner prices them."""

from collections.abc import Sequence
from itertools import accumulate

UNITS_IN_FLIGHT = 2
"""The unit that runs, and the next one, which is being gathered."""
_MOST_KEPT = 3
"""A language model ends in a block, a norm and a head."""


def kept_for_backward(gathered_bytes: Sequence[float]) -> int:
    """How many of a forward's last calls keep their parameters, if backward follows at once.

    Backward needs those first, when no compute could hide their all-gather. Together they take no more
    memory than the units in flight do.
    """
    room_bytes = UNITS_IN_FLIGHT * max(gathered_bytes, default=0)
    return sum(total <= room_bytes for total in accumulate(reversed(gathered_bytes[-_MOST_KEPT:])))
