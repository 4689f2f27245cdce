"""Between steps, a script gets a parameter's right value or an error, wherever the layout has put it."""

import copy
import io

import pytest
import torch
from torch import nn

import shardwise
from shardwise.errors import InputError
from tests.awkward import case, sequences, token_loss
from tests.parity import assert_same_update, plain_step, sgd, weights_of

LAYOUTS = ["fsdp=2", "tp=2", "pp=2,microbatches=2", "single"]
READS = (
    lambda p: p.norm(),
    lambda p: p.data.abs().max(),
    lambda p: p[0].clone(),
    lambda p: p.T.sum(0),
    lambda p: torch.tensor(p.detach().cpu().numpy()),
    lambda p: torch.tensor(p.tolist()),
    lambda p: torch.cat([p.flatten()]),
    lambda p: torch.zeros(p.shape, device=p.device).add_(p.detach()),
    lambda p: torch.zeros(p.shape, device=p.device).copy_(p.detach()),
    lambda p: copy.deepcopy(p).sum(),
    lambda p: torch.save(p.detach().clone(), io.BytesIO()) or p.sum(),
    lambda p: torch._foreach_norm([p])[0],
)


def build(model, layout):
    return shardwise.Trainer(model, sgd(model), token_loss, sequences(4, 0), layout=layout)


def elementwise_writes(model, masks, averages):
    with torch.no_grad():
        for parameter, mask, average in zip(model.parameters(), masks, averages, strict=True):
            parameter.data.clamp_(-0.2, 0.2)
            parameter.data *= mask
            average.lerp_(parameter, 0.5)
            parameter.copy_(0.9 * parameter + 0.1 * average)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_read_is_right_or_refused_and_an_elementwise_write_is_kept(ranks, layout):
    def train():
        model = case().model
        plain = copy.deepcopy(model).to(shardwise.device())
        optimizer, start, refused = sgd(plain), weights_of(plain), 0
        masks = [(each.abs() > 0.02).float() for each in plain.parameters()]
        with build(model, layout) as trainer:
            model.to(shardwise.device()).zero_grad()
            assert [x.shape for x in model.parameters()] == [x.shape for x in plain.parameters()]
            ours, theirs = ([x.detach().clone() for x in each.parameters()] for each in (model, plain))
            for step in range(3):
                plain_step(plain, optimizer, token_loss, sequences(4, step), clip_norm=None)
                trainer.step(sequences(4, step))
                elementwise_writes(plain, masks, theirs)
                elementwise_writes(model, masks, ours)
            for (name, parameter), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
                assert "nan" not in repr(parameter)
                for read in READS if parameter.ndim == 2 else ():
                    try:
                        found = read(parameter)
                    except InputError as error:
                        assert name in str(error)  # noqa: PT017
                        assert "trainer.gathered()" in str(error)  # noqa: PT017
                        refused += 1
                    else:
                        torch.testing.assert_close(found, read(expected))
            with trainer.gathered():
                assert {type(each) for each in model.parameters()} == {nn.Parameter}
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        assert_same_update(weights_of(model), weights_of(plain), start, 1e-4)
        return refused

    assert ranks(2, train)[1] > 0


def test_a_step_sees_plain_parameters_and_a_closed_trainer_leaves_no_nan(ranks):
    def train():
        model, seen = case().model, set()
        trainer = build(model, "fsdp=2")
        model.head.register_forward_hook(lambda head, *_: seen.add(type(head.weight)))
        trainer.step(sequences(4, 0))
        assert seen == {nn.Parameter}
        with pytest.raises(InputError, match=r"all of head\.weight"):
            nn.init.normal_(model.head.weight)
        trainer.close(restore=False)
        with pytest.raises(InputError, match="did not give back"):
            torch.save(model.state_dict(), io.BytesIO())
        with pytest.raises(InputError, match="has no values"):
            build(model, "fsdp=2")

    ranks(2, train)
