"""`fsdp`: gathering each unit's weights just in time, and scattering its gradients just after.

The collectives follow a script, which every rank plays to its end. So ranks stay in step when one skips a
unit or has no rows at all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.distributed.groups import Group
from shardwise.errors import LayoutError
from shardwise.model.intercept import UnitCall
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.ddp import BucketGradient, Reducer
from shardwise.parallel.storage import BucketStorage, ShardedStorage
from shardwise.spec.fsdp import backward_reads_parameters, kept_for_backward, repeats_units
from shardwise.spec.structure import Structure


class _Gather(NamedTuple):
    """One line of a script: a call of a unit."""

    unit: str
    buckets: list[ShardedStorage]
    backward_reads: bool


class FSDP:
    """The scripts of this rank's stages. Without `fsdp` they are empty."""

    def __init__(
        self, stores: list[BucketStorage], reducer: Reducer, structure: Structure, context: ParallelContext
    ) -> None:
        self._reducer = reducer
        self._reshards = context.layout.reshard == 1
        self._sharded = [storage for storage in stores if isinstance(storage, ShardedStorage)]
        by_call: dict[int, list[ShardedStorage]] = {}
        for storage in self._sharded:
            for call in storage.bucket.kind.calls:
                by_call.setdefault(call, []).append(storage)

        def gather(position: int) -> _Gather:
            call = structure.calls[position]
            reads = backward_reads_parameters(call, recomputed=position in context.plan.recomputed)
            return _Gather(call.unit, by_call[position], backward_reads=reads)

        stages = {number: context.plan.stages[number] for number in context.stages}
        self._scripts = {
            number: [gather(call) for call in range(stage.start, stage.stop) if call in by_call]
            for number, stage in stages.items()
        }
        self._voters = None
        if repeats_units(structure.parameters) and self._reshards and context.layout.fsdp > 1:
            self._voters = context.groups.new_group(context.mesh.groups("fsdp"), control=True)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Gathers the weights that no single unit owns, and in the end frees all that are gathered."""
        unowned = [storage for storage in self._sharded if not storage.bucket.kind.calls]
        for storage in unowned:
            storage.start_gather()
        for storage in unowned:
            storage.finish_gather()
        yield
        for storage in self._sharded:
            storage.release()

    def fsdp_state(self, stage: int, *, backward_follows: bool) -> "MicrobatchState":
        script = self._scripts[stage]
        sizes = [sum(storage.gathered_bytes for storage in each.buckets) for each in script]
        kept = kept_for_backward(sizes) if backward_follows else 0
        return MicrobatchState(script, self._reducer, self._voters, reshards=self._reshards, kept=kept)


class MicrobatchState:
    """One microbatch's forward and backward through one stage.

    A model that repeats units may do so more often than at set-up, and on some ranks only. So at the end of
    its script `voters` ask each other whether any has calls left, and if so all play the script again.
    """

    def __init__(
        self, script: list[_Gather], reducer: Reducer, voters: Group | None, *, reshards: bool, kept: int
    ) -> None:
        self._script = script
        self._units = {each.unit for each in script}
        self._reducer, self._voters = reducer, voters
        self._reshards, self._kept = reshards, kept
        self._forward = _Prefetcher(list(script), reshards=reshards, kept=kept)
        self._backward: _Prefetcher | None = None
        self.token: Tensor | None = None
        """Backward must start from this too."""

    def around(self, call: UnitCall, run: Callable[[], Any]) -> Any:
        if call.name not in self._units:
            return run()
        place = self._forward.next_call_of(call.name)
        if place is None and not self._reshards:
            return run()
        if place is None and self._goes_on(has_calls=True):
            place = self._forward.next_call_of(call.name)
        if place is None:
            raise LayoutError(
                f"{call.name} was called later, or more often, than at set-up, when fsdp had already let "
                "its weights go. Use an example that makes every call, or add reshard=0 to the layout."
            )
        self._forward.reach(place)
        buckets = self._forward.script[place].buckets
        for storage in buckets:
            storage.begin_call()
        result = run()
        self._forward.leave()
        # Autograd runs nodes in the reverse order of their making, so this one runs just before the unit's.
        device = buckets[0].bucket.infos[0].parameter.device
        token = torch.empty(0, device=device, requires_grad=True) if self.token is None else self.token
        with torch.enable_grad():
            self.token = _Marker.apply(token, self._enter_backward, place)
        return result

    def finish_forward(self) -> None:
        while self._goes_on(has_calls=False):
            pass
        script = self._forward.script[::-1]
        self._backward = _Prefetcher(script, reshards=self._reshards, reducer=self._reducer)

    def finish_backward(self) -> None:
        assert self._backward is not None
        self._backward.finish()

    def _goes_on(self, *, has_calls: bool) -> bool:
        """Plays the forward's script to its end, and starts it again if any rank has calls left."""
        self._forward.finish()
        if self._voters is None or not self._script:
            return False
        votes = torch.tensor([float(has_calls)], device="cpu")
        self._voters.all_reduce(votes).wait()
        if votes.item():
            self._forward.extend(self._script)
        return bool(votes.item())

    def _enter_backward(self, forward_place: int) -> None:
        assert self._backward is not None
        self._backward.reach(len(self._backward.script) - 1 - forward_place)


