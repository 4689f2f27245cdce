"""A `Loader` with a collate function, as the example and through `batches`, and the tools on such a job."""

import copy
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, default_collate, get_worker_info

import shardwise
from shardwise.data.batch import to_device
from shardwise.data.uncollated import Uncollated
from shardwise.setup.arguments import TrainerArguments
from shardwise.tools.script_profile import profile_script
from shardwise.tools.verify import verify
from tests.collators import KINDS, Model, examples, mean_over_padding, packed, padded, pooled, token_loss
from tests.parity import assert_same_update, plain_copy, plain_step, sgd, weights_of

IN_WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}


class Decoded:
    """Notes the rows that this process reads."""

    def __init__(self, rows):
        self.rows, self.read = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return copy.deepcopy(self.rows[index])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(copy.deepcopy(self.rows))


def check_epoch(build, loss, layout, build_model=Model):
    model = build_model()
    plain = plain_copy(model)
    optimizer, start, loader = sgd(plain), weights_of(plain), build()
    expected = [plain_step(plain, optimizer, loss, batch, None)[0] for batch in build()]
    with shardwise.Trainer(model, sgd(model), loss, loader, layout=layout) as trainer:
        assert [trainer.step(batch).loss for batch in trainer.batches(loader)] == pytest.approx(
            expected, 2e-5
        )
        assert_same_update(trainer.state_dict(), weights_of(plain), start, 1e-4)
        first = loss(plain.eval(), to_device(build().example(), shardwise.device())).item()
        assert trainer.evaluate([next(trainer.batches(build()))])["loss"] == pytest.approx(first, 2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout", ["dp=2,microbatches=2", "fsdp=2", "tp=2", "pp=2,microbatches=2", "single,microbatches=2"]
)
@pytest.mark.parametrize("name", ["padded", "packed", "pairs", "torch's mixup", "mean over padding"])
def test_an_epoch_is_that_of_one_process(ranks, name, layout):
    rows, (collate, loss, _) = examples(15), KINDS[name]
    lengths = [len(row["tokens"]) for row in rows]
    build = partial(shardwise.Loader, Decoded(rows), 7, shuffle=True, collate_fn=collate, lengths=lengths)
    ranks(2, check_epoch, build, loss, layout)


@pytest.mark.sweep
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", [Stream, Decoded])
def test_the_rest_of_an_epoch_is_collated_whole_once_padding_turns_out_to_matter(ranks, source, workers):
    rows = source(examples(6, lengths=[9]) + examples(11))
    build = partial(shardwise.Loader, rows, 6, collate_fn=padded, **(IN_WORKER if workers else {}))
    ranks(2, check_epoch, build, mean_over_padding, "dp=2")


@pytest.mark.parametrize("source", [Stream, Decoded])
def test_workers_collate_each_microbatch(ranks, source):
    def train():
        seen, in_main = [], []

        def collate(rows):
            in_main.append(get_worker_info() is None)
            return packed(rows) | {"process": os.getpid()}

        def loss(model, batch):
            seen.append((batch["process"] == os.getpid(), len(batch["ends"]) - 1))
            return token_loss(model, batch)

        model, loader = Model(), shardwise.Loader(source(examples(16)), 8, collate_fn=collate, **IN_WORKER)
        with shardwise.Trainer(model, sgd(model), loss, loader, layout="dp=2,microbatches=2") as trainer:
            seen.clear()
            in_main.clear()
            for batch in trainer.batches(loader):
                trainer.step(batch)
        assert not in_main
        return seen

    first, second = ranks(2, train)
    assert not any(is_main for is_main, _ in first + second)
    assert (len(first), sum(rows for _, rows in first + second)) == (4, 16)


def with_equal_shares(model, loss, example):
    """Measured shares vary with the machine's load."""
    profile = shardwise.profile(model, sgd(model), loss, example.example_to_plan())
    return shardwise.plan(profile, "2 x A100", layout="dp=2,microbatches=1")


@pytest.mark.parametrize("knows_lengths", ["given", "in memory"])
def test_replicas_get_equal_tokens_and_read_each_row_once_and_predictions_keep_their_order(
    ranks, knows_lengths
):
    def train():
        rows, tokens = [{"tokens": [length] * length} for length in range(2, 10)], []

        def collate(rows):
            tokens.append(sum(len(row["tokens"]) for row in rows))
            return padded(rows)

        model, dataset, loss = Model(), Decoded(rows), token_loss
        loader = shardwise.Loader(dataset, 8, collate_fn=collate, lengths=range(2, 10))
        loader = loader if knows_lengths == "given" else shardwise.Loader(rows, 8, collate_fn=collate)
        expected = pooled(model, padded(copy.deepcopy(rows))).detach().cpu()
        plan = with_equal_shares(model, loss, loader)
        with shardwise.Trainer(model, sgd(model), loss, loader, layout=plan) as trainer:
            torch.testing.assert_close(trainer.predict(next(trainer.batches(loader)), pooled), expected)
            dataset.read.clear()
            trainer.step(next(trainer.batches(loader)))
        return tokens[-1], dataset.read

    tokens, read = zip(*ranks(2, train), strict=True)
    assert tokens == (22, 22)
    assert knows_lengths != "given" or sorted(read[0] + read[1]) == list(range(8))


