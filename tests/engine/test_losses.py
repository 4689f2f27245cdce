"""How the losses of slices add up, for the ways in which people write a loss and lay out a batch."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import shardwise
from shardwise.errors import InputError, LayoutError
from tests.awkward import CLASSES, Stack, case, sequences, token_loss
from tests.parity import check_parity, plain_step, sgd

SPLIT = ["dp=2,microbatches=2", "pp=2,microbatches=3"]


def logits_of(model, batch):
    return model(batch["x"], other=batch["other"])


def summed(model, batch):
    logits, labels = logits_of(model, batch).flatten(0, 1), batch["labels"].flatten()
    return functional.cross_entropy(logits, labels, reduction="sum") / 20


def class_weighted(model, batch):
    logits, labels = logits_of(model, batch).transpose(1, 2), batch["labels"]
    return functional.cross_entropy(logits, labels, torch.linspace(0.2, 2, CLASSES, device=logits.device))


def masked_by_hand(model, batch):
    mask = batch["labels"] >= 0
    return (logits_of(model, batch).square().sum(-1) * mask).sum() / mask.sum()


def distilled(model, batch):
    kept = batch["labels"] >= 0
    teacher = batch["other"][kept][:, :CLASSES].softmax(-1)
    return functional.kl_div(logits_of(model, batch)[kept].log_softmax(-1), teacher, reduction="batchmean")


def mean_without_nan(model, batch):
    return logits_of(model, batch).square().sum(-1).masked_fill(batch["labels"] < 0, torch.nan).nanmean()


def looped_over_rows(model, batch):
    return torch.stack([row.mean() ** 2 for row in logits_of(model, batch)]).mean()


def over_its_own_value(model, batch):
    return (loss := token_loss(model, batch)) / loss.detach()


def advantages_normalised(model, batch):
    chosen, advantage = logits_of(model, batch).log_softmax(-1)[..., 0], batch["other"][..., 0]
    advantage = (advantage - advantage.mean()) / advantage.std()
    return -((chosen - chosen.detach()).exp() * advantage).mean() + chosen.square().mean()


def with_a_small_sum(model, batch):
    return token_loss(model, batch) + 1e-7 * model.stem(batch["other"]).abs().sum()


def warming_up(model, batch):
    return logits_of(model, batch).square().mean() + 0 * contrastive(model, batch)


def contrastive(model, batch):
    features = logits_of(model, batch).mean(1)
    rows = torch.arange(len(features), device=features.device)
    return functional.cross_entropy(features @ features.T, rows)


def with_empty_slices(rows, step):
    batch = sequences(rows, step)
    batch["labels"][: rows // 2 + (rows > 2)] = -100
    return batch


def check(layout, loss=token_loss, batch=sequences, **options):
    return check_parity(lambda: case(loss=loss, batch=batch), layout, **options).notes


@pytest.mark.sweep
@pytest.mark.parametrize("layout", SPLIT)
@pytest.mark.parametrize("loss", [summed, class_weighted, masked_by_hand, looped_over_rows])
def test_the_count_is_found_by_itself(ranks, layout, loss):
    ranks(2, check, layout, loss)


@pytest.mark.parametrize("layout", [*SPLIT, "fsdp=2"])
def test_a_slice_with_nothing_to_count_adds_nothing(ranks, layout):
    ranks(2, check, layout, batch=with_empty_slices)


@pytest.mark.parametrize("layout", SPLIT)
def test_a_count_can_be_given(ranks, layout):
    ranks(2, check, layout, masked_by_hand, count=lambda batch: (batch["labels"] >= 0).sum())


def test_the_plan_says_where_rows_meet(ranks):
    assert "rows meet in matmul at test_losses.py" in " ".join(ranks(2, check, "dp=2", contrastive)[0])


@pytest.mark.parametrize("loss", [distilled, mean_without_nan])
def test_a_masked_mean_is_recognised_in_an_example_with_no_padding(ranks, loss):
    def batch(rows, step):
        padded = with_empty_slices(rows, step)
        return padded if step else padded | {"labels": padded["labels"].clamp(min=0)}

    ranks(2, check, SPLIT[0], loss, batch)


@pytest.mark.parametrize("loss", [over_its_own_value, advantages_normalised, with_a_small_sum, warming_up])
def test_coupling_that_leaves_the_losss_value_alone_is_exact(ranks, loss):
    ranks(2, check, "dp=2", loss)


def test_coupling_behind_a_gate_that_starts_at_zero_is_exact(ranks):
    class Gated(Stack):
        def __init__(self):
            super().__init__()
            self.gate = torch.nn.Parameter(torch.zeros(()))

        def body(self, x, other):
            return super().body(x + self.gate * x.mean(0), other)

    ranks(2, check_parity, lambda: case(Gated), "dp=2")


@pytest.mark.sweep
@pytest.mark.parametrize("layout", SPLIT)
@pytest.mark.parametrize("labelled_rows", [2, 7])
def test_a_term_that_the_example_lacks_is_exact(ranks, layout, labelled_rows):
    def batch(rows, step):
        return sequences(rows, step) | {"has_target": torch.arange(rows) < labelled_rows * (step > 0)}

    def loss(model, batch):
        total, chosen = (logits := logits_of(model, batch)).square().mean(), batch["has_target"]
        if chosen.any():
            total = total + functional.mse_loss(logits[chosen], batch["other"][chosen][..., :CLASSES])
        return total

    ranks(2, check, layout, loss, batch)


def weighted_errors(function):
    def loss(model, batch):
        logits = logits_of(model, batch)
        weight = (batch["labels"] >= 0)[..., None].expand_as(logits).to(logits)
        return function(logits, batch["other"][..., :CLASSES], weight=weight)

    return loss


def over_a_selections_length(model, batch):
    errors = logits_of(model, batch)[batch["labels"] >= 0]
    return errors.square().sum() / max(len(errors), 1)


@pytest.mark.parametrize(
    "loss",
    [weighted_errors(functional.l1_loss), weighted_errors(functional.mse_loss), over_a_selections_length],
    ids=["l1", "mse", "length"],
)
def test_a_count_that_the_example_hides_is_exact(ranks, loss):
    def batch(rows, step):
        padded = with_empty_slices(rows, step) if step == 1 else sequences(rows, step)
        return padded if step else padded | {"labels": padded["labels"].clamp(min=0)}

    ranks(2, check, SPLIT[0], loss, batch, rows=(7, 6, 5))


def logged_and_then_added(model, batch):
    terms = [token_loss(model, batch), contrastive(model, batch)]
    return sum(terms[: 1 + batch["is_late"]]), {"contrastive": terms[1].detach()}


def summed_and_then_divided(model, batch):
    total = logits_of(model, batch).square().sum()
    return total / (batch["labels"] >= 0).sum() if batch["is_late"] else total / 50


def over_fewer_rows(model, batch):
    losses = logits_of(model, batch).square().mean((1, 2))
    return losses[: len(losses) // 2 + 1 if batch["is_late"] else None].mean()


@pytest.mark.parametrize("loss", [logged_and_then_added, summed_and_then_divided, over_fewer_rows])
def test_a_change_that_runs_no_new_line_is_exact(ranks, loss):
    ranks(2, check, SPLIT[0], loss, lambda rows, step: sequences(rows, step) | {"is_late": step > 0})


@pytest.mark.parametrize("layout", ["dp=2,microbatches=1", "dp=2,microbatches=2"])
def test_a_buffer_that_starts_to_keep_rows_is_written_once_or_refused(ranks, layout):
    class Centred(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(CLASSES))

    def loss(model, batch):
        logits = logits_of(model, batch) - model.centre
        if batch["is_late"]:
            model.centre.lerp_(logits.detach().mean((0, 1)), 0.5)
        return logits.square().mean()

    def train():
        each = case(Centred, loss, lambda rows, step: sequences(rows, step) | {"is_late": step > 0})
        plain, batches = case(Centred).model, [each.batch(8, step) for step in range(3)]
        optimizer = sgd(plain)
        with shardwise.Trainer(each.model, sgd(each.model), loss, batches[0], layout=layout) as trainer:
            for batch in batches:
                plain_step(plain, optimizer, loss, batch, clip_norm=None)
                trainer.step(batch)
        torch.testing.assert_close(each.model.state_dict(), plain.state_dict())

    with nullcontext() if layout.endswith("1") else pytest.raises(LayoutError, match="changed the buffer"):
        ranks(2, train)


def reversed_after_its_use(model, batch):
    hidden = model.stem(batch["x"])
    loss = model.head(model.body(hidden, None)).square().mean()
    hidden.register_hook(lambda gradient: -gradient.clamp(-1e-3, 1e-3))
    return loss


def balanced_by_gradients(model, batch):
    terms = token_loss(model, batch), logits_of(model, batch).square().mean()
    norms = [torch.autograd.grad(x, model.head.weight, create_graph=True)[0].norm() for x in terms]
    return terms[0] + norms[0] / norms[1] * terms[1]


@pytest.mark.parametrize("loss", [reversed_after_its_use, balanced_by_gradients])
def test_a_loss_that_looks_at_gradients_sees_the_whole_batchs(ranks, loss):
    ranks(2, check, "dp=2", loss)


def test_what_the_loss_keeps_for_the_script_is_the_whole_batchs(ranks):
    def kept_and_expected():
        kept = {}

        def loss(model, batch):
            logits = logits_of(model, batch)
            kept.update(logits=logits.detach(), size=logits.square().mean().item())
            return logits.mean()

        each, batch = case(), sequences(7, 0)
        loss(each.model, batch)
        expected = dict(kept)
        with shardwise.Trainer(each.model, sgd(each.model), loss, batch, layout="dp=2") as trainer:
            trainer.step(batch)
        torch.testing.assert_close(kept["logits"].cpu(), expected["logits"])
        assert kept["size"] == pytest.approx(expected["size"], rel=1e-5)

    ranks(2, kept_and_expected)


def test_a_late_hook_on_a_parameter_must_be_linear(ranks):
    def train():
        each, batch = case(), sequences(7, 0)
        with shardwise.Trainer(each.model, sgd(each.model), each.loss, batch, layout="dp=2") as trainer:
            each.model.head.weight.register_hook(lambda gradient: gradient.triu())
            assert trainer.gradients(batch)["head.weight"][1, 0] == 0
            each.model.head.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
            with pytest.raises(LayoutError, match="not linear"):
                trainer.step(batch)

    ranks(2, train)


def test_a_known_line_that_reads_another_layers_parameter_is_a_new_path(ranks):
    def loss(model, batch):
        return token_loss(model, batch) + model.blocks[batch["penalised"]].up.weight.square().sum()

    def batch(rows, step):
        return sequences(rows, step) | {"penalised": step}

    with pytest.raises(LayoutError, match=r"blocks\.1\.up\.weight is now read outside"):
        ranks(2, check, "fsdp=2", loss, batch)


def test_a_loss_that_reads_its_own_backward_is_not_split(ranks):
    def loss(model, batch):
        token_loss(model, batch).backward()
        return token_loss(model, batch) / model.head.weight.grad.norm()

    with pytest.raises(LayoutError, match=r"reads \.grad"):
        ranks(2, check, "dp=2", loss)


def test_a_teacher_in_a_functional_call_is_exact(ranks):
    teacher = {name: 0.9 * x.detach() for name, x in case().model.named_parameters()}

    def loss(model, batch):
        weights = {name: x.to(batch["x"]) for name, x in teacher.items()}
        target = torch.func.functional_call(model, weights, (batch["x"], None))
        return functional.mse_loss(logits_of(model, batch), target)

    ranks(2, check, "dp=2", loss)


def test_a_wrong_count_is_refused(ranks):
    with pytest.raises(InputError, match="Leave `count` out"):
        ranks(2, check, "dp=2", count="rows")


@pytest.mark.parametrize("layout", SPLIT)
def test_a_batch_that_slices_itself(ranks, layout):
    @dataclass
    class TimeFirst:
        x: torch.Tensor
        labels: torch.Tensor

        def __len__(self):
            return self.x.shape[1]

        def __getitem__(self, rows):
            return TimeFirst(self.x[:, rows], self.labels[:, rows])

    def batch(rows, step):
        return TimeFirst(*(sequences(rows, step)[name].transpose(0, 1) for name in ("x", "labels")))

    def loss(model, batch):
        return token_loss(model, {"x": batch.x, "other": batch.x, "labels": batch.labels})

    ranks(2, check, layout, loss, batch)


@pytest.mark.parametrize("layout", SPLIT)
def test_each_metric_is_weighted_by_what_it_is_a_mean_over(ranks, layout):
    def loss(model, batch):
        is_right = logits_of(model, batch).argmax(-1) == batch["labels"]
        of_tokens, of_rows = is_right[batch["labels"] >= 0].float().mean(), batch["x"][:, 0, 0].mean()
        return token_loss(model, batch), {"tokens": of_tokens, "percent": 100 * of_tokens, "rows": of_rows}

    def found_and_expected():
        each = case()
        batch = each.batch(7, 0)
        expected = {name: float(value) for name, value in loss(each.model, batch)[1].items()}
        with shardwise.Trainer(each.model, sgd(each.model), loss, batch, layout=layout) as trainer:
            return trainer.step(batch).metrics, pytest.approx(expected, rel=1e-5)

    for found, expected in ranks(2, found_and_expected):
        assert found == expected


def test_a_batch_with_nothing_to_count_is_skipped_with_a_warning(ranks):
    def step_on_padding():
        each = case()
        batch = each.batch(4, 0)
        with shardwise.Trainer(each.model, sgd(each.model), each.loss, batch, layout="dp=2") as trainer:
            with warnings.catch_warnings(record=True) as caught:
                result = trainer.step(batch | {"labels": torch.full_like(batch["labels"], -100)})
            return result.skipped, trainer.steps, [str(each.message) for each in caught]

    (skipped, steps, (message,)), other = ranks(2, step_on_padding)
    assert (skipped, steps) == other[:2] == (True, 0)
    assert "holds nothing that counts" in message
