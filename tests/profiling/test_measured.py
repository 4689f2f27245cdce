import copy
import os
import random
from dataclasses import astuple, replace

import pytest
import torch
from torch import nn

from shardwise import NoFitError, empty_weights
from shardwise.distributed.world import world
from tests.architectures import ARCHITECTURES
from tests.profiling import jobs
from tests.profiling.jobs import arguments, case_of, measure, virtual_clock


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_saved_bytes_match_a_plain_forward_at_a_size_that_was_not_counted(name):
    case = ARCHITECTURES[name]()
    if hasattr(case.model, "config"):
        case.model.config.use_cache = False
    profile, _ = measure(*arguments(case), timed=False)
    assert jobs.counted_saved_bytes(profile, 7) == pytest.approx(jobs.real_saved_bytes(case, 7), rel=0.02)


@pytest.mark.parametrize("build", jobs.AWKWARD)
def test_awkward_code_is_counted_and_every_call_is_timed(build):
    case = case_of(build)
    profile, speeds = measure(*arguments(case))
    assert speeds == (1.0,)
    assert jobs.counted_saved_bytes(profile, 9) == pytest.approx(jobs.real_saved_bytes(case, 9), rel=0.02)
    assert profile.timings.rows == (1, 2, 4)
    for times in profile.timings.segments:
        assert len(times) == len(profile.structure.calls)
        assert all(each.unit_forward_seconds > 0 and min(astuple(each)) >= 0 for each in times)
        assert times[-1].unit_backward_seconds > 0
        assert times[-1].glue_backward_seconds > 0


def test_a_padded_row_is_counted_wherever_it_lies():
    case = ARCHITECTURES["Llama"]()
    case.model.config.use_cache = False
    batch = case.batch(6, 0)
    batch["attention_mask"][:5] = 1
    batch["attention_mask"][5, -1] = 0
    case.batch = lambda *_: batch
    profile, _ = measure(*arguments(case), timed=False)
    assert jobs.counted_saved_bytes(profile, 6) == pytest.approx(jobs.real_saved_bytes(case, 6), rel=1e-3)


def test_a_profile_that_is_not_timed_has_the_same_counts():
    counted, timed = (measure(*arguments(case_of(jobs.Stack)), timed=each)[0] for each in (False, True))
    assert counted.timings is None
    assert timed.timings is not None
    assert counted == replace(timed, timings=None)


def test_a_frozen_first_block_has_no_backward():
    profile, _ = measure(*arguments(case_of(jobs.FrozenAndUnused)))
    assert [bool(segment.unit.backward) for segment in profile.segments] == [False, False, True]
    assert [each.unit_backward_seconds > 0 for each in profile.timings.segments[0]] == [False, False, True]


