"""Batches that are split by their examples and collated afterwards, against one process that collates all."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise.data.batch import to_device
from shardwise.data.uncollated import Uncollated
from shardwise.errors import InputError, LayoutError
from tests.collators import (
    KINDS,
    SPLIT,
    WHOLE,
    Model,
    examples,
    masked,
    packed,
    padded,
    pairs,
    pooled,
    preference_loss,
    token_loss,
)
from tests.parity import assert_same_update, plain_copy, plain_step, sgd, weights_of

LAYOUTS = ["dp=2", "fsdp=2", "tp=2", "pp=2,microbatches=2", "dp=2,microbatches=3"]


def check_steps(loss, batches, layout, step=shardwise.Trainer.step, model=None):
    """The first batch is the example."""
    model = model or Model()
    plain = plain_copy(model)
    optimizer, start = sgd(plain), weights_of(plain)
    with shardwise.Trainer(model, sgd(model), loss, batches[0], layout=layout) as trainer:
        for batch in batches:
            whole = batch.collate(copy.deepcopy(batch.rows))
            expected = plain_step(plain, optimizer, loss, whole, None)[0]
            assert step(trainer, batch).loss == pytest.approx(expected, rel=2e-5)
        expected = loss(plain, to_device(whole, shardwise.device())).item()
        assert trainer.evaluate([batch])["loss"] == pytest.approx(expected, rel=2e-5)
        assert_same_update(
            trainer.state_dict(),
            weights_of(plain),
            start,
            1e-4 if next(model.parameters()).dtype == torch.float32 else 1e-9,
        )
    return trainer.plan


def batches_of(collate, counts=(7, 5, 1, 6)):
    return [Uncollated(examples(count, seed), collate) for seed, count in enumerate(counts)]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SPLIT)
def test_each_microbatch_is_collated_alone_and_the_update_is_the_whole_batchs(ranks, name, layout):
    def train():
        seen = []

        def collate(rows):
            seen.append(len(rows))
            return SPLIT[name].collate(rows)

        def step(trainer, batch):
            trainer.gradients(batch)  # Any new path is analysed here.
            seen.clear()
            result, layout = trainer.step(batch), trainer.plan.layout
            assert len(seen) <= layout.microbatches
            assert len(batch) < 5 or (max(seen) < len(batch)) == (layout.replicas * layout.microbatches > 1)
            return result

        check_steps(SPLIT[name].loss, batches_of(collate), layout, step)

    ranks(2, train)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WHOLE)
def test_a_batch_whose_examples_meet_is_collated_whole(ranks, name, layout):
    def train():
        model = Model().double()  # The contrastive loss's steps magnify fp32's rounding.
        run = partial(check_steps, WHOLE[name].loss, batches_of(WHOLE[name].collate), layout, model=model)
        if name == "attention across a pack" and "microbatches" in layout:
            with pytest.raises(LayoutError, match="packed together"):
                run()
        else:
            run()

    ranks(2, train)


@pytest.mark.parametrize("name", ["padded", "mean over padding"])
def test_padding_that_the_example_lacked_is_checked_when_it_first_comes(ranks, name):
    batches = [Uncollated(examples(6, lengths=[9]), padded), *batches_of(padded, (6, 5))]
    ranks(2, check_steps, KINDS[name].loss, batches, "dp=2")


def test_an_example_of_one_row_repeated_hides_no_collator_that_mixes_rows(ranks):
    collate, loss, _ = WHOLE["next example's labels"]
    rows = examples(6, lengths=[5])
    ranks(
        2,
        check_steps,
        loss,
        [Uncollated([dict(rows[0]) for _ in rows], collate), Uncollated(rows, collate)],
        "dp=2",
    )


def test_another_collate_function_is_analysed_before_its_update(ranks):
    def alone(rows):
        batch = padded(rows)
        return batch | {"partners": batch["labels"][:, 0]}

    collate, loss, _ = WHOLE["next example's labels"]
    ranks(2, check_steps, loss, [*batches_of(alone, [6]), *batches_of(collate, [7])], "dp=2")


@pytest.mark.parametrize("name", ["pairs", "in-batch negatives"])
def test_each_replica_may_pass_its_own_examples(ranks, name):
    def step(trainer, batch):
        rows = [batch.rows[:2], batch.rows[2:]][trainer.replica]
        return trainer.step(Uncollated(rows, batch.collate), local=True)

    ranks(2, check_steps, KINDS[name].loss, batches_of(pairs), "dp=2", step)


@pytest.mark.parametrize("name", ["padded", "pairs"])
def test_a_batch_that_comes_collated_gives_the_same_update(ranks, name):
    def step(trainer, batch):
        return trainer.step(batch.collated())

    def train():
        with pytest.warns(match="by examples") if name == "pairs" else nullcontext():
            check_steps(SPLIT[name].loss, batches_of(SPLIT[name].collate), "dp=2", step)

    ranks(2, train)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2,microbatches=2"])
@pytest.mark.parametrize("has_generator", [False, True])
def test_the_ranks_of_a_replica_collate_with_the_same_random_numbers(ranks, layout, has_generator):
    def train():
        torch.manual_seed(dist.get_rank())
        generator, seen = torch.Generator().manual_seed(dist.get_rank()), []

        def collate(rows):
            return masked(rows, partial(torch.rand, generator=generator if has_generator else None))

        def loss(model, batch):
            seen.append(batch["tokens"].tolist())
            return token_loss(model, batch)

        model, batch = Model(), Uncollated(examples(6), collate)
        with shardwise.Trainer(model, sgd(model), loss, batch, layout=layout) as trainer:
            trainer.step(batch)
            seen.clear()
            trainer.step(batch)
            trainer.step(batch)
        return seen

    first, second = ranks(2, train)
    assert first == second
    assert first[0] != first[len(first) // 2]


def test_ranks_of_a_replica_that_collate_differently_make_no_update(ranks):
    def train():
        def collate(rows):
            batch = padded(rows)
            return batch | {"labels": batch["labels"].clamp(max=5 + dist.get_rank())}

        model, batch = Model(), Uncollated(examples(6), collate)
        with shardwise.Trainer(model, sgd(model), token_loss, batch, layout="tp=2") as trainer:
            with pytest.raises(InputError, match="collated the same examples differently"):
                trainer.step(batch)
            assert trainer.steps == 0

    ranks(2, train)


@pytest.mark.parametrize("layout", ["dp=2,microbatches=2", "tp=2"])
def test_predictions_are_those_of_the_whole_batch_in_its_order(ranks, layout):
    def logits(model, batch):
        return model(batch["tokens"], batch.get("mask"), batch.get("positions"))

    def margins(model, batch):
        return torch.sub(*pooled(model, batch).chunk(2))

    def predict():
        for collate, loss, functions in [
            (padded, token_loss, [pooled, logits]),
            (pairs, preference_loss, [margins, pooled]),
            (packed, token_loss, [logits]),
        ]:
            model, batch = Model(), Uncollated(examples(7), collate)
            expected = [fn(model, batch.collated()).detach() for fn in functions]
            with shardwise.Trainer(model, sgd(model), loss, batch, layout=layout) as trainer:
                torch.testing.assert_close([trainer.predict(batch, fn) for fn in functions], expected)

    ranks(2, predict)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("layout", LAYOUTS[::-1])
def test_transformers_padding_free_batches_match_one_process(ranks, layout):
    def train():
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=16, use_cache=False, **sizes)
        )
        collate = transformers.DataCollatorWithFlattening()
        rows = [[{"input_ids": x["tokens"]} for x in examples(count, count)] for count in (7, 5, 1, 6)]
        batches = [Uncollated(each, collate) for each in rows]
        check_steps(lambda model, batch: model(**batch).loss, batches, layout, model=model)

    ranks(2, train)
