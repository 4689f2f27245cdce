"""The check that slices add up stays on, whatever the types, the values and the modes."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardwise.analysis.analyse import analyse
from shardwise.errors import InputError, NoFitError
from shardwise.model.workload import Workload


def analysed(model, loss, example, precision="fp32", device=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    device = torch.device(device or ("cuda:0" if torch.cuda.is_available() else "cpu"))
    workload = Workload.of(model, optimizer, loss, example, device=device, precision=precision)
    return analyse(workload, values=True)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 4))


def rowwise(model, x):
    return model(x).float().square().mean()


def slightly_coupled(model, x):
    y = model(x).float()
    return y.square().mean() + 1e-3 * y.mean(0).square().sum()


def coupled(model, x):
    y = model(x).float()
    return functional.cross_entropy(y @ y.T, torch.arange(len(y), device=y.device))


@pytest.mark.parametrize("precision", ["bf16", "bf16-master", "bf16-true"])
@pytest.mark.parametrize("cast_in_loss", [False, True])
def test_bf16_inputs_are_checked_in_fp32(precision, cast_in_loss):
    def refusal(loss):
        model, x = network(), torch.randn(6, 8).to(torch.float32 if cast_in_loss else torch.bfloat16)
        given = (lambda model, x: loss(model, x.bfloat16())) if cast_in_loss else loss
        return analysed(model, given, x, precision).normalization.refusal

    assert refusal(rowwise) is None
    assert "couples rows" in refusal(slightly_coupled)


def test_a_kernel_that_refuses_fp32_is_checked_in_16_bits():
    class Only16Bits(nn.Module):
        def forward(self, x):
            assert x.dtype == torch.bfloat16
            return x

    model, x = network(Only16Bits()), torch.randn(6, 8)
    assert analysed(model, rowwise, x, "bf16").normalization.refusal is None
    assert "couples rows" in analysed(model, coupled, x, "bf16").normalization.refusal


@pytest.mark.parametrize(
    "loss",
    [lambda model, x: rowwise(model, x) * torch.nan, lambda model, x: (model(x) * 0).sqrt().mean()],
    ids=["loss", "gradient"],
)
def test_a_probe_that_is_not_finite_is_an_error(loss):
    with pytest.raises(InputError, match="not finite"):
        analysed(network(), loss, torch.randn(6, 8))


def test_first_rows_that_give_nan_are_passed_over():
    model, x = network(), torch.randn(40, 8)
    x[0] = torch.nan
    assert "couples rows" in analysed(model, coupled, x).normalization.refusal


def test_the_placeholders_of_a_closed_trainer_do_not_blind_the_check():
    model = network()
    for weight in model.parameters():
        weight.data = torch.tensor(torch.nan).expand(weight.shape)
    assert "couples rows" in analysed(model, coupled, torch.randn(6, 8)).normalization.refusal


def test_a_loss_that_is_nan_in_eval_mode_stays_refused():
    def loss(model, x):
        return coupled(model, x) * (1 + random.random() if model.training else torch.nan)

    assert "couples rows" in analysed(network(), loss, torch.randn(6, 8)).normalization.refusal


def test_modes_change_only_through_train():
    class Watched(nn.BatchNorm1d):
        told = True

        def train(self, mode=True):
            self.told = mode
            return super().train(mode)

        def forward(self, x):
            assert self.told == self.training
            return super().forward(x)

    def noisy(model, x):  # Chance from outside torch has the check try eval mode too.
        return coupled(model, x) * (1 + model.training * random.random())

    model = network(Watched(16), nn.Dropout().eval())
    analysed(model, noisy, torch.randn(6, 8))
    assert model[1].told
    assert [layer.training for layer in model] == [True, True, False, True, True]


def with_room_for(row_bytes, loss):
    """The loss on a device that holds this many bytes for each element of a row: 4 a row in fp32."""

    def limited(model, x):
        if len(x) * model(x).itemsize > row_bytes:
            raise torch.OutOfMemoryError
        return loss(model, x)

    return limited


def over_positive_inputs(model, x):
    """A mean whose count differs from row to row."""
    counted = x[:, :4] > -0.5
    return (model(x).float().square() * counted).sum() / counted.sum()


@pytest.mark.parametrize(
    ("precision", "row_bytes", "on_pairs_only"),
    [("fp32", 8, True), ("bf16", 6, False), ("bf16", 4, True), ("bf16-master", 4, True)],
)
def test_short_of_memory_a_cheaper_check_decides(precision, row_bytes, on_pairs_only):
    def found(loss):  # A GPU's 16-bit kernels may round otherwise for another number of rows.
        return analysed(network(), with_room_for(row_bytes, loss), torch.randn(6, 8), precision, "cpu")

    for loss in (rowwise, over_positive_inputs):
        analysis = found(loss)
        assert not analysis.refusals
        assert (analysis.normalization.by, analysis.normalization.on_pairs_only) == ("terms", on_pairs_only)
        assert any("two rows at a time" in note for note in analysis.notes) == on_pairs_only
    for loss in (coupled, slightly_coupled):
        assert {"dp", "microbatches"} <= found(loss).refusals.keys()


def with_triplets(model, x):
    y = model(x).float()
    return y.square().mean() + (y[2:] * y[1:-1] * y[:-2]).sum()


@pytest.mark.parametrize(
    ("precision", "row_bytes", "loss"),
    [
        ("fp32", 4, rowwise),
        ("fp32", 8, with_triplets),
        ("bf16-true", 4, lambda model, x: model(x).square().mean()),
    ],
    ids=["one row fits", "a term needs three rows", "the loss is rounded to 16 bits"],
)
def test_a_cheaper_check_that_cannot_decide_keeps_the_batch_whole(precision, row_bytes, loss):
    analysis = analysed(network(), with_room_for(row_bytes, loss), torch.randn(6, 8), precision)
    assert "no room to check" in analysis.refusals["dp"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-master", "bf16-true"])
def test_bf16_is_advised_only_to_a_job_in_fp32(precision):
    with pytest.raises(NoFitError, match="shorter rows") as caught:
        analysed(network(), with_room_for(0, rowwise), torch.randn(6, 8), precision)
    assert ("precision='bf16'" in str(caught.value)) == (precision == "fp32")
