"""Losses and models whose rows meet give one device's result, whatever the example shows."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise
from shardwise.data.batch import to_device
from shardwise.data.tree import map_tensors
from shardwise.errors import LayoutError
from tests.awkward import CLASSES, WIDTH, sequences
from tests.beside_plain import (
    DP,
    FSDP,
    MICROBATCHES,
    PP,
    TOLERANCE,
    TP,
    ZERO,
    Job,
    Network,
    Pair,
    Residual,
    class_loss,
    contrastive,
    train,
    vectors,
)
from tests.parity import sgd


def zeros(batch):
    return map_tensors(torch.zeros_like, batch)


def unpadded(batch):
    return batch | {"labels": batch["labels"].clamp(min=0)}


def contrastive_loss(model, batch):
    return contrastive(model.features(batch["x"]))


def contrastive_with_python_noise(model, batch):
    return contrastive(model.features(batch["x"] * random.uniform(1, 1 + 1e-6)))


def sum_with_numpy_noise(model, batch):
    noise = torch.from_numpy(np.random.randn(*batch["x"].shape)).to(batch["x"])
    return class_loss(model, batch | {"x": batch["x"] + 1e-7 * noise}, reduction="sum") / 8


def dice(model, batch):
    found, wanted = model(batch["x"]).sigmoid(), batch["scores"] > 0
    return 1 - (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)


def normalised_advantages(model, batch):
    rewards = batch["scores"][:, 0]
    advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
    return (class_loss(model, batch, reduction="none") * advantages).mean()


def mixup(model, batch):
    logits, labels = model(torch.lerp(batch["x"], batch["x"].flip(0), 0.25)), batch["labels"]
    return torch.lerp(*(functional.cross_entropy(logits, each) for each in (labels, labels.flip(0))), 0.25)


def root_mean_square(model, batch):
    return functional.mse_loss(model(batch["x"]), batch["scores"]).sqrt()


def mean_of_each_task(model, batch):
    losses, tasks = class_loss(model, batch, reduction="none"), batch["labels"] % 2
    return sum(losses[tasks == task].mean() for task in tasks.unique())


def weights_that_sum_to_one(model, batch):
    """In a batch of 64, only rows beyond the first 32 have another weight."""
    return (class_loss(model, batch, reduction="none") * (batch["weights"] / batch["weights"].sum())).sum()


def late_heavy_rows(rows, step):
    return vectors(rows, step) | {"weights": 1 + 9.0 * (torch.arange(rows) > 50)}


def branch_on_any_row(model, batch):
    return class_loss(model, batch, label_smoothing=0.3 if (batch["scores"][:, 0] > 1).any() else 0.0)


def sum_over_a_selection(model, batch):
    """The first rows select nothing."""
    return class_loss(model, batch) + model(batch["x"])[batch["weights"] > 1].square().sum() / 100


def token_losses(model, batch, **options):
    return functional.cross_entropy(model(batch["x"]).flatten(0, 1), batch["labels"].flatten(), **options)


def mask_over_its_mean(model, batch):
    mask = (batch["labels"] >= 0).float().flatten()
    return (token_losses(model, batch, reduction="none") * (mask / mask.mean())).mean()


def tokens_and_rows(model, batch):
    return token_losses(model, batch) + model.features(batch["x"])[:, 0].square().mean(0).sum()


def distillation(model, batch):
    teacher = batch["other"][..., :CLASSES].softmax(-1)
    soft = functional.kl_div(model(batch["x"]).log_softmax(-1), teacher, reduction="batchmean")
    return token_losses(model, batch) + soft


def over_positives(model, batch):
    """As in RetinaNet: every row has a loss, but only some count."""
    return class_loss(model, batch, reduction="sum") / batch["positive"].sum().clamp(min=1) / 4


def hinge_over_positives(model, batch):
    losses = class_loss(model, batch, reduction="none") * batch["violates"]
    return (losses * batch["positive"]).sum() / batch["positive"].sum().clamp(min=1)


def few_positives(rows, step):
    """All, then a slice with one whose loss is zero, none in the batch, and none in a slice."""
    positive = torch.zeros(rows)
    positive[[list(range(rows)), [0, -2, -1], [], [-1], [0, 1]][step]] = 1
    return vectors(rows, step) | {"positive": positive, "violates": (torch.arange(rows) > 0).float()}


def boxes_in_a_table(rows, step):
    """The first column tells each box's image."""
    batch, images = vectors(rows, step), torch.arange(2 * rows - 1) // 2
    return batch["x"], torch.cat([images[:, None], vectors(len(images), step + 50)["scores"]], 1)


