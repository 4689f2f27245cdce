"""The prices and notes for a script's own loop, and what a Trainer would gain over it."""

from dataclasses import replace

import pytest

import shardwise
from shardwise.errors import NoFitError
from shardwise.spec.profile import ByRows, Mixing, TensorSplit
from tests.planning.profiles import MIB, Layer, cpus, link, timed

ROWS = 32
TRAINER = replace(
    timed([Layer(4e8, 64 * MIB, 8 * MIB, 1024)] * 4, ROWS, 8e10, 0.0), tensor_split=TensorSplit()
)
SLOW_LINK = cpus([1] * 2, link(1e7))
KEPT, TWICE = (f"pp=2,microbatches=8,recompute=0,schedule={each}" for each in ("gpipe", "1f1b"))


def plan(layout="auto", *, where="outputs", output_bytes=0, **options):
    mixing = Mixing(where, "the script takes them", output_bytes=ByRows(per_row=output_bytes), in_script=True)
    return shardwise.plan(replace(TRAINER, mixing=mixing), SLOW_LINK, layout=layout, **options)


def gain(plan):
    return [note for note in plan.notes if "Trainer" in note]


def test_a_pipeline_keeps_its_activations_or_runs_forward_twice():
    kept, twice, trainer = plan(KEPT), plan(TWICE), shardwise.plan(TRAINER, SLOW_LINK, layout=TWICE)
    assert kept.time.compute_seconds == pytest.approx(trainer.time.compute_seconds, rel=0.01)
    assert twice.time.compute_seconds - trainer.time.compute_seconds == pytest.approx(2 * ROWS * 4e8 / 8e10)
    assert kept.memory[0].activation_bytes > 3 * twice.memory[0].activation_bytes
    assert any("all 8 microbatches keep their activations" in note for note in kept.notes)
    assert any("each microbatch runs forward twice" in note for note in twice.notes)


def test_the_search_keeps_activations_where_they_fit_and_then_a_trainer_gains_little():
    roomy = plan()
    assert roomy.layout.pp == 2
    assert roomy.layout.schedule != "1f1b"
    assert not gain(roomy)


def test_in_less_memory_it_runs_forward_twice_and_says_what_a_trainer_would_gain():
    options = {"layout": "auto,recompute=0", "memory_limit": plan(TWICE).peak_bytes}
    tight, trainer = plan(**options), shardwise.plan(TRAINER, SLOW_LINK, **options)
    assert (tight.layout.pp, tight.layout.schedule) == (2, "1f1b")
    [note] = gain(tight)
    assert f"an estimated {tight.step_seconds / trainer.step_seconds:.2f}x faster" in note
    assert f"under {trainer.layout}," in note
    assert not gain(trainer)


def test_a_given_layout_is_compared_with_a_trainer_under_the_same_keys():
    assert f"under {plan(TWICE).layout}," in gain(plan(TWICE))[0]
    assert not gain(plan(KEPT))


def test_where_only_a_trainer_fits_the_error_and_a_given_layout_say_so():
    options = {"output_bytes": 64 * MIB, "memory_limit": plan(TWICE).peak_bytes}
    with pytest.raises(NoFitError, match=r"Trainer would fit, in an estimated"):
        plan(**options)
    given = plan(TWICE, **options)
    assert not given.fits
    assert "would fit" in gain(given)[0]
    with pytest.raises(NoFitError) as caught:
        plan(memory_limit=MIB)
    assert "Trainer" not in str(caught.value)


def test_no_gain_is_promised_where_rows_meet_inside_the_model():
    assert not gain(plan("dp=2", where="inside"))
