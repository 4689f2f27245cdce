"""Each loader's position in its data, and matching a checkpoint's positions to the script's loaders."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from shardwise.distributed.world import process_state
from shardwise.errors import ShardwiseWarning

T = TypeVar("T")


class LoaderPosition:
    """The epoch and number of one loader's next batch. `identity` is `Loader.identity`."""

    def __init__(self, identity: dict[str, Any]) -> None:
        self.identity = identity
        self._open_iterators = 0
        self.load_state_dict({"epoch": 0, "batch": 0, "in_loop": False})

    def state_dict(self) -> dict[str, Any]:
        in_loop = self._resumes_loop or self._open_iterators > 0
        return {"epoch": self._epoch, "batch": self._batch, "in_loop": in_loop}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch: int = state["epoch"]
        self._batch: int = state["batch"]
        self._resumes_loop: bool = state["in_loop"]
        self._direct_yields = 0
        self._restart: dict[str, Any] | None = None
        self._loaded = dict(state)

    def iterate(self, read: Callable[[int, int], Iterator[T]]) -> Iterator[tuple[int, int, T]]:
        """Epoch, number and content of each batch that is left. `read` takes an epoch and a first batch."""
        if self._restart is not None:
            direct_yields = self._direct_yields
            self.load_state_dict(self._restart)
            self._direct_yields = direct_yields
        resumes_loop, self._resumes_loop = self._resumes_loop, False
        epoch, first = self._epoch, self._batch
        number = None
        self._open_iterators += 1
        try:
            for number, batch in enumerate(read(epoch, first), first):
                yield epoch, number, batch
        finally:
            self._open_iterators -= 1
        self._epoch, self._batch, self._restart = epoch + 1, 0, None
        # A loop that was saved at its last batch has nothing left, and the script's end-of-epoch
        # code is still to run. A loop that was left at its last batch is simply over.
        if number is None and first > 0 and not resumes_loop:
            yield from self.iterate(read)

    def move_past(self, epoch: int, number: int) -> None:
        self._epoch, self._batch = epoch, number + 1

    def record_direct_yield(self, epoch: int, number: int) -> None:
        """Moves past a batch that the script's own `for` loop took, not `trainer.batches`.

        If the loop breaks off, the next starts a new epoch, as in torch.
        Only `next(iter(loader))` as the very first use is a look at an example, and is undone.
        """
        self.move_past(epoch, number)
        self._direct_yields += 1
        next_epoch = {"epoch": epoch + 1, "batch": 0, "in_loop": False}
        self._restart = self._loaded if self._direct_yields == 1 else next_epoch


class _HasPosition(Protocol):
    position: LoaderPosition


class PositionTracker:
    """The positions of one trainer's loaders, for its checkpoints.

    A loaded position stays unclaimed until a loader of the same identity is used. A loader is "direct" if
    the script iterates it itself, and has never given it to the trainer.
    """

    def __init__(self) -> None:
        self._is_direct: WeakKeyDictionary[LoaderPosition, bool] = WeakKeyDictionary()
        self._unclaimed: list[dict[str, Any]] = []
        process_state.loader_observers.add(self)

    def track(self, loader: _HasPosition) -> None:
        """Tracks a loader that the trainer was given, and resumes it if a loaded position is its own."""
        position = loader.position
        if self._is_direct.get(position) is not False:
            self._is_direct[position] = False
            self._resume(position)

    def state_dict(self) -> dict[str, Any]:
        tracked = [
            {"identity": position.identity, "direct": is_direct, "position": position.state_dict()}
            for position, is_direct in self._is_direct.items()
        ]
        return {"loaders": tracked + self._unclaimed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unclaimed = list(state["loaders"])
        known = sorted(self._is_direct, key=self._is_direct.__getitem__)
        for position in [position for position in known if not self._claim(position)]:
            self._warn_if_unclaimed(position)
            if not self._is_direct[position]:
                position.load_state_dict(LoaderPosition(position.identity).state_dict())

    def on_direct_iteration(self, position: LoaderPosition) -> None:
        """Tracks a loader that the script iterates itself, perhaps to feed `step`."""
        if position not in self._is_direct:
            self._is_direct[position] = True
            self._resume(position)

    def _resume(self, position: LoaderPosition) -> None:
        if not self._claim(position):
            self._warn_if_unclaimed(position)

    def _eligible(self, position: LoaderPosition) -> list[dict[str, Any]]:
        # A loader that the trainer was never given may have nothing to do with it: it takes only a position
        # that was saved from one like it.
        return [saved for saved in self._unclaimed if saved["direct"] or not self._is_direct[position]]

    def _claim(self, position: LoaderPosition) -> bool:
        for saved in sorted(self._eligible(position), key=lambda saved: saved["direct"]):
            if saved["identity"] == position.identity:
                self._unclaimed.remove(saved)
                position.load_state_dict(saved["position"])
                return True
        return False

    def _warn_if_unclaimed(self, position: LoaderPosition) -> None:
        eligible = self._eligible(position)
        if unfinished := [saved["identity"] for saved in eligible if saved["position"]["batch"]]:
            warnings.warn(
                f"This Loader ({_describe(position.identity)}) starts from its beginning. The checkpoint "
                f"holds a position only for another one ({_describe(unfinished[0])}).",
                ShardwiseWarning,
                stacklevel=2,
            )


def _describe(identity: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in identity.items())
