from collections import Counter

import pytest

from shardwise.spec.rounds import count_rounds, rounds_of


@pytest.mark.parametrize("size", [*range(1, 35), 1000, 1024, 1025])
def test_every_rank_hears_of_all_in_order_within_the_counted_rounds(size):
    rounds = [rounds_of(rank, size) for rank in range(size)]
    assert max(map(len, rounds)) == count_rounds(size)
    sent = Counter((rank, to) for rank in range(size) for each in rounds[rank] for to in each.targets)
    assert sent == Counter((each.source, rank) for rank in range(size) for each in rounds[rank])
    assert all(len(each.targets) <= 2 for own in rounds for each in own)
    known = [[rank] for rank in range(size)]
    for left in range(count_rounds(size), 0, -1):  # A rank with fewer rounds sits out the first.
        before = list(known)
        for rank in (rank for rank in range(size) if len(rounds[rank]) >= left):
            source = rounds[rank][-left].source
            assert rank in rounds[source][-left].targets
            known[rank] = before[min(rank, source)] + before[max(rank, source)]
    assert known == [list(range(size))] * size
