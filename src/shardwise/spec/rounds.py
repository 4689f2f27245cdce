"""The rounds in which all ranks combine small values. The runtime follows them, and the planner counts them.

The ranks are halved again and again. In each round, from the smallest blocks up, the two halves of a block
swap what they have combined so far.
"""

from typing import NamedTuple


class Round(NamedTuple):
    source: int
    """The rank in the other half that this one hears from."""
    targets: tuple[int, ...]
    """Those that hear from this one: one, or none or two where the halves are unequal."""


def count_rounds(ranks: int) -> int:
    """Of one reduction: ceil(log2(ranks))."""
    return (ranks - 1).bit_length()


def rounds_per_step(ranks: int, working_ranks: int) -> int:
    """All `ranks` agree on the batch, and later on the result. One working rank does both at once."""
    return count_rounds(ranks) * (1 if working_ranks == 1 else 2)


def rounds_of(rank: int, ranks: int) -> list[Round]:
    rounds, block = [], range(ranks)
    while len(block) > 1:
        lower, upper = block[: len(block) // 2], block[len(block) // 2 :]
        block, other = (lower, upper) if rank in lower else (upper, lower)
        index = rank - block.start
        rounds.append(Round(other[index % len(other)], tuple(other[index :: len(block)])))
    return rounds[::-1]
