"""Models that do more in `train(mode)` than set a flag, and forwards that are swapped during training."""

from types import MethodType

import pytest
import torch
from torch import nn

import shardwise
from shardwise.errors import LayoutError, ShardwiseWarning
from tests.awkward import Block, Stack, case
from tests.parity import assert_close, plain_step, sgd


def without_gradient(layer, x):
    with torch.no_grad():
        return type(layer).forward(layer, x)


class SwapsKernels(Stack):
    """As transformers does with `use_kernels=True`."""

    def train(self, mode=True):
        for block in self.blocks:
            block.norm.forward = MethodType(nn.LayerNorm.forward if mode else without_gradient, block.norm)
            block.up.forward = MethodType(nn.Linear.forward if mode else without_gradient, block.up)
        return super().train(mode)


def trainer_of(each, layout):
    batch = each.batch(4, 0)
    return shardwise.Trainer(each.model, sgd(each.model), each.loss, batch, layout=layout), batch


@pytest.mark.filterwarnings("error::shardwise.ShardwiseWarning")
@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
def test_training_kernels_come_back_after_every_use_in_eval_mode(ranks, layout):
    def evaluate_then_train():
        plain = case(SwapsKernels)
        trainer, batch = trainer_of(each := case(SwapsKernels), layout)
        expected = plain_step(plain.model.to(shardwise.device()), sgd(plain.model), plain.loss, batch)[2]

        def sample():
            with trainer.gathered() as model:
                model.eval()

        uses = (
            lambda: trainer.evaluate([batch]),
            lambda: trainer.predict(batch, lambda model, rows: model(rows["x"], rows["other"])),
            sample,
            lambda: each.model.eval().train(),
        )
        with trainer:
            for use in uses:
                use()
                assert_close(trainer.gradients(batch), expected, 2e-5, "the gradient")

    ranks(2, evaluate_then_train)


def test_a_swapped_forward_is_reported_once(ranks):
    def swap():
        trainer, batch = trainer_of(each := case(), "single")
        with trainer:
            each.model.blocks[1].forward = MethodType(without_gradient, each.model.blocks[1])
            with pytest.warns(ShardwiseWarning, match=r"forward of blocks\.1 was replaced") as caught:
                assert not any(trainer.step(batch).skipped for _ in range(2))
        return len(caught)

    assert ranks(1, swap) == [1]


def test_tp_refuses_a_new_forward_around_the_layers_that_it_split(ranks):
    def swap():
        trainer, batch = trainer_of(each := case(), "tp=2")
        block = each.model.blocks[1]
        with trainer:
            block.forward = lambda x: block.down(block.up(x).softmax(-1))
            for _ in range(2):
                with pytest.raises(LayoutError, match=r"forward of blocks\.1 was replaced.* tp was planned"):
                    trainer.step(batch)
            block.forward = MethodType(Block.forward, block)
            assert not trainer.step(batch).skipped

    ranks(2, swap)
