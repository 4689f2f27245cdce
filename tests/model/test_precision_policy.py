"""Under a precision that casts parameters, every layer takes an fp32 input."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from shardwise.errors import InputError
from shardwise.model.precision import PrecisionPolicy


class CausalConv(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 4, 3)
        self.pad = nn.ConstantPad1d((2, 0), 0.0)

    def forward(self, x):
        return super().forward(self.pad(x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: weight_norm(nn.Conv1d(2, 4, 3)),
        lambda: weight_norm(nn.Conv1d(2, 4, 3, bias=False)),
        CausalConv,
        lambda: weight_norm(CausalConv()),
    ],
    ids=["weight_norm", "weight_norm without a bias", "with a child", "both"],
)
def test_a_layer_with_children_has_its_input_cast(build):
    layer, audio = build().bfloat16(), torch.linspace(-1, 1, 32).view(2, 2, 8)
    with PrecisionPolicy("bf16-master", [layer]).casts([layer]):
        found = layer(audio)
    torch.testing.assert_close(found, layer(audio.bfloat16()), rtol=0, atol=0)


def test_an_fp32_input_that_meets_a_parameter_is_told_to_take_its_dtype():
    explained = PrecisionPolicy("bf16-master", []).mixed_types_explained()
    with pytest.raises(InputError, match=r"\.to\(parameter\.dtype\)"), explained:
        torch.ones(2, 2) @ nn.Parameter(torch.ones(2, 2).bfloat16())
