"""The NCCL communicators of a layout. The runtime opens them, and the planner charges their memory."""

from collections.abc import Collection, Iterable

from shardwise.spec.layout import Layout


def count_communicators(
    layout: Layout, position: int, stages: int, shared: Iterable[Collection[int]] = ()
) -> int:
    """How many a rank at this pipeline position holds. An idle rank holds none.

    One for each of `dp`, `fsdp` and `tp` above 1, those that carry the pipeline's messages, and one for each
    distinct set in `shared`, which gives the positions that hold each trained parameter. A set of all the
    positions uses one of the pipeline's.
    """
    axes = sum(degree > 1 for degree in (layout.dp, layout.fsdp, layout.tp))
    pipeline = sum(position in members for members in pipeline_communicators(layout.pp, stages))
    ties = {frozenset(each) for each in shared if position in each and 1 < len(set(each)) < layout.pp}
    return axes + pipeline + len(ties)


def pipeline_communicators(pp: int, stages: int) -> list[tuple[int, ...]]:
    """The positions in each communicator that `sending_communicator` numbers."""
    if pp == 1:
        return []
    last = [(0, pp - 2, pp - 1)] if _is_odd_ring(pp, stages) else []
    return [tuple(range(pp)), tuple(range(pp)), *last]


def sending_communicator(pp: int, stages: int, position: int) -> int:
    """The communicator on which `position` sends, to either neighbour.

    A communicator runs its operations in order. Neighbours send on different ones, so no receive ever
    queues behind a send that is not matched yet. That takes two, and three in a ring of odd length.
    """
    return 2 if position == pp - 1 and _is_odd_ring(pp, stages) else position % 2


def _is_odd_ring(pp: int, stages: int) -> bool:
    return stages > pp and pp % 2 == 1
