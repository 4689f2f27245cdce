"""By comparing two states, set-up tells whether a collate function draws random numbers."""

import random

import numpy as np
import pytest
import torch

from shardwise.data.rng_state import RNGState


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(1), random.random, np.random.rand], ids=["torch", "python", "numpy"]
)
def test_states_are_equal_until_a_draw(draw):
    before = RNGState()
    assert before == RNGState()
    draw()
    assert before != RNGState()
