"""The rounds in which all ranks combine small values. The runtime follows them, and the planner counts them.

This is recursive doubling. The ranks are halved again and again. In each round, from the smallest blocks up,
the two halves of a block swap what they have combined so far.
"""

from typing import NamedTuple


class Round(NamedTuple):
    """Whom one rank receives from and sends to in one round."""

    source: int
    """The rank in the other half that this one receives from."""
    targets: tuple[int, ...]
    """Those that it sends to: one, or none or two where the halves are unequal."""


def count_rounds(ranks: int) -> int:
    """The rounds of one reduction: ceil(log2(ranks))."""
    return (ranks - 1).bit_length()


def rounds_per_step(ranks: int, working_ranks: int) -> int:
    """Two reductions among all `ranks`, on the batch and on the result. With one working rank, only one."""
    return count_rounds(ranks) * (1 if working_ranks == 1 else 2)


def rounds_of(rank: int, ranks: int) -> list[Round]:
    """One rank's part in a reduction, in order."""
    rounds, block = [], range(ranks)
    while len(block) > 1:
        lower, upper = block[: len(block) // 2], block[len(block) // 2 :]
        block, other = (lower, upper) if rank in lower else (upper, lower)
        index = rank - block.start
        rounds.append(Round(other[index % len(other)], tuple(other[index :: len(block)])))
    return rounds[::-1]
