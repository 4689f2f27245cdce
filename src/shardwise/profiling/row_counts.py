"""Finding the numbers of rows that a loss takes, if it needs them in groups."""

from shardwise._torch_compat import is_fake
from shardwise.analysis.tracer import NeedsBackward, forward_only
from shardwise.model.probe import Probe, probing
from shardwise.model.workload import Workload


def find_row_counts(workload: Workload) -> tuple[int, ...]:
    """A few counts, ascending: the smallest group, some multiples of it, and the example's rows.

    The last is not tried: a loss that fails on its own example is reported by what follows.
    """
    total = workload.example_rows
    with probing(workload) as probe:
        divisors = (rows for rows in range(2, total // 2 + 1) if total % rows == 0)
        group = next((rows for rows in divisors if _takes(probe, rows)), total)
        groups = total // group
        larger = {group * count for count in (2, groups // 8, groups // 2) if 1 < count < groups}
        return tuple(sorted({group, total, *(rows for rows in larger if _takes(probe, rows))}))


def _takes(probe: Probe, rows: int) -> bool:
    """Too few rows may also leave the loss nothing to compare, so that it is a constant or NaN."""
    workload = probe.workload
    try:
        with forward_only(probe):
            loss, _ = workload.run(workload.sample(rows))
            return loss.requires_grad and (is_fake(loss) or bool(loss.isfinite()))
    except NeedsBackward:
        return _takes(probe.of(workload.merged()), rows)
    except Exception:
        return False
