"""The first promise. benchmarks/support_table.py takes every family through the same check."""

import random
from itertools import combinations
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.model.placeholders import is_placeholder
from shardwise.parallel.pipeline.executor import Roots
from shardwise.parallel.routes import slices
from tests.architectures import ARCHITECTURES
from tests.awkward import AWKWARD
from tests.parity import check_parity, sgd

CASES = ARCHITECTURES | AWKWARD
CORE = ["GPT-2", "Llama", "BERT", "T5", "ViT", "ResNet", "UNet"]
AXES = ("dp", "fsdp", "tp", "pp")
SETTINGS = (
    "microbatches=3",
    "microbatches=2,schedule=gpipe",
    "microbatches=3,schedule=interleaved",
    "microbatches=1,recompute=0.5",
    "microbatches=2,recompute=1",
)


def check(name, layout, **options):
    return str(check_parity(CASES[name], layout, **options).layout)


def sampled(layouts, names, count):
    generator = random.Random(0)
    return [(layout, name) for layout in layouts for name in generator.sample(names, count)]


@pytest.mark.sweep
@pytest.mark.parametrize("name", CORE)
@pytest.mark.parametrize(
    ("size", "layout"), [(2, "auto"), (2, "dp=2"), (2, "pp=2,microbatches=3"), (3, "pp=3"), (4, "dp=2,pp=2")]
)
def test_core_models(ranks, size, layout, name):
    assert len(set(ranks(size, check, name, layout))) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2,microbatches=2", "pp=2,microbatches=3"])
def test_awkward_models(ranks, layout, name):
    ranks(2, check, name, layout)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("layout", "name"), sampled(["dp=2,zero=1", "fsdp=2", "pp=2", "tp=2"], sorted(ARCHITECTURES), 2)
)
def test_a_sample_of_the_other_families(ranks, layout, name):
    ranks(2, check, name, layout)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("layout", "name"),
    sampled(
        [f"{degree},{setting}" for degree in ("single", "dp=2,zero=1", "pp=2") for setting in SETTINGS[:1]]
        + [f"pp=2,{setting}" for setting in SETTINGS[1:]]
        + [f"{degree},{SETTINGS[-1]}" for degree in ("single", "dp=2", "fsdp=2", "tp=2")],
        CORE[:4],
        1,
    ),
)
def test_settings(ranks, layout, name):
    ranks(2, check, name, layout)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("layout", "name"),
    sampled(
        [f"{first}=2,{second}=2,microbatches=2" for first, second in combinations(AXES, 2)]
        + [f"dp=2,{axis}=2,zero=1,recompute=0.5" for axis in AXES[1:]]
        + [f"{axis}=2,pp=2,microbatches=3,schedule=interleaved" for axis in AXES[:-1]],
        CORE[:4],
        1,
    ),
)
def test_pairs_of_axes(ranks, layout, name):
    ranks(4, check, name, layout)


@pytest.mark.corner
def test_three_axes_on_eight_ranks(ranks):
    ranks(8, check, "GPT-2", "fsdp=2,tp=2,pp=2,microbatches=2")
    ranks.discard(8)


@pytest.mark.parametrize("layout", ["dp=3", "fsdp=3", "dp=2", "pp=2"])
def test_odd_degrees_and_idle_ranks(ranks, layout):
    ranks(3, check, "CalledTwice", layout)


@pytest.mark.parametrize("layout", ["dp=2,zero=1", "fsdp=2", "tp=2", "pp=2,microbatches=3"])
def test_in_fp64_the_difference_all_but_vanishes(ranks, layout):
    ranks(2, check, "Hand-written GPT", layout, dtype=torch.float64)


@pytest.mark.parametrize("layout", ["dp=2", "pp=2"])
def test_the_check_fails_when_gradients_are_scaled_wrongly(ranks, layout):
    def with_fault():
        def wrong(outputs, gradients):
            return Roots(outputs, [gradient * 1.001 for gradient in gradients])

        with (
            mock.patch.object(slices, "Roots", wrong),
            pytest.raises(AssertionError, match=r"the gradient of .* is off by 1\.0e-03"),
        ):
            check("Stack", layout)

    ranks(2, with_fault)


def test_each_rank_of_a_pipeline_holds_and_computes_only_its_part(ranks):
    def blocks_held_and_run():
        case, ran = CASES["Llama"](), set()
        blocks, batch = case.model.model.layers, case.batch(4, 0)
        with shardwise.Trainer(case.model, sgd(case.model), case.loss, batch, layout="pp=3") as trainer:
            trainer.step(batch)  # Analysing a path for the first time runs every block.
            for number, block in enumerate(blocks):
                block.mlp.register_forward_hook(lambda *_, number=number: ran.add(number))
            trainer.step(batch)
            held = {number for number, x in enumerate(blocks) if not is_placeholder(x.mlp.up_proj.weight)}
        return held, ran

    held, ran = zip(*ranks(3, blocks_held_and_run), strict=True)
    assert held == ran
    assert sorted(number for numbers in held for number in numbers) == [0, 1, 2]
    assert max(map(len, held)) < 3
