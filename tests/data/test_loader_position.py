from itertools import islice

import pytest

from shardwise import Loader, ShardwiseWarning
from shardwise.data.loader_position import PositionTracker


def numbers(seed=0):
    return Loader(range(20), 4, shuffle=True, seed=seed, collate_fn=list)


def shares(loader):
    return loader.shares(0, lambda rows: [rows])


def saved_after(steps, read_ahead=0):
    positions, loader = PositionTracker(), numbers()
    positions.track(loader)
    epoch = shares(loader)
    for share in list(islice(epoch, steps + read_ahead))[:steps]:
        share.mark_trained()
    return positions.state_dict()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_known_before_load", [True, False])
def test_a_position_finds_its_loader_among_others(is_known_before_load):
    expected = list(numbers())[2:]
    positions, other, loader = PositionTracker(), Loader(range(7), 4), numbers()
    positions.track(other)
    if is_known_before_load:
        positions.track(loader)
        positions.load_state_dict(saved_after(2))
    else:
        with pytest.warns(ShardwiseWarning, match="starts from its beginning"):
            positions.load_state_dict(saved_after(2))
        positions.track(loader)
    assert [share.batch for share in shares(loader)] == expected
    assert len(list(shares(other))) == 2


def test_batches_that_were_read_ahead_but_not_trained_come_again():
    positions, loader = PositionTracker(), numbers()
    positions.load_state_dict(saved_after(1, read_ahead=3))
    positions.track(loader)
    assert len(list(shares(loader))) == 4


def test_a_loader_in_a_plain_loop_resumes_without_being_handed_to_the_trainer():
    expected = list(numbers())[3:]
    positions, loop = PositionTracker(), iter(numbers())
    list(islice(loop, 3))
    state = positions.state_dict()
    positions = PositionTracker()
    positions.load_state_dict(state)
    assert list(numbers()) == expected


def test_a_loader_with_another_seed_starts_afresh_and_says_so():
    positions, loader = PositionTracker(), numbers(seed=1)
    positions.load_state_dict(saved_after(2))
    with pytest.warns(ShardwiseWarning, match=r"seed=1.*seed=0"):
        positions.track(loader)
    assert len(list(shares(loader))) == 5
