"""Replicas and microbatches get about equal tokens, and every row once."""

import random
from itertools import chain

import pytest

from shardwise.data.dealing import Dealer
from shardwise.data.uncollated import Uncollated


def dealt(lengths, dealer):
    """The lengths in each microbatch of each replica."""
    batch = Uncollated([[7] * length for length in lengths], lambda rows: [len(row) for row in rows])
    owns = (dealer.own_part(batch, replica, batch.sizes) for replica in range(len(dealer.shares)))
    return [list(dealer.collate_ahead(own).values()) for own in owns]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 7, 64])
def test_every_row_is_dealt_once_and_each_replica_gets_its_planned_number(rows, is_packed):
    lengths, dealer = (
        random.Random(0).sample(range(1, 100), rows),
        Dealer((0.5, 0.3, 0.2), 3, 1, is_packed, True),
    )
    by_replica = [list(chain(*parts)) for parts in dealt(lengths, dealer)]
    assert sorted(chain(*by_replica)) == sorted(lengths)
    assert list(map(len, by_replica)) == dealer.rows_by_replica(rows)


def test_packed_microbatches_get_equal_tokens_even_from_a_sorted_batch():
    parts = chain(*dealt(range(1, 65), Dealer((0.25,) * 4, 2, 1, is_packed=True, may_reorder=True)))
    assert {sum(part) for part in parts} == {260}


def test_padded_microbatches_hold_like_lengths():
    found = dealt([1, 9, 2, 8, 1, 9, 2, 8], Dealer((0.5, 0.5), 2, 1, may_reorder=True))
    assert found == [[[9, 8], [2, 1]]] * 2


def test_a_faster_replica_gets_more_tokens():
    fast, slow = (
        sum(parts[0]) for parts in dealt(range(1, 49), Dealer((0.75, 0.25), 1, 1, may_reorder=True))
    )
    assert fast / slow == pytest.approx(3, rel=0.05)


def test_rows_keep_their_order_where_it_may_matter():
    assert dealt([1, 9, 2, 8], Dealer((0.5, 0.5), 1, 1)) == [[[1, 9]], [[2, 8]]]
