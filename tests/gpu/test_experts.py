import pytest
import torch

import shardwise
from shardwise._torch_compat import DispatchMode
from tests.architectures import ARCHITECTURES
from tests.parity import sgd


class ProductTypes(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "grouped_mm" in str(func):
            self.seen |= {args[0].dtype, args[1].dtype}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2"])
def test_experts_multiply_in_16_bits_under_autocast(ranks, layout):
    def types_in_a_step():
        case = ARCHITECTURES["Mixtral"]()
        case.model.set_experts_implementation("grouped_mm")
        batch, options = case.batch(4, 0), {"layout": layout, "precision": "bf16"}
        trainer = shardwise.Trainer(case.model, sgd(case.model), case.loss, batch, **options)
        with trainer, ProductTypes() as products:
            trainer.step(batch)
        return products.seen

    assert ranks(2, types_in_a_step) == [{torch.bfloat16}] * 2