@pytest.mark.parametrize("name", ["graphs", "even batches only"])
def test_a_collator_whose_batches_cannot_be_regrouped_gives_one_devices_result(ranks, name):
    def collate(graphs):
        assert name == "graphs" or len(graphs) % 2 == 0
        nodes = torch.cat([torch.tensor(graph["tokens"]) for graph in graphs])
        return {"nodes": nodes, "edges": torch.stack([torch.arange(len(nodes)), nodes % len(nodes)])}

    def loss(model, batch):
        x, (source, target) = model(batch["nodes"]), batch["edges"]
        return x.index_add(0, target, x[source]).square().mean()

    def build():
        return nn.Sequential(nn.Embedding(16, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    ranks(2, check_epoch, partial(shardwise.Loader, examples(10), 6, collate_fn=collate), loss, "dp=2", build)


def test_lengths_must_be_those_of_the_data_sets_rows():
    with pytest.raises(shardwise.ShardwiseError, match="lengths has 2 entries, and the data set has 3 rows"):
        shardwise.Loader(examples(3), 2, lengths=[1, 2])


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", ["torch's masks", "packed", "numpy's mixup", "pairs"])
def test_verify_passes(ranks, name):
    def run():
        model, loader = Model(), shardwise.Loader(examples(8), 8, collate_fn=KINDS[name].collate)
        return next(verify(TrainerArguments(model, sgd(model), KINDS[name].loss, loader, layout="dp=2")))

    result, _ = ranks(2, run)
    assert result.is_same, result
    assert result.step_rows == (8, 7, 2, 8)


def test_a_padding_free_batch_is_planned_by_its_examples():
    transformers = pytest.importorskip("transformers")
    with shardwise.empty_weights():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8))
    collate = transformers.DataCollatorWithFlattening()
    loader = shardwise.Loader([{"input_ids": [5] * 1024}] * 64, 64, collate_fn=collate)

    def plan(example):
        optimizer, loss = torch.optim.AdamW(model.parameters()), lambda model, batch: model(**batch).loss
        arguments = TrainerArguments(model, optimizer, loss, example, precision="bf16")
        return shardwise.plan(next(profile_script(arguments, measure=False)).profile, "8 x A100")

    found = plan(loader)
    assert found.fits
    assert (found.batch_size, found.layout.devices) == (64, 8)
    assert found.layout == plan(Uncollated(loader.dataset, collate)).layout


def without_unreadable(rows):
    return default_collate([row for row in rows if row is not None])


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["dp=2,microbatches=2", "single,microbatches=4", "pp=2,microbatches=2"])
@pytest.mark.parametrize("source", [Decoded, list])
@pytest.mark.parametrize("unreadable", [(9,), (1, 12), (8, 9, 14)], ids=str)
def test_a_collator_may_leave_out_unreadable_rows(ranks, unreadable, source, layout):
    values = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    rows = [None if at in unreadable else (row[:3], row[3:]) for at, row in enumerate(values)]
    build = partial(shardwise.Loader, source(rows), 8, collate_fn=without_unreadable)
    ranks(2, check_epoch, build, squared_error, layout, two_layers)


def test_a_slice_of_unreadable_rows_adds_nothing_to_evaluate_and_predict(ranks):
    def run():
        model, rows = two_layers(), [(row[:3], row[3:]) for row in torch.randn(8, 4)]
        whole = default_collate(rows[:5])
        loss, outputs = squared_error(model, whole).item(), model(whole[0]).detach()
        example, loader = (
            shardwise.Loader(each, 8, collate_fn=without_unreadable) for each in (rows, rows[:5] + [None] * 3)
        )
        options = {"layout": "dp=2,microbatches=2"}
        with shardwise.Trainer(model, sgd(model), squared_error, example, **options) as trainer:
            assert trainer.evaluate(loader)["loss"] == pytest.approx(loss, 2e-5)
            found = trainer.predict(next(trainer.batches(loader)), lambda model, batch: model(batch[0]))
            torch.testing.assert_close(found, outputs)

    ranks(2, run)