class _Prefetcher:
    """Keeps the current call's weights whole, and the next one's on their way.

    With a reducer it is a backward's, and scatters each call's gradients once that call is over.
    """

    def __init__(
        self, script: list[_Gather], *, reshards: bool, kept: int = 0, reducer: Reducer | None = None
    ) -> None:
        self.script = script
        self._reshards, self._kept = reshards, kept
        self._reducer = reducer
        self._place = -1
        self._last_places = {storage: at for at, each in enumerate(script) for storage in each.buckets}
        self._scattering: list[tuple[BucketGradient, bool]] = []
        """Each with whether that is its last scatter in this walk."""

    def next_call_of(self, unit: str) -> int | None:
        later = range(self._place + 1, len(self.script))
        return next((place for place in later if self.script[place].unit == unit), None)

    def reach(self, place: int) -> None:
        while self._place < place:
            self.leave()
            self._place += 1
            for storage in (*self._needed(self._place), *self._needed(self._place + 1)):
                storage.start_gather()
            self._scatter(self._place - 1)
            for storage in self._needed(self._place):
                storage.finish_gather()

    def leave(self) -> None:
        if self._place < len(self.script) - self._kept:
            self._release(self._place)

    def finish(self) -> None:
        self.reach(len(self.script))
        self._scatter(len(self.script))

    def extend(self, script: list[_Gather]) -> None:
        """After `finish`."""
        for place in range(len(self.script) - self._kept, len(self.script)):
            for storage in self._at(place):
                storage.release()
        self._place = len(self.script) - 1
        self.script += script

    def _release(self, place: int) -> None:
        if self._reshards:
            for storage in self._at(place):
                if storage not in self._needed(place + 1):
                    storage.release()

    def _scatter(self, place: int) -> None:
        """Finishes the scatter before, so that only one unit's whole gradient waits at a time."""
        if self._reducer is None:
            return
        for gradient, is_last in self._scattering:
            gradient.finish_scatter()
            if is_last:
                self._reducer.scattered(gradient)
        gradients = self._reducer.gradients
        self._scattering = [
            (gradients[storage.bucket], self._last_places[storage] == place)
            for storage in self._at(place)
            if storage.bucket in gradients
        ]
        for gradient, _ in self._scattering:
            gradient.start_scatter()

    def _needed(self, place: int) -> list[ShardedStorage]:
        buckets = self._at(place)
        return buckets if buckets and (self._reducer is None or self.script[place].backward_reads) else []

    def _at(self, place: int) -> list[ShardedStorage]:
        return self.script[place].buckets if 0 <= place < len(self.script) else []


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, enter: Callable[[int], None], place: int) -> Tensor:
        ctx.enter, ctx.coordinate = enter, place
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.enter(ctx.coordinate)
        return gradient, None, None
