import torch

from shardwise.model.rng import fixed_randomness


def test_the_dropout_that_gpus_use_is_off_in_both_directions():
    x = torch.ones(4, 8, requires_grad=True)
    with fixed_randomness():
        output, _ = torch.native_dropout(x, 0.5, True)
        output.sum().backward()
    assert output.eq(1).all()
    assert x.grad.eq(1).all()