def test_time_lands_on_the_part_that_spent_it():
    class Waits(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            clock.sleep(0.02)
            return gradient

    class SlowLayer(nn.Linear):
        def forward(self, x):
            clock.sleep(0.02)
            return super().forward(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (kind(16, 16) for kind in (nn.Linear, SlowLayer, nn.Linear))

        def forward(self, x):
            return self.third(self.second(Waits.apply(self.first(x))))

    with virtual_clock() as clock:
        profile, _ = measure(*arguments(case_of(Model), rows=1))
    [times] = profile.timings.segments
    assert times[0].glue_backward_seconds >= 0.02
    assert times[1].unit_forward_seconds >= 0.02
    assert sum(seconds >= 0.02 for each in times for seconds in astuple(each)) == 2


def test_profiling_leaves_no_mark():
    case = case_of(lambda: jobs.Stack(lambda: nn.Sequential(jobs.block(), nn.BatchNorm1d(5), nn.Dropout())))
    model, optimizer, loss, batch = arguments(case)
    loss(model, batch).backward()
    optimizer.step()
    optimizer.register_step_post_hook(lambda *_: pytest.fail("The user's hook ran."))

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients, batch, torch.get_rng_state()

    before, python_state = copy.deepcopy(state()), random.getstate()
    measure(model, optimizer, loss, batch)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state


def test_an_empty_model_gets_values_for_one_unit_at_a_time():
    with empty_weights():
        case = case_of(jobs.Stack)
    held = []

    def count_held(*_):
        weights = [each[0].weight for each in case.model.blocks]  # Asking for strides would fetch one.
        held.append(sum(weight.untyped_storage().nbytes() == weight.nbytes for weight in weights))

    for each in case.model.blocks:
        each[0].register_forward_hook(count_held)
    profile, _ = measure(*arguments(case))
    assert max(held) == 1
    assert all(weight.is_meta for weight in case.model.parameters())
    assert profile.segments == measure(*arguments(case_of(jobs.Stack)))[0].segments


def test_sizes_past_the_memory_limit_are_not_run():
    case = case_of(jobs.Stack)
    seen = set()
    case.model.register_forward_pre_hook(lambda _, inputs: seen.add(len(inputs[0])))
    profile, _ = measure(*arguments(case, rows=4096), limit=2**20)
    assert max(seen) == profile.timings.rows[-1]
    assert 2**20 / 16 < profile.segments[1].unit.backward_scratch_bytes.at(max(seen)) < 2**20


def _short_of_memory(most_rows):
    def check(_, inputs):
        if len(inputs[0]) > most_rows:
            raise torch.OutOfMemoryError

    case = case_of(jobs.Stack)
    case.model.register_forward_pre_hook(check)
    return case


def test_running_out_of_memory_keeps_the_sizes_that_fit():
    case = _short_of_memory(2)
    profile, _ = measure(*arguments(case, rows=16))
    assert profile.timings.rows == (1, 2)
    assert jobs.counted_saved_bytes(profile, 2) == pytest.approx(jobs.real_saved_bytes(case, 2))


def test_a_backward_that_never_fits_is_explained():
    def fail(_):
        raise torch.OutOfMemoryError

    case = case_of(jobs.Stack)
    case.model.blocks[0][0].weight.register_hook(fail)
    with pytest.raises(NoFitError, match="one layer on the fewest rows"):
        measure(*arguments(case))


def test_frozen_modules_are_priced():
    case = case_of(jobs.Stack)
    teacher = jobs.block()
    model, optimizer, loss, batch = arguments(case)
    alone, _ = measure(model, optimizer, loss, batch)
    taught, _ = measure(
        model,
        optimizer,
        lambda model, batch: loss(model, batch | {"y": teacher(batch["y"])}),
        batch,
        frozen=teacher,
    )
    assert taught.constant_bytes == sum(weight.nbytes for weight in teacher.parameters())
    assert jobs.counted_flops(taught, 1) - jobs.counted_flops(alone, 1) == 2 * jobs.LENGTH * 4 * jobs.WIDTH**2


def _measure_on_ranks(slow_rank, cache_folder=None):
    if cache_folder:
        os.environ["SHARDWISE_CACHE"] = str(cache_folder)
    case = case_of(jobs.Stack)
    if world().rank == slow_rank:
        case.model.register_forward_pre_hook(lambda *_: clock.sleep(0.06))
    with virtual_clock() as clock:
        return measure(*arguments(case, rows=2), world=world(), cache=cache_folder is not None)


def test_all_ranks_get_one_profile(ranks):
    first, second = ranks(2, _measure_on_ranks, None)
    assert first == second
    assert first[1] == (1.0, 1.0)


@pytest.mark.parametrize("cache", [False, True])
def test_a_slowed_rank_shows_in_the_speeds_and_not_in_the_times(ranks, tmp_path, cache):
    folder = tmp_path if cache else None
    ranks(2, _measure_on_ranks, None, folder)
    (profile, speeds), other = ranks(2, _measure_on_ranks, 0, folder)
    assert other == (profile, speeds)
    assert speeds[0] < 0.8
    assert speeds[1] == 1.0
    assert profile.timings.segments[0][0].glue_forward_seconds < 0.06


def test_an_error_on_one_rank_reaches_all(ranks):
    def work():
        def fail(_):
            raise ValueError("only here")

        case = case_of(jobs.Stack)
        if world().rank == 1:
            case.model.blocks[0][0].weight.register_hook(fail)
        with pytest.raises(Exception, match="only here"):
            measure(*arguments(case), world=world())

    ranks(2, work)
