"""Putting whole tensors together from the pieces that the ranks hold."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.model.held import Held, put
from shardwise.runtime.team import Team
from shardwise.spec.piece import Piece


class _Offer(NamedTuple):
    rank: int
    piece: Piece
    dtype: torch.dtype
    primary: bool


class Assembly:
    """All ranks build it, and then ask for the same tensors in the same order.

    A collective's timeout runs from when it is queued. So the ranks meet on the host before each tensor, and
    none queues its part while another is still writing the last one to a disk.
    """

    def __init__(self, label: str, team: Team, helds: Iterable[Held]) -> None:
        self._label, self._team = label, team
        self._mine = {held.name: held for held in helds}
        rank = team.world.rank
        mine = {name: _Offer(rank, x.piece, x.tensor.dtype, x.primary) for name, x in self._mine.items()}
        self._offers: dict[str, list[_Offer]] = defaultdict(list)
        for offers in team.world.exchange(label, mine):
            for name, offer in offers.items():
                self._offers[name].append(offer)

    @property
    def names(self) -> list[str]:
        return list(self._offers)

    def is_whole_on(self, name: str, ranks: range) -> bool:
        return {offer.rank for offer in self._offers[name] if offer.piece.is_whole}.issuperset(ranks)

    def whole(self, name: str, ranks: range, *, last_use: bool = False) -> Tensor | None:
        """The tensor on `ranks`, and None on the others. A rank that holds it whole gets no copy."""
        team, mine = self._team, (self._mine.pop if last_use else self._mine.get)(name, None)
        is_wanted = team.world.rank in ranks
        whole = mine.tensor.detach() if mine is not None and mine.piece.is_whole else None
        if self.is_whole_on(name, ranks):
            return whole if is_wanted else None
        is_lacking = is_wanted and whole is None
        to_idle = len(ranks) > len(team.working_ranks)
        own = mine.tensor.detach().to(team.device).contiguous() if mine is not None and mine.primary else None
        if team.device.type == "cuda":
            torch.cuda.synchronize(team.device)
        team.world.barrier(f"{self._label} (to gather a tensor)")
        for offer in (offer for offer in self._offers[name] if offer.primary):
            if own is not None and offer.rank == team.world.rank:
                part = own
            else:
                part = torch.empty(offer.piece.shape, dtype=offer.dtype, device=team.device)
            team.broadcast(part, offer.rank, to_idle=to_idle)
            if is_lacking and offer.piece.is_whole:
                whole = part
            elif is_lacking:
                whole = part.new_empty(offer.piece.whole_shape) if whole is None else whole
                put(offer.piece, part, whole)
        return whole if is_wanted else None
