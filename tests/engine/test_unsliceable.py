"""Losses that cannot run on a slice of the batch: they need groups of rows, or the batch shows no rows."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise.data.batch import to_device
from shardwise.errors import InputError, LayoutError
from tests.parity import check_parity, plain_step, sgd

WIDTH = 8


def labelled(rows):
    return torch.randn(rows, WIDTH), torch.arange(rows) // 2


def halves_loss(model, batch):
    chosen, rejected = model(batch[0])[:, 0].view(2, -1)
    return -F.logsigmoid(chosen - rejected).mean()


def groups_loss(model, batch):
    rewards = batch[0][:, 0].view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    return (model(batch[0]).log_softmax(1)[:, 0] * advantages).mean()


def triplet_loss(model, batch):
    """Like a miner, it gives a constant for rows among which it finds no triplet."""
    same = batch[1][:, None] == batch[1]
    if same.all():
        return batch[0].new_zeros(())
    embedded = model(batch[0])
    distances = (embedded[:, None] - embedded).square().sum(2)
    hardest = (distances * same).amax(1) - distances.masked_fill(same, 1e9).amin(1)
    return F.softplus(hardest).mean()


def fixed_size_loss(model, batch):
    logits = model(batch[0]) @ model(batch[0].flip(1)).T
    return F.cross_entropy(logits, torch.arange(8, device=logits.device))


def graphs(count):
    nodes = 3 * count + 2
    return {
        "x": torch.randn(nodes, WIDTH),
        "edges": torch.randint(nodes, (2, 2 * nodes + 1)),
        "graph": torch.arange(nodes) * count // nodes,
        "y": torch.randint(4, (count,)),
    }


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.norm = mlp(), nn.BatchNorm1d(WIDTH)

    def forward(self, x, edges):
        return self.norm(x.index_add(0, edges[1], self.message(x[edges[0]])))


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(MessagePassing() for _ in range(2)), nn.Linear(WIDTH, 4)

    def forward(self, batch):
        x = batch["x"]
        for layer in self.layers:
            x = layer(x, batch["edges"])
        return self.head(x.new_zeros(len(batch["y"]), WIDTH).index_add(0, batch["graph"], x))


def graph_loss(model, batch):
    return F.cross_entropy(model(batch), batch["y"])


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))


JOBS = {
    "halves": (labelled, halves_loss, (8, 6, 2, 12)),
    "groups": (labelled, groups_loss, (16, 4, 12)),
    "triplets": (labelled, triplet_loss, (12, 8, 6)),
    "fixed size": (labelled, fixed_size_loss, (8, 8)),
    "graphs": (graphs, graph_loss, (5, 3, 1, 6)),
}


def case_of(name):
    make, loss, _ = JOBS[name]

    def batch(rows, step):
        torch.manual_seed(step)
        return make(rows)

    torch.manual_seed(0)
    model = GraphNet() if name == "graphs" else nn.Sequential(mlp(), mlp(), nn.Linear(WIDTH, 4))
    return SimpleNamespace(model=model, batch=batch, loss=loss, options={})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout", ["dp=2,zero=1", "fsdp=2", "dp=2,microbatches=2", "pp=2,microbatches=2", "tp=2,microbatches=2"]
)
@pytest.mark.parametrize("name", ["halves", "groups", "triplets", "fixed size"])
def test_a_loss_on_groups_of_rows_is_split(ranks, name, layout):
    """In fp64, because the last bias's gradient cancels to rounding."""
    rows = JOBS[name][2]
    plan = ranks(2, check_parity, lambda: case_of(name), layout, rows=rows, dtype=torch.float64)[0]
    assert plan.batch_size == rows[0]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "dp=2,tp=2"])
def test_an_opaque_batch_is_split_by_its_modules(ranks, layout):
    size = 4 if "tp" in layout else 2
    plan = ranks(size, check_parity, lambda: case_of("graphs"), layout, rows=JOBS["graphs"][2])[0]
    assert any("% of the work is split" in note for note in plan.notes)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["dp=2,microbatches=1", "fsdp=2,microbatches=1"])
@pytest.mark.parametrize("name", ["groups", "fixed size", "graphs"])
def test_such_a_job_reads_a_loader_follows_a_new_path_and_evaluates(ranks, name, layout):
    def train():
        case, rows, steps, seen = case_of(name), JOBS[name][2][0], [], []
        model, plain = case.model, copy.deepcopy(case.model).to(shardwise.device())

        def output(model, batch):
            return model(batch if name == "graphs" else batch[0])

        def loss(model, batch):
            return case.loss(lambda x: model(x).cumsum(0) if steps else model(x), batch)

        batches, optimizer = [case.batch(rows, step) for step in range(3)], sgd(plain)
        loader = shardwise.Loader(batches, 1, collate_fn=lambda items: items[0])
        with shardwise.Trainer(model, sgd(model), loss, loader, layout=layout) as trainer:
            last = [x for x in model.modules() if isinstance(x, nn.Linear)][-1]
            last.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
            for batch, share in zip(batches, trainer.batches(loader), strict=True):
                expected = plain_step(plain, optimizer, loss, batch, None)[0]
                assert trainer.step(share).loss == pytest.approx(expected, rel=1e-4)
                steps.append(seen[-1])
            on_device = to_device(batches[0], shardwise.device())
            expected = loss(plain.eval(), on_device).item()
            assert trainer.evaluate(batches[:1])["loss"] == pytest.approx(expected, rel=1e-4)
            found = trainer.predict(batches[0], output)
            torch.testing.assert_close(found, output(plain, on_device).cpu(), rtol=1e-4, atol=1e-4)
            with pytest.raises(InputError, match="local=True cannot be joined"):
                trainer.step(batches[0], local=True)
        return steps[-1]

    assert sum(ranks(2, train)) == JOBS[name][2][0]


def test_what_such_jobs_cannot_use_is_explained(ranks):
    def start(name, layout, **options):
        case = case_of(name)
        return shardwise.Trainer(
            case.model, sgd(case.model), case.loss, case.batch(8, 0), layout=layout, **options
        )

    def refuse():
        with pytest.raises(LayoutError, match=r"batch\['x'\] has 26, .*To split it.* Use "):
            start("graphs", "single,microbatches=2")
        with warnings.catch_warnings(action="ignore"), start("groups", "dp=2", count="rows") as trainer:
            return trainer.plan.notes

    notes = ranks(2, refuse)[0]
    assert any("`count` is not used, because the loss takes its rows in groups" in x for x in notes)
