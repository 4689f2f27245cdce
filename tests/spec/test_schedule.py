"""No schedule can deadlock under NCCL, which gloo would hide.

The model: each rank has one queue for each communicator, with no tags. An operation completes only when it is
at the head of the queue of each rank in it. The strictest host waits for each send before it computes again.
"""

from collections import defaultdict, deque
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.spec.communicators import pipeline_communicators, sending_communicator
from shardwise.spec.schedule import Action, actions, live_microbatches


def program(order, pp, stages, position, lane, lanes, choose):
    """Batches of operations that the host posts and then waits for: `(communicator, members, content)`.

    Each action holds a collective with the same position of the other lanes, as `fsdp` and `tp` make.
    """

    def message(stage, backward, microbatch):
        """Between `stage` and the one after it."""
        ends = stage % pp, (stage + 1) % pp
        number = choose(pp, stages, ends[backward])
        assert set(ends) <= set(pipeline_communicators(pp, stages)[number])
        return (lane, number), [(end, lane) for end in ends], (stage, microbatch, backward)

    unmatched = []
    for stage, microbatch, backward in order:
        source, target = (stage, stage - 1) if backward else (stage - 1, stage)
        received = [message(source, backward, microbatch)] if 0 <= source < stages - 1 else []
        yield [*unmatched, *received]
        yield [(position, [(position, each) for each in range(lanes)], (stage, microbatch, backward))]
        unmatched = [message(target, backward, microbatch)] if 0 <= target < stages - 1 else []
    yield unmatched


def runs_to_its_end(orders, stages, lanes, choose=sending_communicator):
    ranks = list(product(range(len(orders)), range(lanes)))
    programs = {rank: program(orders[rank[0]], len(orders), stages, *rank, lanes, choose) for rank in ranks}
    queues, unfinished, ready = defaultdict(deque), dict.fromkeys(ranks, 0), deque(ranks)

    def match(communicator, rank):
        if not queues[communicator, rank]:
            return
        members = queues[communicator, rank][0][0]
        theirs = [queues[communicator, member] for member in members]
        if all(queue and set(queue[0][0]) == set(members) for queue in theirs):
            assert len({queue.popleft()[1] for queue in theirs}) == 1, "mismatched"
            for member in members:
                unfinished[member] -= 1
                ready.extend([member] * (not unfinished[member]))
            for member in members:
                match(communicator, member)

    while ready:
        rank = ready.popleft()
        if (batch := next(programs[rank], None)) is None:
            del unfinished[rank]
            continue
        unfinished[rank] = len(batch)
        ready += [rank] * (not batch)
        for communicator, members, content in batch:
            queues[communicator, rank].append((members, content))
            match(communicator, rank)
    return not unfinished


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    schedule=st.sampled_from(["gpipe", "1f1b", "interleaved"]),
    pp=st.integers(2, 8),
    rounds=st.integers(2, 4),
    microbatches=st.integers(1, 20),
    lanes=st.integers(1, 2),
)
def test_every_schedule_does_all_the_work_and_cannot_deadlock(schedule, pp, rounds, microbatches, lanes):
    stages = pp * rounds if schedule == "interleaved" else pp
    orders = [actions(schedule, pp, stages, microbatches, position) for position in range(pp)]
    everything = product(range(stages), range(microbatches), (False, True))
    assert sorted(action for order in orders for action in order) == sorted(everything)
    assert runs_to_its_end(orders, stages, lanes)
    for position, order in enumerate(orders):
        own = [-1 if action.backward else 1 for action in order if action.stage == position]
        most = max(sum(own[:count]) for count in range(len(own) + 1))
        assert most == live_microbatches(schedule, pp, microbatches, position)


def test_the_model_catches_an_order_that_gloo_would_run():
    eager, alternating = (actions(schedule, 2, 2, 4, at) for at, schedule in enumerate(("gpipe", "1f1b")))
    assert not runs_to_its_end([eager, alternating], 2, 1)


def test_the_model_catches_too_few_communicators():
    ring = [actions("interleaved", 3, 6, 6, position) for position in range(3)]
    assert runs_to_its_end(ring, 6, 1)
    with pytest.raises(AssertionError, match="mismatched"):
        runs_to_its_end([actions("1f1b", 2, 2, 4, at) for at in range(2)], 2, 1, lambda *_: 0)
    assert not runs_to_its_end(ring, 6, 1, lambda *_: 0)


def test_the_model_catches_messages_out_of_order():
    first, second = (actions("gpipe", 2, 2, 2, position) for position in range(2))
    with pytest.raises(AssertionError, match="mismatched"):
        runs_to_its_end([first, [Action(1, 1, False), Action(1, 0, False), *second[2:]]], 2, 1)