def box_loss(model, batch):
    images, boxes = batch
    return functional.mse_loss(model(images)[boxes[:, 0].long()], boxes[:, 1:])


def images_of_many_sizes(rows, step):
    images = tuple(vectors(2 + row % 3, step + row)["x"] for row in range(rows))
    return images, tuple({"labels": vectors(1 + row % 2, step + row)["labels"]} for row in range(rows))


def loss_over_images(model, batch):
    x, labels = torch.stack([x.mean(0) for x in batch[0]]), torch.stack([x["labels"][0] for x in batch[1]])
    return class_loss(model, {"x": x, "labels": labels})


def with_three_scales(rows, step):
    return vectors(rows, step) | {"scales": [0.5, 1.0, 2.0]}


def loss_over_scales(model, batch):
    return class_loss(model, batch | {"x": sum((batch["x"] * scale).cos() for scale in batch["scales"])})


def time_first(rows, step):
    return {key: x.transpose(0, 1).contiguous() for key, x in sequences(rows, 3 * step).items()}


class CentredBehindATinyScale(Residual):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((WIDTH,), 1e-6))

    def forward(self, x):
        return x + self.scale * super().forward(x - x.mean(0))


class MixesInTraining(Residual):
    def forward(self, x):
        return super().forward(torch.lerp(x, x.roll(1, 0), 0.3) if self.training else x)


class WithBatchNorm(Residual):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)


class Experts(nn.Module):
    """It leaves its balancing loss in an attribute."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList([Residual(), Residual()])

    def forward(self, x):
        odds = self.router(x).softmax(-1)
        chosen, out = odds.argmax(-1), x.clone()
        for number, expert in enumerate(self.experts):
            if (own := chosen == number).any():
                out[own] = expert(x[own]) * odds[own, number, None]
        self.balance = (functional.one_hot(chosen, 2).float().mean(0) * odds.mean(0)).sum()
        return out


def with_balance(model, batch):
    return class_loss(model, batch) + 0.1 * sum(block.balance for block in model.blocks)


class FrozenBf16Stem(Network):
    """A tolerance for bf16 would hide that the loss couples rows."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(WIDTH).bfloat16(), requires_grad=False)

    def features(self, x):
        return super().features(x + self.shift.float())


class Recurrent(Network):
    """Time first."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH)

    def features(self, x):
        return super().features(self.rnn(x)[0])


class CarriesItsState(Network):
    """Truncated backpropagation through time: each batch goes on from the last one's hidden state."""

    def __init__(self):
        super().__init__()
        self.rnn, self.hidden = nn.GRU(WIDTH, WIDTH, batch_first=True), None

    def features(self, x):
        x, hidden = self.rnn(x, self.hidden)
        self.hidden = hidden.detach()
        return super().features(x)


class QueueOfNegatives(Network):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(12, WIDTH))

    def forward(self, x):
        keys = functional.normalize(self.features(x), dim=1)
        negatives = keys @ self.queue.clone().T
        self.queue.copy_(torch.cat([keys.detach(), self.queue])[: len(self.queue)])
        return self.head(keys) - negatives.logsumexp(1, keepdim=True) * torch.eye(CLASSES, device=x.device)[0]


