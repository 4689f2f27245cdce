"""A forward that changes the model gives one device's result, or the layout is refused with the reason."""

import copy

import pytest
import torch

import shardwise
from shardwise.data.batch import to_device
from shardwise.errors import LayoutError
from tests import stateful
from tests.awkward import Stack, case, sequences, token_loss
from tests.parity import RAGGED_ROWS, assert_same_update, plain_step, sgd, weights_of

DP, ZERO, FSDP, TP = "dp=2,zero=0,microbatches=1", "dp=2,zero=1,microbatches=1", "fsdp=2", "tp=2"
PP, MICROBATCHES, RECOMPUTE = "pp=2,microbatches=2", "microbatches=2", "recompute=1"
LAYOUTS = ("single", DP, ZERO, FSDP, TP, PP, MICROBATCHES, RECOMPUTE)
CARRIES, NO_RERUN = "each forward carries on", "no part of the model can safely run twice"
OWN_BACKWARD = "an autograd.Function computes the gradients"
REFUSALS = {
    "Counter": {PP: CARRIES, MICROBATCHES: f"{CARRIES} (calls|schedule)"},
    "CountingBlocks": {PP: CARRIES, MICROBATCHES: CARRIES},
    "CountingBuffers": {PP: CARRIES, MICROBATCHES: CARRIES, RECOMPUTE: NO_RERUN},
    "MomentumTeacher": {FSDP: "teacher.weight new", PP: "teacher.weight", MICROBATCHES: CARRIES},
    "MaxNorm": {FSDP: "head.weight new"},
    "ClampedAfterUse": {FSDP: "stem.bias new", PP: "stem.bias|some state", MICROBATCHES: CARRIES},
    "RescaledForInference": {},
    "Scratch": {},
    "SwitchedAdapters": {},
    "SwitchedGlobal": {RECOMPUTE: NO_RERUN},
    "GrowingList": {},
    "SmallTermsInAList": {},
    "RerunsItsBlocks": dict.fromkeys((FSDP, TP, PP, RECOMPUTE), OWN_BACKWARD),
    "RerunsInsideBlocks": {TP: OWN_BACKWARD},
}


def build(model, layout, **options):
    return shardwise.Trainer(model, sgd(model), token_loss, sequences(7, 0), layout=layout, **options)


def plain_evaluation(model, batch):
    with torch.no_grad():
        loss = float(token_loss(model.eval(), to_device(batch, shardwise.device())))
    model.train()
    return loss


def train_beside_plain(name, layout):
    """One batch has fewer rows than there are replicas, and so has the evaluation in between."""
    model = case(getattr(stateful, name)).model
    if reason := REFUSALS[name].get(layout):
        with pytest.raises(LayoutError, match=reason):
            build(model, layout)
        return
    plain = copy.deepcopy(model).to(shardwise.device())
    optimizer, start = sgd(plain), weights_of(plain)
    with build(model, layout) as trainer:
        for step, rows in enumerate((*RAGGED_ROWS, 4)):
            batch = sequences(rows, step)
            loss, _, _ = plain_step(plain, optimizer, token_loss, batch, clip_norm=None)
            assert trainer.step(batch).loss == pytest.approx(loss, rel=1e-4), (layout, step)
            if step in (1, 2):
                assert trainer.evaluate([batch])["loss"] == pytest.approx(
                    plain_evaluation(plain, batch), rel=1e-4
                )
            if step == 3:
                with trainer.gathered():
                    assert plain_evaluation(model, batch) == pytest.approx(
                        plain_evaluation(plain, batch), rel=1e-4
                    )
    assert_same_update(weights_of(model), weights_of(plain), start, 1e-4)
    assert getattr(model, "calls", None) == getattr(plain, "calls", None)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", REFUSALS)
def test_a_model_that_changes_itself_is_exact_or_refused(ranks, name, layout):
    ranks(2, train_beside_plain, name, layout)


def test_each_kind_under_the_layout_that_it_endangers(ranks):
    def train():
        for name, layout in (
            *(("Counter", DP), ("Counter", "single"), ("Counter", MICROBATCHES), ("MomentumTeacher", ZERO)),
            *(("MomentumTeacher", MICROBATCHES), ("RescaledForInference", FSDP), ("Scratch", PP)),
            *(("SwitchedAdapters", RECOMPUTE), ("SwitchedGlobal", RECOMPUTE), ("GrowingList", RECOMPUTE)),
            *(("CountingBlocks", RECOMPUTE), ("SmallTermsInAList", PP), ("RerunsItsBlocks", PP)),
        ):
            train_beside_plain(name, layout)
        with pytest.raises(LayoutError, match=r"writes random numbers to head\.bias"):
            build(case(stateful.WeightNoise).model, DP)
        with pytest.raises(LayoutError, match=f"{CARRIES} calls"):
            build(case(stateful.CounterBuiltInEvalMode).model.eval(), MICROBATCHES)

    ranks(2, train)


def test_a_momentum_teacher_outside_the_model_follows_it_on_every_rank(ranks):
    def job():
        model = case().model
        teacher = copy.deepcopy(model).requires_grad_(False).to(shardwise.device())

        def loss(model, batch):
            with torch.no_grad():
                for ours, theirs in zip(teacher.parameters(), model.parameters(), strict=True):
                    ours.lerp_(theirs, 0.3)
            return (model(batch["x"], None) - teacher(batch["other"], None)).square().mean()

        return model, teacher, loss

    def train():
        for layout in (FSDP, "single"):
            (model, teacher, loss), (plain, plain_teacher, plain_loss) = job(), job()
            optimizer, start = sgd(plain.to(shardwise.device())), weights_of(plain)
            options = {"layout": layout, "frozen": teacher}
            with shardwise.Trainer(model, sgd(model), loss, sequences(7, 0), **options) as trainer:
                for step, rows in enumerate(RAGGED_ROWS):
                    plain_step(plain, optimizer, plain_loss, sequences(rows, step), clip_norm=None)
                    trainer.step(sequences(rows, step))
            assert_same_update(weights_of(teacher), weights_of(plain_teacher), start, 1e-4)
        model, _, loss = job()
        with pytest.raises(LayoutError, match=CARRIES):
            shardwise.Trainer(model, sgd(model), loss, sequences(7, 0), layout=MICROBATCHES)

    ranks(2, train)


@pytest.mark.parametrize("layout", [FSDP, TP, MICROBATCHES, RECOMPUTE])
def test_a_write_that_set_up_did_not_see_stops_the_step(ranks, layout):
    def train():
        model = case(Stack).model
        trainer = build(model, layout)
        trainer.step(sequences(4, 0))

        def shrink(layer, _):
            layer.weight.data[0].mul_(0.9)

        model.blocks[1].up.register_forward_pre_hook(shrink)
        with pytest.raises(LayoutError, match=r"wrote blocks\.1\.up\.weight, which it did not do at set-up"):
            trainer.step(sequences(4, 1))
        assert trainer.steps == 1
        trainer.close(restore=False)

    ranks(2, train)


def test_a_buffer_written_between_a_block_and_its_recomputation_stops_the_step(ranks):
    def train():
        model = case(Stack).model
        model.blocks[0].register_buffer("mask", torch.ones(3), persistent=False)
        trainer = build(model, RECOMPUTE)
        model.head.register_forward_hook(lambda *_: model.blocks[0].mask.zero_().sum() * 0 + _[2])
        with pytest.raises(LayoutError, match=r"blocks\.0\.mask was written in place"):
            trainer.step(sequences(4, 1))
        trainer.close(restore=False)

    ranks(1, train)
