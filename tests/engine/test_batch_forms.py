"""Batches that are not just tensors with rows along dimension 0, and losses that were written for DDP."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import all_gather_object
from torch.distributed.nn.functional import all_gather

import shardwise
from shardwise.data.batch import to_device
from shardwise.errors import InputError
from tests.parity import check_parity, plain_step, sgd

WIDTH = 8


def detection(rows):
    images = tuple(torch.randn(3, 2 + row % 3, WIDTH) for row in range(rows))
    return images, tuple({"labels": torch.randint(4, (1 + row % 2,))} for row in range(rows))


def detection_loss(model, batch):
    features = torch.stack([image.mean((0, 1)) for image in batch[0]])
    return F.cross_entropy(model(features), torch.stack([each["labels"][0] for each in batch[1]]))


def with_settings(rows):
    return {"x": torch.randn(rows, WIDTH), "y": torch.randint(4, (rows,)), "scales": [0.5, 1.0, 2.0]}


def settings_loss(model, batch):
    return F.cross_entropy(model(sum((batch["x"] * scale).sin() for scale in batch["scales"])), batch["y"])


def packed(rows):
    lengths = torch.randint(1, 4, (rows,)) + 1
    return torch.randn(int(lengths.sum()), WIDTH), lengths, torch.randint(4, (rows,))


def packed_loss(model, batch):
    pooled = torch.stack([each.mean(0) for each in batch[0].split(batch[1].tolist())])
    return F.cross_entropy(model(pooled), batch[2])


def time_first(rows):
    return torch.randn(5, rows, WIDTH), torch.randint(4, (rows,))


def time_first_loss(model, batch):
    return F.cross_entropy(model(batch[0])[-1], batch[1])


def boxes(rows):
    index = torch.arange(2 * rows - 1) // 2
    return torch.randn(rows, WIDTH), torch.cat([index[:, None], torch.randn(len(index), 4)], 1)


def boxes_loss(model, batch):
    return F.mse_loss(model(batch[0])[batch[1][:, 0].long()], batch[1][:, 1:])


def with_prototypes(rows):
    return torch.randn(5, WIDTH), torch.randn(rows, WIDTH)


def prototypes_loss(model, batch):
    return (model(batch[0]) @ model(batch[1]).T).square().mean()


def graph(nodes):
    return torch.randn(nodes, WIDTH), torch.rand(nodes, nodes)


def graph_loss(model, batch):
    return (batch[1] @ model(batch[0])).square().mean()


def case_of(make, loss):
    def batch(rows, step):
        torch.manual_seed(step)
        return make(rows)

    def build():
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH)) for _ in range(2)]
        return SimpleNamespace(
            model=nn.Sequential(*blocks, nn.Linear(WIDTH, 4)), batch=batch, loss=loss, options={}
        )

    return build


def start(case, layout, rows=7):
    return shardwise.Trainer(case.model, sgd(case.model), case.loss, case.batch(rows, 0), layout=layout)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "pp=2,microbatches=2"])
@pytest.mark.parametrize(
    "job",
    [
        (detection, detection_loss),
        (with_settings, settings_loss),
        (time_first, time_first_loss),
        (boxes, boxes_loss),
    ],
    ids=["detection", "settings", "time first", "boxes"],
)
def test_batches_are_split_as_in_the_example(ranks, layout, job):
    ranks(2, check_parity, case_of(*job), layout, rows=(7, 3, 1, 6))


WHOLE_JOBS = {
    "packed": (packed, packed_loss, 7),
    "time first": (time_first, time_first_loss, 7),
    "prototypes": (with_prototypes, prototypes_loss, 7),
    "as many steps as rows": (time_first, time_first_loss, 5),
    "a square adjacency": (graph, graph_loss, 7),
}


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["single", "tp=2", "pp=2"])
@pytest.mark.parametrize("name", WHOLE_JOBS)
def test_any_batch_works_where_it_is_not_split(ranks, layout, name):
    make, loss, rows = WHOLE_JOBS[name]

    def use():
        layout_text = f"{layout},microbatches=1"
        check_parity(case_of(make, loss), layout_text, rows=(rows, 5, 1, 6))
        case = case_of(make, loss)()
        plain, batch = copy.deepcopy(case.model).to(shardwise.device()), case.batch(6, 1)
        on_device = to_device(batch, shardwise.device())
        with start(case, layout_text, rows) as trainer:
            assert trainer.evaluate([batch])["loss"] == pytest.approx(loss(plain, on_device).item(), rel=1e-5)
            found = trainer.predict(batch, lambda model, each: model(each[0]))
            torch.testing.assert_close(found, plain(on_device[0]).detach().cpu())

    ranks(2, use)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2"])
@pytest.mark.parametrize("name", ["prototypes", "as many steps as rows", "a square adjacency"])
def test_a_batch_whose_lengths_mislead_runs_whole_on_every_replica(ranks, layout, name):
    make, loss, rows = WHOLE_JOBS[name]
    ranks(2, check_parity, case_of(make, loss), layout, rows=(rows, 5, 1, 6))


@pytest.mark.parametrize(
    ("name", "rows"), [("packed", 7), ("time first", 7), ("prototypes", 1), ("a square adjacency", 7)]
)
def test_such_batches_can_be_planned_for_other_hardware(name, rows):
    case = case_of(*WHOLE_JOBS[name][:2])()
    profile = shardwise.profile(case.model, sgd(case.model), case.loss, case.batch(7, 0))
    assert (profile.example_rows, "dp" in profile.refusals) == (rows, rows == 1)


def chosen_above_rejected(pairs):
    return torch.stack([pair[side] for side in (0, 1) for pair in pairs])


def preference_loss(model, batch):
    scores = model(batch)[:, 0]
    return -F.logsigmoid(scores - scores.roll(len(scores) // 2, 0))[: (len(scores) + 1) // 2].mean()


def steps_first(rows):
    return torch.stack(rows, 1)


def running_loss(model, batch):
    return model(batch.cumsum(0)).square().mean()


@pytest.mark.parametrize(
    ("collate", "loss", "layout"),
    [
        (chosen_above_rejected, preference_loss, "dp=2"),
        (steps_first, running_loss, "fsdp=2"),
        (lambda rows: (rows[0][:5], torch.cat(rows)), prototypes_loss, "auto"),
    ],
    ids=["preferences", "time first", "opaque"],
)
def test_a_loader_collates_the_whole_batch_where_shares_would_not_join_into_it(ranks, collate, loss, layout):
    def train():
        model = case_of(None, loss)().model
        loader = shardwise.Loader(list(torch.randn(11, 6, WIDTH)), 4, collate_fn=collate)
        plain = copy.deepcopy(model).to(shardwise.device())
        optimizer = sgd(plain)
        expected = [plain_step(plain, optimizer, loss, batch, None)[0] for batch in loader]
        with shardwise.Trainer(model, sgd(model), loss, loader, layout=layout) as trainer:
            found = [trainer.step(batch).loss for batch in trainer.batches(loader)]
            assert found == pytest.approx(expected, rel=1e-5)
            assert trainer.evaluate(loader) == pytest.approx(trainer.evaluate(list(loader)), rel=1e-6)

    ranks(2, train)


def test_a_loss_that_fails_on_the_whole_example_too_keeps_its_own_error(ranks):
    def fail():
        with pytest.raises(KeyError, match="label"):
            start(case_of(with_settings, lambda _, batch: batch["label"])(), "dp=2")

    ranks(2, fail)


class SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(gradient)
        return gradient


def test_a_collective_in_the_loss_is_refused_at_set_up(ranks):
    def summing(model, batch):
        dist.all_reduce(batch["x"].sum())
        return settings_loss(model, batch)

    def gathering(model, batch):
        all_gather_object([None, None], len(batch["x"]))
        return settings_loss(model, batch)

    def with_gradient(model, batch):
        return sum(all_gather(settings_loss(model, batch)))

    def in_backward(model, batch):
        return SummedGradient.apply(settings_loss(model, batch))

    def refuse():
        for loss, name in [
            (summing, "all_reduce"),
            (gathering, "all_gather_object"),
            (with_gradient, "all_gather"),
            (in_backward, "all_reduce"),
        ]:
            with pytest.raises(InputError, match=rf":\d+ calls .*{name},.* not needed"):
                start(case_of(with_settings, loss)(), "dp=2")
        dist.all_reduce(total := torch.ones(1, device=shardwise.device()))
        return total.item()

    assert ranks(2, refuse) == [2, 2]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["single", "dp=2"])
def test_a_collective_that_starts_later_is_refused_too(ranks, layout):
    def refuse():
        is_late = False

        def loss(model, batch):
            if is_late:
                dist.barrier()
            return settings_loss(model, batch)

        case = case_of(with_settings, loss)()
        trainer = start(case, layout)
        trainer.step(case.batch(4, 0))
        is_late = True
        with pytest.raises(InputError, match=r"calls .*barrier,.* not needed"), trainer:
            trainer.step(case.batch(4, 1))
        return trainer.steps

    assert ranks(2, refuse) == [1, 1]
