import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler, get_worker_info

from shardwise import Loader, ShardwiseError, ShardwiseWarning
from shardwise.spec.rows import split_rows

ROWS = 23


def augmented(index):
    return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Indexed:
    def __init__(self):
        self.read = []

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.read.append(index)
        return augmented(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(augmented, random.sample(range(ROWS), ROWS))


class SplitStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return map(augmented, range(worker.id, ROWS, worker.num_workers))


LOADERS = {
    "in order": lambda: Loader(Indexed(), 5),
    "shuffled": lambda: Loader(Indexed(), 5, shuffle=True, seed=3),
    "sampled": lambda: Loader(Indexed(), 5, sampler=WeightedRandomSampler([1.0] * ROWS, ROWS, False)),
    "workers": lambda: Loader(Indexed(), 5, shuffle=True, num_workers=2, persistent_workers=True),
    "stream": lambda: Loader(Stream(), 5),
    "stream in workers": lambda: Loader(SplitStream(), 5, num_workers=2),
}
every_loader = pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


def epochs(loader, count):
    return [batch.tolist() for _ in range(count) for batch in loader]


@every_loader
def test_an_epoch_has_every_row_once(build):
    assert sorted(indices(build())) == list(range(ROWS))


@every_loader
@pytest.mark.parametrize("shares", [(0.7, 0.3), (0.25,) * 4])
def test_the_shares_make_up_the_batches_of_one_device_with_the_same_augmentation(build, shares):
    split = partial(split_rows, shares=shares)
    by_replica = [list(build().shares(replica, split)) for replica in range(len(shares))]
    for whole, *parts in zip(build(), *by_replica, strict=True):
        assert torch.equal(torch.cat([part.batch for part in parts if part.batch is not None]), whole)
        assert {(part.token, part.rows_by_replica) for part in parts} == {
            (parts[0].token, tuple(split(len(whole))))
        }


@every_loader
@pytest.mark.parametrize("done", [2, 5, 7])
def test_a_restored_loader_goes_on_with_the_next_batch(build, done):
    def train(loader, stop=None):
        seen = []
        while loader.state_dict()["epoch"] < 2:
            for share in loader.shares(0, lambda rows: [rows]):
                share.mark_trained()
                seen.append(share.batch.tolist())
                if len(seen) == stop:
                    return seen, loader.state_dict()
        return seen, None

    first_part, state = train(build(), done)
    resumed = build()
    resumed.load_state_dict(state)
    assert first_part + train(resumed)[0] == epochs(build(), 2)


@every_loader
def test_reading_leaves_the_scripts_random_state_alone(build):
    def draws(action):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        action()
        return augmented(0).tolist()

    assert draws(lambda: list(build())) == draws(lambda: None)


def test_a_replica_reads_only_its_own_rows_and_an_idle_rank_none():
    for replica, count in [(0, 14), (1, 9), (-1, 0)]:
        loader = Loader(Indexed(), 5, shuffle=True)
        shares = list(loader.shares(replica, partial(split_rows, shares=(0.5, 0.5))))
        assert len(shares) == 5
        assert loader.dataset.read == indices(each.batch for each in shares if each.batch is not None)
        assert len(loader.dataset.read) == count


def test_each_epoch_and_seed_has_its_own_order_and_draws():
    loader = Loader(Indexed(), ROWS, shuffle=True)
    batches = [*loader, *loader, *Loader(Indexed(), ROWS, shuffle=True, seed=1)]
    assert len({tuple(indices([batch])) for batch in batches}) == 3
    assert len(torch.cat(batches)[:, 1:].unique()) == 3 * ROWS * 3


def test_workers_do_not_change_the_batches():
    with_workers = Loader(Indexed(), 5, shuffle=True, num_workers=2)
    assert epochs(with_workers, 2) == epochs(Loader(Indexed(), 5, shuffle=True), 2)


def test_workers_that_would_each_read_the_whole_stream_repeat_no_row():
    with pytest.warns(ShardwiseWarning, match="start with the same row"):
        assert sorted(indices(Loader(Stream(), 5, num_workers=2))) == list(range(ROWS))


@pytest.mark.parametrize("dataset", [Indexed, Stream])
def test_the_last_batch_is_short_unless_it_is_dropped(dataset):
    assert [len(batch) for batch in Loader(dataset(), 5)] == [5, 5, 5, 5, 3]
    assert [len(batch) for batch in Loader(dataset(), 5, drop_last=True)] == [5, 5, 5, 5]


def test_the_length_is_known_where_the_data_set_has_one():
    assert (len(Loader(Indexed(), 5)), len(Loader(Indexed(), 5, drop_last=True))) == (5, 4)
    with pytest.raises(TypeError, match="Stream has none"):
        len(Loader(Stream(), 5))


def test_the_collate_function_gets_only_this_replicas_rows():
    loader = Loader(["a", "b", "c", "d", "e"], 4, collate_fn="+".join)
    halves = partial(split_rows, shares=(0.5, 0.5))
    assert [share.batch for share in loader.shares(1, halves)] == ["c+d", None]


def test_ranks_that_read_different_batches_get_different_tokens():
    def token(seed):
        return next(Loader(Indexed(), 5, shuffle=True, seed=seed).shares(0, lambda rows: [rows])).token

    assert token(0) == token(0) != token(1)


def test_looking_at_an_example_does_not_cost_a_batch():
    loader = LOADERS["shuffled"]()
    assert torch.equal(loader.example(), next(iter(loader)))
    assert epochs(loader, 1) == epochs(LOADERS["shuffled"](), 1)


def test_a_loop_that_breaks_off_is_followed_by_a_new_epoch():
    loader = LOADERS["shuffled"]()
    list(islice(loader, 2))
    assert epochs(loader, 1) == epochs(LOADERS["shuffled"](), 2)[5:]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Loader(Indexed(), 0), "batch_size=0"),
        (lambda: Loader(Stream(), 2, shuffle=True), "cannot be shuffled"),
        (lambda: Loader(iter([1, 2]), 2), "only once"),
        (lambda: Loader(Indexed(), 2, sampler=DistributedSampler(Indexed(), 2, 0)), "Drop the Distributed"),
        (lambda: Loader(Indexed(), 2, shuffle=True, sampler=[0]), "both set the order"),
        (lambda: Loader(Indexed(), 2, batch_sampler=[[0]]), "takes no batch_sampler"),
        (lambda: Loader(Indexed(), 2, in_order=False), "own order"),
        (lambda: Loader([], 2).example(), "is empty"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(build, message):
    with pytest.raises(ShardwiseError, match=message):
        build()
