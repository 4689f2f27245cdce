"""Real models whose rows meet: each matches one process, and each of two ranks does half of the work."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import shardwise
from tests.architectures import WHOLE_BATCH
from tests.parity import assert_close, check_parity, plain_copy, plain_step, sgd

DP, FSDP = "dp=2,zero=0,microbatches=1", "fsdp=2,microbatches=1"
NORMED = [name for name in WHOLE_BATCH if name.startswith("ResNet")]


class Flops(TorchDispatchMode):
    """`FlopCounterMode` hooks every module's tensors, which would put the step on a new path."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def check(name, layout, **options):
    check_parity(WHOLE_BATCH[name], layout, **options)


def side_by_side(name, layout):
    case = WHOLE_BATCH[name]()
    plain, example = plain_copy(case.model), case.batch(8, 0)
    optimizer = sgd(plain)
    trainer = shardwise.Trainer(
        case.model, sgd(case.model), case.loss, example, layout=layout, **case.options
    )
    return case, trainer, plain, lambda batch: plain_step(plain, optimizer, case.loss, batch, clip_norm=None)


def flops(step, batch):
    for _ in range(2):  # The first may analyse a path.
        with Flops() as counter:
            step(batch)
    return counter.total


def share_of_flops(name, layout):
    case, trainer, _, step_plainly = side_by_side(name, layout)
    with trainer:
        return flops(trainer.step, case.batch(8, 0)) / flops(step_plainly, case.batch(8, 0))


@pytest.mark.sweep(every=14)
@pytest.mark.parametrize("name", WHOLE_BATCH)
@pytest.mark.parametrize("layout", [DP, FSDP])
def test_the_result_is_one_devices_for_half_the_flops(ranks, layout, name):
    ranks(2, check, name, layout)
    assert ranks(2, share_of_flops, name, layout) == pytest.approx([0.5, 0.5], abs=0.03)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", NORMED)
@pytest.mark.parametrize("layout", [DP, FSDP])
def test_running_statistics_are_one_devices(ranks, layout, name):
    def compare():
        case, trainer, plain, step_plainly = side_by_side(name, layout)
        with trainer:
            for step, rows in enumerate((7, 2, 1, 6)):
                trainer.step(case.batch(rows, step))
                step_plainly(case.batch(rows, step))
            found = trainer.state_dict()
        for key, expected in plain.named_buffers():
            assert_close({key: found[key]}, {key: expected.cpu()}, 1e-4, "the value")

    ranks(2, compare)


@pytest.mark.corner
@pytest.mark.parametrize("name", WHOLE_BATCH)
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, "auto"),
        (2, "dp=2,zero=1,recompute=1"),
        (3, "fsdp=3"),
        (4, "dp=2,fsdp=2"),
        (4, "dp=2,tp=2"),
        (4, "fsdp=2,tp=2"),
    ],
)
def test_other_layouts(ranks, size, layout, name):
    if "tp" in layout and name in NORMED:
        pytest.skip("tp splits no convolution")
    ranks(size, check, name, layout)


@pytest.mark.corner
@pytest.mark.parametrize("layout", ["microbatches=3", "pp=2,microbatches=3"])
def test_outputs_that_hooks_collect_survive_microbatches_and_a_batch_of_one_row(ranks, layout):
    ranks(2, check, "Mixtral, with its router loss", layout)


@pytest.mark.corner
@pytest.mark.parametrize("name", WHOLE_BATCH)
@pytest.mark.parametrize("layout", [DP, FSDP])
def test_in_bf16(ranks, layout, name):
    """Through ReLU and BatchNorm, a second step in bf16 amplifies the first's rounding, on one device too."""
    rows = (6,) if name in NORMED else (6, 5)
    ranks(2, check, name, layout, rows=rows, precision="bf16", tolerance=5e-2)
