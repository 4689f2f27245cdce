"""`optimizer.state[parameter]`, for a model's parameter in whose place the optimizer holds a stand-in."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.guard import Part, guarded
from shardwise.model.local_shard import LocalShard
from shardwise.model.optimizer import optimizers_in


class _ShardEntries(MutableMapping[str, Any]):
    """A shard's state. Its tensors are guarded as a sharded parameter is: only elementwise work passes."""

    def __init__(self, entries: dict[str, Any], shard: LocalShard) -> None:
        self._entries, self._shard = entries, shard

    def __getitem__(self, key: str) -> Any:
        value = self._entries[key]
        is_sharded = isinstance(value, Tensor) and value.shape == self._shard.spec.shape and key != "step"
        return self._guarded(key, value) if is_sharded else value

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.shape == self._shard.spec.full_shape and key != "step":
            local = self._shard.tensor.new_empty(self._shard.spec.shape, dtype=value.dtype)
            self._guarded(key, local).copy_(value.detach())
            value = local
        self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _guarded(self, key: str, local: Tensor) -> Tensor:
        spec, name = self._shard.spec, f"the optimizer's {key} of {self._shard.name}"
        return guarded(Part(name, spec.full_shape, spec, is_state=True), local)


class _State(defaultdict[Any, Any]):
    """An optimizer's `state`, in which a model's parameter finds the entry of its stand-in."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.shards: dict[int, LocalShard] = {}
        """By the id of the model's parameter."""
        self.plain: dict[Any, Any] = {}
        """The dict whose place this takes."""

    def __getitem__(self, key: Any) -> Any:
        return self._shown(key, super().__getitem__(self._own(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if id(key) in self.shards:
            entries: dict[str, Any] = {}
            self._shown(key, entries).update(value)
            value = entries
        super().__setitem__(self._own(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._own(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._own(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return self._shown(key, super().get(self._own(key))) if key in self else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return self._shown(key, super().pop(self._own(key))) if key in self else super().pop(key, *default)

    def __reduce__(self) -> Any:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())

    def _own(self, key: Any) -> Any:
        shard = self.shards.get(id(key))
        return key if shard is None else shard.tensor

    def _shown(self, key: Any, entries: Any) -> Any:
        shard = self.shards.get(id(key))
        return entries if shard is None or shard.spec.is_whole else _ShardEntries(entries, shard)


def redirect_state(optimizer: Optimizer, shards: dict[int, LocalShard]) -> None:
    """From now on, the parameter with each of these ids leads to that shard's state."""
    for each in optimizers_in(optimizer) if shards else ():
        if type(plain := each.state) is defaultdict:
            state = _State(plain.default_factory, plain)
            state.shards, state.plain = shards, plain
            plain.clear()
            _replace(optimizer, plain, state)


def restore_state(optimizer: Optimizer) -> None:
    for each in optimizers_in(optimizer):
        if isinstance(state := each.state, _State):
            state.plain.update(state.items())
            _replace(optimizer, state, state.plain)


def _replace(optimizer: Optimizer, old: object, new: object) -> None:
    """A wrapper may share its state with the optimizer inside it."""
    for each in optimizers_in(optimizer):
        vars(each).update({name: new for name, value in vars(each).items() if value is old})
