"""Where each loader stands, and carrying that through a checkpoint."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from shardwise.distributed.world import process_state
from shardwise.errors import ShardwiseWarning

T = TypeVar("T")


class LoaderPosition:
    """The next batch of one loader."""

    def __init__(self, identity: dict[str, Any]) -> None:
        self.identity = identity
        self._open_walks = 0
        self.load_state_dict({"epoch": 0, "batch": 0, "in_loop": False})

    def state_dict(self) -> dict[str, Any]:
        in_loop = self._resumes_loop or self._open_walks > 0
        return {"epoch": self._epoch, "batch": self._batch, "in_loop": in_loop}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch: int = state["epoch"]
        self._batch: int = state["batch"]
        self._resumes_loop: bool = state["in_loop"]
        self._handed_out = 0
        self._restart: dict[str, Any] | None = None
        self._loaded = dict(state)

    def walk(self, read: Callable[[int, int], Iterator[T]]) -> Iterator[tuple[int, int, T]]:
        """Epoch, number and content of each batch that is left. `read` takes an epoch and a first batch."""
        if self._restart is not None:
            handed_out = self._handed_out
            self.load_state_dict(self._restart)
            self._handed_out = handed_out
        resumes_loop, self._resumes_loop = self._resumes_loop, False
        epoch, first = self._epoch, self._batch
        number = None
        self._open_walks += 1
        try:
            for number, batch in enumerate(read(epoch, first), first):
                yield epoch, number, batch
        finally:
            self._open_walks -= 1
        self._epoch, self._batch, self._restart = epoch + 1, 0, None
        # A loop that was saved at its last batch has nothing left, and the script's end-of-epoch
        # code is still to run. A loop that was left at its last batch is simply over.
        if number is None and first > 0 and not resumes_loop:
            yield from self.walk(read)

    def move_past(self, epoch: int, number: int) -> None:
        self._epoch, self._batch = epoch, number + 1

    def hand_out(self, epoch: int, number: int) -> None:
        """A plain `for` loop takes a batch. If it breaks off, the next one starts a new epoch, as in torch.

        Only `next(iter(loader))` as the very first use is a look at an example, and is undone.
        """
        self.move_past(epoch, number)
        self._handed_out += 1
        next_epoch = {"epoch": epoch + 1, "batch": 0, "in_loop": False}
        self._restart = self._loaded if self._handed_out == 1 else next_epoch


class _HasPosition(Protocol):
    position: LoaderPosition


class PositionTracker:
    """The loaders of one trainer. A saved position waits here until its loader turns up."""

    def __init__(self) -> None:
        self._is_direct: WeakKeyDictionary[LoaderPosition, bool] = WeakKeyDictionary()
        self._waiting: list[dict[str, Any]] = []
        process_state.loader_observers.add(self)

    def track(self, loader: _HasPosition) -> None:
        """Call it whenever the trainer is given a loader."""
        position = loader.position
        if self._is_direct.get(position) is not False:
            self._is_direct[position] = False
            self._resume(position)

    def state_dict(self) -> dict[str, Any]:
        tracked = [
            {"identity": position.identity, "direct": is_direct, "position": position.state_dict()}
            for position, is_direct in self._is_direct.items()
        ]
        return {"loaders": tracked + self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = list(state["loaders"])
        known = sorted(self._is_direct, key=self._is_direct.__getitem__)
        for position in [position for position in known if not self._claim(position)]:
            self._warn_if_unclaimed(position)
            if not self._is_direct[position]:
                position.load_state_dict(LoaderPosition(position.identity).state_dict())

    def on_direct_iteration(self, position: LoaderPosition) -> None:
        """A script may feed `step` from a plain loop over a loader that the trainer never sees."""
        if position not in self._is_direct:
            self._is_direct[position] = True
            self._resume(position)

    def _resume(self, position: LoaderPosition) -> None:
        if not self._claim(position):
            self._warn_if_unclaimed(position)

    def _eligible(self, position: LoaderPosition) -> list[dict[str, Any]]:
        # A loader that the trainer was never given may be a bystander: it takes only a position
        # that was saved from one like it.
        return [saved for saved in self._waiting if saved["direct"] or not self._is_direct[position]]

    def _claim(self, position: LoaderPosition) -> bool:
        for saved in sorted(self._eligible(position), key=lambda saved: saved["direct"]):
            if saved["identity"] == position.identity:
                self._waiting.remove(saved)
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