AT_THE_OUTPUTS = {
    "contrastive": Job(contrastive_loss),
    "contrastive, with Python's random": Job(contrastive_with_python_noise),
    "Dice": Job(dice),
    "advantages": Job(normalised_advantages),
    "advantages, from zeros": Job(normalised_advantages, example=zeros),
    "mixup, from zeros": Job(mixup, example=zeros),
    "root mean square, with a bf16 parameter": Job(root_mean_square, FrozenBf16Stem),
    "a mean for each task, from one task": Job(mean_of_each_task, example=zeros),
    "rare weights": Job(weights_that_sum_to_one, batch=late_heavy_rows, rows=(64, 60)),
    "a sum over a rare selection": Job(
        sum_over_a_selection,
        batch=lambda rows, step: vectors(rows, step) | {"weights": torch.arange(rows) // 2},
    ),
    "a branch on any row": Job(branch_on_any_row),
    "a mask over its mean, unpadded": Job(mask_over_its_mean, batch=sequences, example=unpadded),
    "tokens and rows, unpadded": Job(tokens_and_rows, batch=sequences, example=unpadded),
    "distillation": Job(distillation, batch=sequences),
    "over positives": Job(over_positives, batch=few_positives, rows=(8,) * 5),
    "a hinge over positives": Job(hinge_over_positives, batch=few_positives, rows=(8,) * 5),
    "a sum, with numpy's random": Job(sum_with_numpy_noise),
}
INSIDE_THE_MODEL = {
    "centring behind a tiny scale": Job(model=partial(Network, CentredBehindATinyScale)),
    "mixing, built in eval mode": Job(model=lambda: Network(MixesInTraining).eval()),
    "BatchNorm": Job(
        model=partial(Network, WithBatchNorm), rows=(8, 7, 5), options={"sync_batch_norm": True}
    ),
    "a balancing loss": Job(with_balance, partial(Network, Experts)),
    "a queue of negatives": Job(model=QueueOfNegatives),
    "a carried state": Job(token_losses, CarriesItsState, sequences, rows=(5,) * 4),
}
UNUSUAL_BATCHES = {
    "time first": Job(token_losses, Recurrent, time_first),
    "a list as long as a batch": Job(loss_over_scales, batch=with_three_scales, rows=(8, 3, 5)),
    "images in a tuple": Job(loss_over_images, batch=images_of_many_sizes),
    "a table of boxes": Job(box_loss, batch=boxes_in_a_table),
}
JOBS = AT_THE_OUTPUTS | INSIDE_THE_MODEL | UNUSUAL_BATCHES
SHARED = ["contrastive", "Dice", "mixup, from zeros", "a balancing loss", "a queue of negatives"]


def train_job(name, layout):
    train(JOBS[name], layout)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", JOBS)
def test_dp_is_exact(ranks, name):
    ranks(2, train_job, name, DP)


@pytest.mark.sweep(every=25)
@pytest.mark.parametrize("name", AT_THE_OUTPUTS | INSIDE_THE_MODEL)
@pytest.mark.parametrize("layout", [FSDP, ZERO, TP])
def test_sharded_layouts_are_exact(ranks, layout, name):
    ranks(2, train_job, name, layout)


@pytest.mark.sweep(every=18)
@pytest.mark.parametrize("name", AT_THE_OUTPUTS)
@pytest.mark.parametrize("layout", [MICROBATCHES, PP, "dp=2,microbatches=2"])
def test_slices_that_run_in_turn_are_exact_where_only_outputs_meet(ranks, layout, name):
    ranks(2, train_job, name, layout)


@pytest.mark.corner
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("layout", ["dp=3,microbatches=1", "fsdp=3,microbatches=1"])
def test_three_ranks_and_batches_with_fewer_rows(ranks, layout, name):
    ranks(3, lambda: train(replace(JOBS[name], rows=(8, 2, 4, 1, 3)), layout))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("layout", [MICROBATCHES, PP])
def test_a_refusal_names_the_line_where_rows_meet_and_a_layout_that_works(ranks, layout):
    def refused():
        job, line = (
            JOBS["centring behind a tiny scale"],
            CentredBehindATinyScale.forward.__code__.co_firstlineno,
        )
        with pytest.raises(LayoutError, match=rf"test_whole_batch\.py:{line + 1}\b") as caught:
            Pair(job, layout)
        for advice in str(caught.value).rpartition("Use ")[2].partition(", which")[0].split(", or "):
            train(job, advice)

    ranks(2, refused)


def from_local_shares(name, layout):
    """The shares are unequal, and the last is empty in the batch of one row."""
    pair = Pair(JOBS[name], layout)
    with pair.trainer as trainer:
        for batch in pair.job.batches():
            cut = min(2, len(batch["x"]))
            share = {key: (x[cut:] if trainer.replica else x[:cut]).clone() for key, x in batch.items()}
            pair.step(batch, share, local=True)
        pair.assert_same_state()


def from_a_loader(name, layout):
    """Its last batch has one row."""
    pair, data = Pair(JOBS[name], layout), vectors(15, 0)
    loader = shardwise.Loader([{key: x[row] for key, x in data.items()} for row in range(15)], 7)
    with pair.trainer as trainer:
        for number, share in enumerate(trainer.batches(loader)):
            pair.step({key: x[7 * number :][:7] for key, x in data.items()}, share)
        assert trainer.steps == 3
        pair.assert_same_state()


@pytest.mark.sweep(every=12)
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("layout", [DP, FSDP])
@pytest.mark.parametrize("feed", [from_local_shares, from_a_loader])
def test_each_replica_may_have_only_its_share(ranks, feed, layout, name):
    ranks(2, feed, name, layout)


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("name", SHARED[:3])
@pytest.mark.parametrize("feed", [from_local_shares, from_a_loader])
def test_shares_in_microbatches(ranks, feed, name):
    ranks(2, feed, name, "dp=2,microbatches=2")


@pytest.mark.sweep(every=9)
@pytest.mark.parametrize("name", ["contrastive", "centring behind a tiny scale", "BatchNorm"])
@pytest.mark.parametrize("layout", [DP, FSDP, "pp=2,microbatches=1"])
def test_evaluate_and_predict(ranks, layout, name):
    def compare():
        pair, batches = Pair(JOBS[name], layout), [vectors(6, 10), vectors(3, 11)]
        with pair.trainer as trainer:
            pair.step(vectors(8, 0))
            with torch.no_grad():
                placed = to_device(batches, shardwise.device())
                losses = [float(pair.job.loss(pair.plain.eval(), batch)) for batch in placed]
                logits = pair.plain(placed[0]["x"]).cpu()
            assert trainer.evaluate(batches)["loss"] == pytest.approx(
                np.average(losses, weights=[6, 3]), TOLERANCE
            )
            torch.testing.assert_close(trainer.predict(batches[0], lambda model, x: model(x["x"])), logits)
            pair.plain.train()
            pair.step(vectors(7, 1))

    ranks(2, compare)


class Dropped(Residual):
    def forward(self, x):
        return super().forward(functional.dropout(x, 0.5, self.training))


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("layout", [DP, FSDP, "dp=2,microbatches=2", PP, "dp=2,microbatches=1,recompute=1"])
def test_with_dropout_each_row_has_its_own_mask_and_the_gradient_is_that_of_the_loss(ranks, layout):
    """A linear probe's gradient is the features that backward saw. They must be the ones in the loss."""

    class Probed(Network):
        def __init__(self):
            super().__init__(Dropped)
            self.head = nn.Linear(WIDTH, 1, bias=False)

    def loss(model, batch):
        out = functional.dropout(model(batch["x"]), 0.25, model.training).flatten()
        different = (out[:, None] != out).sum() - (out == 0).sum() * (1 - (out == 0).sum())
        return out.norm(), {"different": different}

    def check():
        model, batch = Probed(), {"x": torch.ones(8, WIDTH)}
        weight = model.head.weight.detach().clone()
        with shardwise.Trainer(model, sgd(model), loss, batch, layout=layout) as trainer:
            result = trainer.step(batch)
            moved = weight - trainer.state_dict()["head.weight"]
        assert result.metrics["different"] == 8 * 7
        # The loss is homogeneous in the head's weight, so it equals that weight times its gradient.
        gradient = moved / 0.1 - 0.01 * weight
        assert float((gradient * weight).sum()) == pytest.approx(result.loss, rel=1e-3)
        return result.loss

    assert len(set(ranks(2, check))) == 1
