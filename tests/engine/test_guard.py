"""Between steps, a script gets a parameter's right value or an error, wherever the layout has put it."""

import copy
import io
import math
import warnings

import pytest
import torch
from torch import nn

import shardwise
from shardwise.errors import InputError, ShardwiseWarning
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
                        with warnings.catch_warnings(record=True, action="always") as warned:
                            found = read(parameter)
                        found.tolist()  # On an idle rank, a result may itself be guarded.
                    except InputError as error:
                        assert name in str(error)  # noqa: PT017
                        assert "trainer.gathered()" in str(error)  # noqa: PT017
                        refused += 1
                    else:
                        if warned:
                            assert (layout, found.ndim, bool(found.isnan())) == ("single", 0, True)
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


def test_an_idle_rank_can_log_a_number(ranks):
    def train():
        model = case().model
        with (
            build(model, "single") as trainer,
            warnings.catch_warnings(record=True, action="always") as warned,
        ):
            trainer.step(sequences(4, 0))
            logged = [
                float(model.head.weight.detach().norm()),
                model.head.weight.flatten().abs().max().item(),
            ]
        return list(map(math.isnan, logged)), any(x.category is ShardwiseWarning for x in warned)

    assert list(ranks(2, train)) == [([False, False], False), ([True, True], True)]


@pytest.mark.parametrize("layout", ["fsdp=2", "dp=2,zero=1"])
def test_a_parameter_leads_to_its_shards_optimizer_state(ranks, layout):
    def edit(model, state):
        for parameter in (each for each in model.parameters() if each in state):
            if parameter is model.head.weight:
                del state[parameter]
            elif parameter.ndim == 1:
                state[parameter]["momentum_buffer"] = torch.full_like(parameter, 0.1)
            else:
                state.get(parameter)["momentum_buffer"].mul_(-2)

    def train():
        model = case().model
        plain = copy.deepcopy(model).to(shardwise.device())
        ours, theirs = (torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, plain))
        start, state = weights_of(plain), ours.state
        with shardwise.Trainer(model, ours, token_loss, sequences(4, 0), layout=layout) as trainer:
            for step in range(3):
                edit(plain, theirs.state), edit(model, ours.state)
                plain_step(plain, theirs, token_loss, sequences(4, step), clip_norm=None)
                trainer.step(sequences(4, step))
            held = next(each for each in model.parameters() if each in ours.state)
            with pytest.raises(InputError, match="all of the optimizer's momentum_buffer"):
                ours.state[held]["momentum_buffer"].norm()
        assert ours.state is state
        assert_same_update(weights_of(model), weights_of(plain), start, 1e-4)

    ranks(2, train)
