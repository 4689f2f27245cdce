"""The batches that a step gets are those of one process's loader with the global batch size."""

import random

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

import shardwise
from shardwise.errors import InputError, ShardwiseWarning
from tests.integrations.lightning_modules import (
    GLOBAL_ROWS,
    Classifier,
    Run,
    assert_alike,
    check_script,
    examples,
    outcome,
)
from tests.loop.beside_plain import DP

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

ROWS = 19
WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}  # The warm ranks would start a fork server.


class Augmented(Dataset):
    """Rows of several lengths, with noise. Each read leaves a line in `log`."""

    def __init__(self, log=None):
        self._log = log

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self._log:
            with self._log.open("a") as file:
                print(index, file=file)
        return torch.full((1 + index % 5,), index / ROWS) + torch.rand(()) + random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, range(ROWS))


def padded(rows):
    return {"x": nn.utils.rnn.pad_sequence(rows, batch_first=True)[..., None], "name": f"{len(rows)} rows"}


class Reader(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 3)

    def training_step(self, batch, _):
        x = batch["x"]
        self.log_dict({"rows": float(batch["name"].split()[0]), "width": float(x.shape[1])})
        self.log("order", x[:, 0, 0] @ torch.arange(1.0, len(x) + 1, device=x.device))
        return self.layer(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class OwnLoader(DataLoader):
    def __init__(self, rows):
        super().__init__(Augmented(), rows, shuffle=True, drop_last=True, collate_fn=padded)


class OwnBatches:
    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return (each.tolist() for each in torch.randperm(ROWS).split(self._rows))


def _with_own_sampler(run):
    sampler = DistributedSampler(data := Augmented(), run.processes, 0 if shardwise.is_main() else 1)
    return run.loader(data, sampler=sampler, collate_fn=padded)


LOADERS = {
    "shuffled": lambda run: run.loader(Augmented(), shuffle=True, collate_fn=padded),
    "stream": lambda run: run.loader(Stream(), collate_fn=padded),
    "subclass": lambda run: OwnLoader(GLOBAL_ROWS // run.processes),
    "batch sampler": lambda run: DataLoader(
        Augmented(), batch_sampler=OwnBatches(GLOBAL_ROWS // run.processes), collate_fn=padded
    ),
    "distributed sampler": _with_own_sampler,
    "shardwise": lambda _: shardwise.Loader(Augmented(), GLOBAL_ROWS, shuffle=True, collate_fn=padded),
}


def fit(run, module, loader, **settings):
    random.seed(0 if shardwise.is_main() else 1)
    (trainer := run.trainer(**settings)).fit(module, loader)
    return trainer


@pytest.mark.parametrize("name", LOADERS)
def test_a_step_gets_the_global_batch(ranks, name):
    check_script(ranks, lambda run, module: fit(run, module, LOADERS[name](run)), Reader, DP)


def with_workers(run, module, log, persistent):
    lightning.seed_everything(3, workers=True, verbose=False)
    workers = WORKER | {"num_workers": 2 // run.processes, "persistent_workers": persistent}
    return fit(run, module, run.loader(Augmented(log), shuffle=True, collate_fn=padded, **workers))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_read_each_row_once(ranks, tmp_path, persistent):
    [expected] = ranks(1, outcome, with_workers, Reader, Run(None), None, persistent)
    for found in ranks(2, outcome, with_workers, Reader, Run(DP, 2), log := tmp_path / "log", persistent):
        assert_alike(found, expected)
    assert sorted(map(int, log.read_text().split())) == sorted([*range(ROWS)] * 2)


def test_samplers_that_differ_are_refused(ranks):
    def script(run, module):
        sampler = RandomSampler(range(ROWS), generator=torch.Generator().manual_seed(shardwise.is_main() + 1))
        fit(run, module, run.loader(Augmented(), sampler=sampler, collate_fn=padded, **WORKER))

    with pytest.raises(InputError, match="samplers chose different rows"):
        ranks(2, outcome, script, Reader, Run(DP, 2))


def test_a_data_set_that_is_sharded_by_rank_is_refused(ranks):
    def script(run, module):
        rows = [torch.full((2,), float(shardwise.is_main()))] * ROWS
        fit(run, module, run.loader(rows, collate_fn=padded, **WORKER), use_distributed_sampler=False)

    with pytest.raises(InputError, match="different batches"):
        ranks(2, outcome, script, Reader, Run(DP, 2))


def test_a_test_set_that_is_sharded_by_rank_is_refused(ranks):
    def script(run, module):
        run.trainer().test(module, run.loader(examples(8, seed=int(shardwise.is_main()))))

    with pytest.raises(InputError, match="different batches to test_step"):
        ranks(2, outcome, script, Classifier, Run(DP, 2))


def test_ready_batches_are_global_ones_with_a_warning(ranks):
    def script(run, module):
        batches = iter([padded([torch.rand(2) for _ in range(GLOBAL_ROWS)]) for _ in range(2)])
        if run.layout is None or not shardwise.is_main():
            return fit(run, module, batches, max_epochs=1)
        with pytest.warns(ShardwiseWarning, match="no batch size to multiply"):
            return fit(run, module, batches, max_epochs=1)

    check_script(ranks, script, Reader, DP)
