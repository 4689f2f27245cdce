"""Habits of scripts that depend on when, how often or on which rows the stock trainer runs their code."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from shardwise.errors import InputError, ShardwiseWarning
from shardwise.integrations.transformers import with_shardwise
from shardwise.integrations.transformers.trainer.batches import KeepingRows, first_batches, keep_rows
from shardwise.integrations.transformers.trainer.callbacks import warn_of_gradients_in_step
from tests.integrations import hosts
from tests.integrations.hosts import build, trained
from tests.integrations.test_transformers_trainer_scripts import translation, with_class

FSDP = {"layout": "fsdp=2"}
SHORT = {"max_steps": 2}


class TwoPasses(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        first = super().training_step(model, inputs, num_items_in_batch)
        other = {**inputs, "labels": (inputs["labels"] + 1) % 3}
        return first + super().training_step(model, other, num_items_in_batch)


class Shrinker(transformers.TrainerCallback):
    """Its event names no model."""

    def on_step_end(self, args, state, control, **kwargs):
        self.shrink(kwargs)

    @torch.no_grad()
    def shrink(self, kwargs):
        for parameter in kwargs["model"].parameters():
            parameter.div_(1 + parameter.norm() / 100)


class Doubled(transformers.Seq2SeqTrainer):
    """The stock class does not ask it for the loss beside generated tokens."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * model(**inputs).loss


def nothing_to_score():
    """As when truncation leaves only the prompts."""
    rows = [row | {"labels": row["input_ids"]} for row in hosts.tokenized(0)]
    blank = [row | {"labels": [-100] * len(row["labels"])} for row in rows[:8]]
    collator = transformers.DataCollatorForSeq2Seq(hosts.tokenizer())
    return hosts.causal(train_dataset=rows, eval_dataset=blank + rows[:8], data_collator=collator)


def matryoshka():
    from sentence_transformers.sentence_transformer import losses

    cls, arguments, parts, settings = hosts.sentences()
    parts["loss"] = losses.MatryoshkaLoss(parts["model"], parts["loss"], [16, 8])
    return cls, arguments, parts, settings


HABITS = {
    "two passes": partial(with_class, TwoPasses),
    "callback with a helper": partial(hosts.causal, callbacks=[Shrinker]),
    "own loss and generation": partial(with_class, Doubled, translation),
    "batch without labels": nothing_to_score,
    "matryoshka": matryoshka,
}


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_gives_the_stock_result(ranks, tmp_path, name):
    outcome = ranks(2, trained, HABITS[name], tmp_path, FSDP, **SHORT)[1]
    outcome.check(trained(HABITS[name], tmp_path, **SHORT))


class Bare(torch.nn.Module):
    """Without labels it returns a tensor, whose only row the stock trainer would unwrap."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, x, labels=None):
        logits = self.layer(x)
        return logits if labels is None else (torch.nn.functional.cross_entropy(logits, labels), logits)


@pytest.mark.corner
def test_a_slice_of_one_row_keeps_its_dimension(ranks, tmp_path):
    rows = [{"x": torch.arange(4.0) * number} for number in range(10)]

    def run(options=None):
        parts = {"model": Bare(), "train_dataset": [row | {"labels": 1} for row in rows]}
        job = transformers.Trainer, transformers.TrainingArguments, parts, {"eval_strategy": "no"}
        return build(lambda: job, tmp_path, options).predict(rows).predictions

    np.testing.assert_allclose(ranks(2, run, {"layout": "dp=2"})[0], run(), atol=1e-5)


@pytest.mark.corner
def test_generated_rows_are_padded_as_in_the_whole_batch(ranks, tmp_path):
    def run(options=None):
        def stops(input_ids, scores):
            """After as many tokens as the input has, and 21 at the least."""
            return input_ids.shape[1] >= 21 + lengths[-1]

        def generate(**inputs):
            lengths.append(inputs["attention_mask"].sum(1))
            criteria = transformers.StoppingCriteriaList([stops])
            return stock_generate(**inputs, stopping_criteria=criteria, suppress_tokens=[1])

        trainer, lengths = build(translation, tmp_path, options, generation_max_length=40), []
        stock_generate, trainer.model.generate = trainer.model.generate, generate
        return trainer.predict(sorted(trainer.eval_dataset[:8], key=lambda x: len(x["input_ids"])))[0]

    np.testing.assert_array_equal(ranks(2, run, {"layout": "dp=2"})[0], run())


def test_examples_are_kept_unless_collating_draws_random_numbers():
    rows = hosts.tokenized(0)
    assert KeepingRows(hosts.causal()[2]["data_collator"])(hosts.tokenized(0)).rows == rows
    assert KeepingRows(transformers.DataCollatorWithFlattening())(hosts.tokenized(0)).rows == rows
    assert KeepingRows(hosts.masked()[2]["data_collator"])(rows).rows is None


def test_a_look_at_the_data_takes_nothing_from_the_generators_of_the_collator_and_the_loader():
    def two_epochs(looks):
        collator = transformers.DataCollatorForLanguageModeling(hosts.tokenizer(), seed=3)
        order = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        loader = keep_rows(torch.utils.data.DataLoader(hosts.tokenized(0), 8, collate_fn=collator, **order))
        first = list(loader)
        assert not looks or list(first_batches(loader))
        return [dict(batch) for batch in (*first, *loader)]

    torch.testing.assert_close(two_epochs(looks=True), two_epochs(looks=False))


def test_a_step_that_looks_for_gradients_is_told_of_none():
    class Adversarial(TwoPasses):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.attack(model)

        def attack(self, model):
            return [each for each in model.parameters() if each.grad is not None]

    with pytest.warns(ShardwiseWarning, match="Adversarial.training_step will find no gradients"):
        warn_of_gradients_in_step(object.__new__(Adversarial))


def test_a_subclass_of_the_result_may_not_hide_its_hooks():
    with pytest.raises(InputError, match=r"get_train_dataloader.*with_shardwise\(Late\)"):

        class Late(with_shardwise(transformers.Trainer)):
            def get_train_dataloader(self):
                return []
