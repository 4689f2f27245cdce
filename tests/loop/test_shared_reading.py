"""A script that iterates a `Loader` itself sees one device's batches, of which each rank reads a part."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise.distributed.world import world
from shardwise.errors import InputError
from shardwise.loop import start
from shardwise.loop.exchange import ScriptExchange
from shardwise.whole_batch.rows import Rows
from tests.loop.beside_plain import DP, FSDP, MICROBATCHES, PP, TP, check_script, parallel_run

ROWS, WIDTH = 17, 16


class Images:
    def __init__(self, broken=None):
        self.read, self._broken = [], broken

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.read.append(index)
        if index == self._broken:
            raise OSError(f"Row {index} is damaged.")
        image = torch.randn(WIDTH) + random.random()
        return {"image": image, "label": index % 3, "names": (f"{index}.png", "train")}


def mixup(rows):
    batch = torch.utils.data.default_collate(rows)
    return batch | {"image": batch["image"].lerp(batch["image"][torch.randperm(len(rows))], random.random())}


def network():
    return nn.Sequential(
        nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)
    )


def train(run, datasets, reads_images=True, **options):
    datasets.append(Images())
    loader, model = shardwise.Loader(datasets[-1], 8, shuffle=True, **options), run(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch["image"].to(run.device)), batch["label"].to(run.device))
            loss.backward()
            optimizer.step()
            run.log(loss, *(int(name.removesuffix(".png")) for name in batch["names"][0]))
            run.log(*[batch["image"]] * reads_images)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [DP, FSDP, TP, PP, MICROBATCHES, "single"])
@pytest.mark.parametrize("collate", [None, mixup])
def test_each_row_is_read_once_and_the_batches_are_one_devices(ranks, layout, collate):
    def run():
        datasets = []
        with mock.patch.object(start, "_serving", with_shares(None)):
            check_script(partial(train, datasets=datasets, collate_fn=collate), layout, lazily=True)
        return datasets[-1].read

    first, second = ranks(2, run)
    assert sorted(first + second) == sorted([*range(ROWS)] * 2)
    assert min(len(first), len(second)) >= 16


def with_shares(shares):
    """Measured shares vary with the machine's load."""
    return lambda _job, plan, _world, **_: replace(
        plan, shares=shares or (1 / len(plan.shares),) * len(plan.shares)
    )


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("collate", [mixup, None])
def test_workers_read_the_rows(ranks, collate):
    def run():
        datasets, options = [], {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate}
        check_script(partial(train, datasets=datasets, **options), DP, lazily=True)
        assert not datasets[-1].read

    ranks(2, run)


@pytest.mark.parametrize(("layout", "shares"), [(DP, (0.75, 0.25)), (FSDP, (0.5, 0.5))])
def test_large_fields_that_only_the_model_reads_stay_on_the_rank_that_read_them(ranks, layout, shares):
    def run():
        gathers, gather = [], ScriptExchange.gather

        def noting(exchange, local, sizes):
            gathers.append(local.shape[1:])
            return gather(exchange, local, sizes)

        with (
            mock.patch.object(start, "_serving", with_shares(shares)),
            mock.patch.object(ScriptExchange, "gather", noting),
            parallel_run(layout, lazily=True) as run,
        ):
            model, dataset = run(network()), Images()
            for number, batch in enumerate(shardwise.Loader(dataset, 4, drop_last=True)):
                assert isinstance(batch["image"], Rows) == (number > 0)
                model(batch["image"]).square().mean().backward()
        assert (WIDTH,) not in gathers
        return len(dataset.read)

    assert ranks(2, run) == [2 + 12 * share for share in shares]


def test_a_row_that_fails_on_one_rank_raises_on_all(ranks):
    def run():
        with parallel_run(DP) as run:
            run(network())
            with pytest.raises(OSError, match="Row 7 is damaged"):
                list(shardwise.Loader(Images(broken=7), 8))

    ranks(2, run)


def test_ranks_with_different_loaders_get_an_error(ranks):
    def run():
        with parallel_run(DP) as run:
            run(network())
            with pytest.raises(InputError, match="different batches of a Loader"):
                list(shardwise.Loader(Images(), 8, shuffle=True, seed=world().rank))

    ranks(2, run)
