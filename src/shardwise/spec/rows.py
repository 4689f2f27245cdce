"""Dividing a batch's rows among replicas or microbatches."""

from collections.abc import Sequence


def split_rows(rows: int, shares: Sequence[float], min_rows: int = 1) -> list[int]:
    """Whole rows in proportion to `shares`. Earlier parts get the extras.

    Each part is empty or has at least `min_rows`, unless all the rows together are fewer.
    """
    by_share = sorted(range(len(shares)), key=lambda part: -shares[part])
    working = by_share[: max(1, rows // min_rows)]
    while True:
        counts = _apportion(rows, [shares[part] for part in working])
        if len(working) == 1 or all(count == 0 or count >= min_rows for count in counts):
            break
        working.pop()
    split = [0] * len(shares)
    for part, count in zip(working, counts, strict=True):
        split[part] = count
    return split


def _apportion(rows: int, shares: Sequence[float]) -> list[int]:
    """Rounds down, then gives each spare row to the part that would finish first with it."""
    total = sum(shares)
    counts = [int(rows * share / total + 1e-9) for share in shares]
    by_finish = sorted(range(len(shares)), key=lambda part: (counts[part] + 1) / max(shares[part], 1e-12))
    for part in by_finish[: rows - sum(counts)]:
        counts[part] += 1
    return counts
