"""Random losses give one device's updates, or are refused before the update. `dp` refuses none."""

import pytest
import torch

import shardwise
from shardwise.analysis.analyse import analyse
from shardwise.analysis.loss_terms import Share, Terms
from shardwise.data.batch import slice_rows
from shardwise.errors import LayoutError
from shardwise.model.intercept import intercepted
from shardwise.model.workload import Workload
from tests.parity import assert_close, assert_same_update, plain_step, sgd, weights_of
from tests.random_losses import Job

DP = "dp=2,zero=0,microbatches=1"
OTHERS = ("fsdp=2,microbatches=1", "microbatches=3", "pp=2,microbatches=2", "dp=2,microbatches=2")
TOLERANCE = 1e-6


def train(seed, layout):
    """The refusal's text, if there is one."""
    job = Job(seed)
    model, plain = job.model(), job.model().to(shardwise.device())
    optimizer, start, refusal = sgd(plain), weights_of(plain), None
    try:
        trainer = shardwise.Trainer(model, sgd(model), job.loss, job.example(), layout=layout, clip_norm=2.0)
    except LayoutError as error:
        return str(error)
    with trainer:
        for step, rows in enumerate(job.rows):
            job.step, batch = step, job.batch(rows, step)
            try:
                result = trainer.step(batch)
            except LayoutError as error:
                refusal = str(error)
                break
            loss, norm, _ = plain_step(plain, optimizer, job.loss, batch, clip_norm=2.0)
            expected = pytest.approx((loss, norm), rel=10 * TOLERANCE, abs=1e-9)
            assert (result.loss, result.grad_norm) == expected, (job.step, result, loss, norm, job)
        if refusal:
            return refusal
        assert_same_update(trainer.state_dict(), weights_of(plain), start, TOLERANCE)
    return None


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))


def adds_up(job):
    """Whether the analysis says that slices add up. If it does, their weighted gradients are checked."""
    model = job.model()
    workload = Workload.of(model, sgd(model), job.loss, job.example(), device=torch.device("cpu"))
    found = analyse(workload, values=True).batches
    assert found.refusal is None, job
    if not found.rows.adds_up:
        return False

    def run(rows, share):
        terms = Terms(found.rows.normalization, share)
        with intercepted(workload.units, terms.around):
            return terms.run(lambda: workload.run(rows))[0], terms

    batch, spans = job.batch(8, 1), ((0, 1), (1, 3), (3, 8))
    slices = [(slice_rows(batch, *span, workload.batch_format), (span[1] - span[0]) / 8) for span in spans]
    watches = [run(rows, None)[1] for rows, _ in slices]
    is_known = all(found.rows.sites.issuperset(each.seen) for each in watches)
    agree = all(len({each.branches.get(site) for each in watches}) == 1 for site in found.rows.agreed)
    if is_known and agree and not any(any(each.floored) for each in watches):  # A step checks these too.
        totals = {site: sum(each.counts[site] for each in watches) for site in watches[0].counts}
        total = sum(share * run(rows, Share(share, totals))[0] for rows, share in slices)
        assert_close(gradients(model, total), gradients(model, job.loss(model, batch)), TOLERANCE, f"{job}:")
    return True


@pytest.mark.sweep(every=16)
@pytest.mark.parametrize("seed", range(64))
def test_dp_is_exact(ranks, seed):
    assert ranks(2, train, seed, DP) == [None, None]


@pytest.mark.sweep(every=17)
@pytest.mark.parametrize("seed", range(100, 164))
def test_other_layouts_are_exact_or_refused(ranks, seed):
    layout = OTHERS[seed % len(OTHERS)]
    first, second = ranks(2, train, seed, layout)
    assert first == second


@pytest.mark.sweep(every=20)
@pytest.mark.parametrize("seed", range(200, 300))
def test_what_is_said_to_add_up_does(seed):
    adds_up(Job(seed, late=False))


@pytest.mark.sweep(every=10)
@pytest.mark.parametrize("seed", range(300, 350))
def test_a_row_wise_loss_is_found_to_add_up(seed):
    assert adds_up(job := Job(seed, mixes=False, late=False)), job
