"""The rules, prices and notes for a loss whose rows meet."""

from dataclasses import replace

import pytest

import shardwise
from shardwise.errors import LayoutError, NoFitError
from shardwise.spec.profile import ByRows, Mixing, TensorSplit
from tests.planning.profiles import MIB, Layer, cpus, link, timed

ROWS = 16
PLAIN = timed([Layer(4e8, 4 * MIB, 8 * MIB, 1024, splittable=True)] * 4, ROWS, 8e10, 0.0)
FORWARD_SECONDS = 4 * ROWS * 4e8 / 8e10
OTHER_ROWS_BYTES = PLAIN.batch_bytes.per_row * ROWS / 2
CLUSTER = cpus([1] * 4, link(1e8))
WHY = "rows meet in mm at train.py:12"


def plan(layout, where=None, memory_limit=None, **costs):
    profile = replace(PLAIN, mixing=where and Mixing(where, WHY, **costs))
    return shardwise.plan(profile, CLUSTER, layout=layout, memory_limit=memory_limit)


@pytest.mark.parametrize("where", ["counts", "outputs", "inside"])
@pytest.mark.parametrize("degrees", ["single", "tp=2", "pp=2"])
def test_one_slice_costs_nothing(where, degrees):
    size, layout = ByRows(per_row=MIB), f"{degrees},microbatches=1"
    costs = {"exchanges": 9, "gathered_bytes": size, "unsplit_calls": frozenset({1}), "output_bytes": size}
    assert plan(layout, where, **costs) == plan(layout)


@pytest.mark.parametrize(
    ("where", "layout", "forwards"),
    [
        ("counts", "dp=2,zero=0,microbatches=2", 1 / 2),
        ("counts", "single,microbatches=4", 1),
        ("outputs", "single,microbatches=4", 1),
        ("outputs", "pp=2,microbatches=4,schedule=1f1b", 5 / 8),
        ("outputs", "dp=2,pp=2,microbatches=1,zero=0,schedule=1f1b", 1 / 2),
    ],
)
def test_a_first_forward_is_charged_and_explained(where, layout, forwards):
    plain, mixed = plan(layout), plan(layout, where)
    assert mixed.step_seconds - plain.step_seconds == pytest.approx(forwards * FORWARD_SECONDS, rel=0.05)
    assert mixed.time.compute_seconds == pytest.approx(plain.time.compute_seconds * 4 / 3, rel=0.05)
    assert "a forward without gradients" in mixed.notes[0]
    assert mixed.notes[0].endswith(f"because {WHY}.")


def test_a_replica_keeps_the_whole_batch_and_its_outputs_with_a_copy_and_their_gradients():
    layout = "dp=2,zero=0,microbatches=4"
    cached = plan(layout, "outputs", output_bytes=ByRows(per_row=MIB))
    assert cached.tensor_bytes - plan(layout).tensor_bytes == 3 * ROWS / 2 * MIB + OTHER_ROWS_BYTES


def test_the_whole_batch_route_pays_for_each_of_its_costs():
    layout = "dp=2,zero=0,microbatches=1"
    plain, bare = plan(layout), plan(layout, "inside")
    assert bare.time.communication_seconds == pytest.approx(16 * MIB / 1e8, rel=0.1)  # None of it is hidden.
    assert plain.time.communication_seconds < bare.time.communication_seconds / 2
    assert bare.tensor_bytes - plain.tensor_bytes == OTHER_ROWS_BYTES > 0

    assert plan(layout, "inside", exchanges=100).step_seconds - bare.step_seconds > 200 * 1e-4

    gathering = plan(layout, "outputs", exchanges=1, gathered_bytes=ByRows(per_row=MIB))
    assert gathering.step_seconds - bare.step_seconds == pytest.approx(ROWS * MIB / 1e8, rel=0.05)
    assert gathering.tensor_bytes - bare.tensor_bytes == ROWS * MIB
    assert "2 collectives a step, 16" in gathering.notes[0]

    unsplit = plan(layout, "inside", unsplit_calls=frozenset({1, 2}))
    assert unsplit.time.compute_seconds == pytest.approx(1.5 * bare.time.compute_seconds, rel=0.05)
    assert unsplit.tensor_bytes - bare.tensor_bytes == pytest.approx(2 * 8 * MIB * ROWS / 2, rel=0.01)
    assert "layers.1 and 1 more run on all rows" in unsplit.notes[0]


def test_a_block_in_which_rows_meet_is_not_recomputed():
    layout = "dp=2,zero=0,microbatches=1,recompute=1"
    closed, opened = plan(layout, "inside"), plan(layout, "inside", open_calls=frozenset({0, 1}))
    assert (closed.recomputed, opened.recomputed) == ((0, 1, 2, 3), (2, 3))
    assert opened.tensor_bytes - closed.tensor_bytes == pytest.approx(2 * 8 * MIB * ROWS / 2, rel=0.01)


def test_replicas_that_all_run_the_whole_batch_are_not_chosen():
    def replicas(unsplit_calls):
        mixing = Mixing("inside", WHY, unsplit_calls=frozenset(unsplit_calls))
        return shardwise.plan(
            replace(PLAIN, mixing=mixing, tensor_split=TensorSplit()), cpus([1, 1])
        ).layout.replicas

    assert (replicas([]), replicas(range(4))) == (2, 1)


def test_replicas_are_chosen_for_an_opaque_batch_only_if_split_modules_do_enough_of_the_work():
    timings = replace(PLAIN.timings, rows=(1,), segments=PLAIN.timings.segments[1:])
    whole = replace(PLAIN, example_rows=1, timings=timings, tensor_split=TensorSplit())

    def chosen(fraction):
        mixing = Mixing("inside", WHY, split_fraction=fraction)
        return shardwise.plan(replace(whole, mixing=mixing), cpus([1, 1], link(1e8)))

    assert (chosen(0.9).layout.replicas, chosen(0.2).layout.replicas) == (2, 1)
    assert chosen(0.9).time.compute_seconds == pytest.approx(0.55 * 3 * FORWARD_SECONDS, rel=0.05)


@pytest.mark.parametrize(("layout", "working"), [("dp=2,microbatches=2", "dp=2"), ("dp=2,pp=2", "pp=2")])
def test_rows_that_meet_inside_rule_out_slices_that_cannot_wait(layout, working):
    with pytest.raises(LayoutError, match=f"{WHY}, inside the model.* Use {working}"):
        plan(layout, "inside")


def test_auto_never_turns_to_microbatches_when_rows_meet_inside():
    chosen = plan("auto", "inside")
    assert WHY in dict(chosen.ruled_out)["microbatches"]
    assert {each.layout.microbatches for each in (chosen, *chosen.alternatives)} == {1}
    assert plan("auto", "outputs", memory_limit=30 * MIB).layout.microbatches > 1
    with pytest.raises(NoFitError):
        plan("auto", "inside", memory_limit=30 * MIB)
