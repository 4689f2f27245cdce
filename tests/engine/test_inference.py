"""`evaluate`, `predict`, `gathered` and the moving average, against one process."""

import copy
from unittest import mock

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwise
from shardwise.engine.full_model import FullModel
from shardwise.errors import InputError, NoFitError
from tests.architectures import ARCHITECTURES
from tests.parity import plain_step, sgd

PRIME_ROWS = 13
DECAY = 0.6
LAYOUTS = [
    *((2, each) for each in ("single", "dp=2", "dp=2,zero=1", "fsdp=2", "tp=2", "pp=2,microbatches=2")),
    *((4, each) for each in ("fsdp=2,tp=2", "dp=2,pp=2,schedule=interleaved")),
]


def logits(model, batch):
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def accuracy(model, batch):
    labels = batch["labels"][:, 1:]
    is_right = logits(model, batch)[:, :-1].argmax(-1) == labels
    return {"accuracy": is_right[labels >= 0].float().mean(), "length": (labels >= 0).sum(1).float().mean()}


def greedy(model, batch):
    prompt = batch["input_ids"][:1, :3].to(model.device)
    return model.eval().generate(prompt, max_new_tokens=6, do_sample=False).tolist()


def trained_pair(layout):
    """A trainer, a plain model and its average, after the same steps."""
    case = ARCHITECTURES["GPT-2"]()
    plain = copy.deepcopy(case.model).to(shardwise.device())
    optimizer, average = sgd(plain), AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    average.update_parameters(plain)
    trainer = shardwise.Trainer(
        case.model, sgd(case.model), case.loss, case.batch(5, 0), layout=layout, ema=DECAY
    )
    for step in range(3):
        trainer.step(case.batch(5, step))
        plain_step(plain, optimizer, case.loss, case.batch(5, step), None)
        average.update_parameters(plain)
    return case, trainer, plain.cpu().eval(), average.module.cpu()


@torch.no_grad()
def check_evaluate_and_predict(case, trainer, plain):
    whole = case.batch(PRIME_ROWS, 0)
    rows = [{name: field[row] for name, field in whole.items()} for row in range(PRIME_ROWS)]
    expected = {
        name: float(x) for name, x in (accuracy(plain, whole) | {"loss": case.loss(plain, whole)}).items()
    }
    assert trainer.evaluate(shardwise.Loader(rows, 4), accuracy) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(trainer.predict(whole, logits), logits(plain, whole))
    assert case.model.training


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("size", "layout"), LAYOUTS)
def test_every_use_of_the_model_equals_one_process(ranks, size, layout):
    def use():
        case, trainer, plain, average = trained_pair(layout)
        batch = case.batch(5, 0)
        with trainer:
            check_evaluate_and_predict(case, trainer, plain)
            with trainer.gathered() as model:
                assert greedy(model, batch) == greedy(plain, batch)
            with trainer.gathered(ema=True) as model:
                torch.testing.assert_close(model.state_dict(), average.state_dict(), check_device=False)
            assert case.model.training
            with torch.no_grad():
                assert trainer.step(batch).loss == pytest.approx(float(case.loss(plain, batch)), rel=1e-5)

    ranks(size, use)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2", "pp=2"])
def test_a_model_that_does_not_fit_whole_is_evaluated_but_not_lent(ranks, layout):
    def use():
        case, trainer, plain, _ = trained_pair(layout)
        with trainer, mock.patch.object(FullModel, "_worst_shortage", return_value=2**20):
            check_evaluate_and_predict(case, trainer, plain)
            with pytest.raises(NoFitError, match=r"1(\.0+)? MiB over"), trainer.gathered():
                pass

    ranks(2, use)


def test_predict_joins_lists_and_arrays_too(ranks):
    def with_names(model, batch):
        return {"name": batch["name"], "first": batch["input_ids"][:, 0].cpu().numpy(), "unused": None}

    def predict():
        case, trainer, _, _ = trained_pair("dp=2")
        batch = case.batch(7, 0) | {"name": list("abcdefg")}
        with trainer:
            found = trainer.predict(batch, with_names)
            with pytest.raises(InputError, match="gave a int as result"):
                trainer.predict(batch, lambda _, rows: len(rows["name"]))
        assert (found["name"], list(found["first"])) == (batch["name"], batch["input_ids"][:, 0].tolist())

    ranks(2, predict)


def test_misuse_is_named_and_the_trainer_goes_on(ranks):
    def misuse():
        case, trainer, _, _ = trained_pair("dp=2")
        batch = case.batch(5, 0)
        with pytest.raises(InputError, match=r"pass \[batch\]"):
            trainer.evaluate(batch)
        with pytest.raises(InputError, match="no rows that count"):
            trainer.evaluate([])
        with pytest.raises(InputError, match="For means, use evaluate"):
            trainer.predict(batch, case.loss)
        with trainer.gathered(), pytest.raises(InputError, match="Call it after that block"):
            trainer.step(batch)
        assert not trainer.step(batch).skipped
        trainer.close()
        with pytest.raises(InputError, match="closed trainer"):
            trainer.step(batch)

    ranks(2, misuse)
