from math import inf, nan

import pytest
import torch

from shardwise.tools.verify_errors import gradient_errors, tolerance_for


def errors(found, reference):
    return {each.name: each.relative_error for each in gradient_errors(found, reference, torch.float32)}


def test_the_worst_parameter_comes_first():
    ones = torch.ones(4)
    found = errors({"a": ones, "b": 1.5 * ones, "c": 1.01 * ones}, dict.fromkeys("abc", ones))
    assert list(found) == ["b", "c", "a"]
    assert list(found.values()) == pytest.approx([0.5, 0.01, 0], abs=1e-6)


def test_rounding_around_zero_passes_but_a_small_gradient_that_is_wrong_does_not():
    reference = {"large": torch.ones(4), "zero": torch.full((4,), 1e-8), "small": torch.full((4,), 1e-4)}
    found = errors(reference | {"zero": -reference["zero"], "small": reference["small"] / 2}, reference)
    assert found["zero"] < tolerance_for(torch.float32) < found["small"]


@pytest.mark.parametrize(
    ("found", "reference", "error"),
    [
        (None, None, 0),
        (torch.zeros(2), torch.zeros(2), 0),
        (torch.zeros(0), torch.zeros(0), 0),
        (torch.ones(2).to_sparse(), torch.ones(2), 0),
        (torch.zeros(2), None, inf),
        (None, torch.ones(2), inf),
        (torch.ones(1), torch.ones(2), inf),
        (torch.full((2,), nan), torch.ones(2), inf),
    ],
)
def test_missing_and_odd_gradients(found, reference, error):
    assert errors({"weight": found}, {"weight": reference}) == {"weight": error}
