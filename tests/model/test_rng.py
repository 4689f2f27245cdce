import random

import torch

from shardwise.model.rng import fixed_randomness, seed_everything


def test_the_dropout_that_gpus_use_is_off_in_both_directions():
    x = torch.ones(4, 8, requires_grad=True)
    with fixed_randomness():
        output, _ = torch.native_dropout(x, 0.5, True)
        output.sum().backward()
    assert output.eq(1).all()
    assert x.grad.eq(1).all()


def test_pythons_rng_ignores_a_steps_seed_only_inside_fixed_randomness():
    def first_numbers():
        numbers = set()
        for seed in (1, 2):
            seed_everything(torch.device("cpu"), seed)
            numbers.add(random.random())
        return numbers

    with fixed_randomness():
        assert len(first_numbers()) == 1
    assert len(first_numbers()) == 2
