"""Running a model that does not fit: each weight is fetched for the one call that needs it."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from shardwise.model.lending import lending
from shardwise.runtime.team import Team
from shardwise.runtime.whole import WholeModel

T = TypeVar("T")


def run_borrowing(label: str, whole: WholeModel, team: Team, work: Callable[[], T]) -> T:
    """The ranks may run different code. They meet in rounds, in which each asks for one weight or none."""
    absent = whole.absent()

    def serve_round(wanted: str | None) -> dict[str, Tensor | None]:
        asked = dict.fromkeys(name for name in team.world.exchange(label, wanted) if name is not None)
        served = ((name, whole.assembly.whole(name, team.all_ranks)) for name in asked)
        return {name: values if name == wanted else None for name, values in served}

    def fetch(weight: Tensor) -> Tensor:
        values = serve_round(absent[weight])[absent[weight]]
        assert values is not None
        return values.to(weight.dtype)

    try:
        with lending(absent, fetch):
            return work()
    finally:
        while serve_round(None):
            pass
