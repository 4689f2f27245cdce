"""Making global batches from the user's `DataLoader`, whose batch size is each process's."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from itertools import chain, islice, product
from typing import Any

import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardwise.data.loader import Loader
from shardwise.distributed.world import World
from shardwise.errors import ShardwiseWarning
from shardwise.integrations.lightning.turns import Turns
from shardwise.loop.agreement import keep_rng_alike


def global_batches(loader: Any, trainer: Trainer, world: World, timeout_seconds: float) -> Any:
    """What Lightning iterates in place of `loader`, which stays as it is."""
    if world.size == 1 or isinstance(loader, GlobalBatches):  # A CombinedLoader keeps what it was given.
        return loader
    turns = None
    if isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        loader = _enlarged(loader, world.size)
        # Without that flag, the ranks' data sets may be shards, which only reading them all would show.
        if trainer._accelerator_connector.use_distributed_sampler and _can_take_turns(loader):
            turns = Turns(loader, world, _arrival(trainer, world), timeout_seconds)
    elif not isinstance(loader, Loader) and world.rank == 0:
        warnings.warn(
            f"This {type(loader).__name__} has no batch size to multiply by the {world.size} processes, so "
            "each of its batches is a global batch, which the ranks divide.",
            ShardwiseWarning,
            stacklevel=2,
        )
    kind = _StatefulBatches if hasattr(loader, "load_state_dict") else GlobalBatches
    return kind(loader, turns, trainer, world, timeout_seconds)


class GlobalBatches:
    """Has the loader's attributes. All ranks get the same batches, whatever a callback has drawn."""

    def __init__(
        self, loader: Any, turns: Turns | None, trainer: Trainer, world: World, timeout_seconds: float
    ) -> None:
        self._loader, self._turns, self._trainer = loader, turns, trainer
        self._world, self._timeout_seconds = world, timeout_seconds

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if (self._trainer.lightning_module._current_fx_name or "").startswith("on_"):
            return chain(iter(self._loader))  # A hook, perhaps on one rank alone. `iter` draws a seed now.
        self._agree()
        return self._agreed(iter(self._turns or self._loader))

    def _agreed(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._agree()
        for batch in batches:
            yield batch
            self._agree()

    def _agree(self) -> None:
        with self._world.watching("the next batch", self._timeout_seconds):
            keep_rng_alike(self._world, "the next batch")


class _StatefulBatches(GlobalBatches):
    """Lightning looks for these two methods on the class."""

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)


class _Joined:
    """Each `count` batches of a batch sampler as one. Under DDP they would go to one rank each."""

    def __init__(self, batches: Iterable[list[Any]], count: int) -> None:
        self._batches, self._count = batches, count
        self.sampler = getattr(batches, "sampler", None)  # Lightning calls its `set_epoch`.

    def __len__(self) -> int:
        if not isinstance(self._batches, Sized):
            raise TypeError(f"{type(self._batches).__name__} has no length.")
        return -(-len(self._batches) // self._count)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self._batches)
        return iter(lambda: list(chain.from_iterable(islice(batches, self._count))), [])


def _enlarged(loader: DataLoader[Any], count: int) -> DataLoader[Any]:
    """A copy, since only a constructor may set these, and a subclass's may take any arguments."""
    enlarged, batches = copy.copy(loader), _enlarged_batches(loader.batch_sampler, count)
    vars(enlarged).update(batch_sampler=batches, _iterator=None)
    if loader.batch_size is not None:
        vars(enlarged).update(batch_size=loader.batch_size * count, sampler=batches.sampler)
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and loader.worker_init_fn is None:
        enlarged.worker_init_fn = partial(pl_worker_init_function, rank=0)
    return enlarged


def _enlarged_batches(batches: Any, count: int) -> Any:
    if isinstance(batches, _IndexBatchSamplerWrapper):  # It tells a prediction writer each batch's rows.
        return _IndexBatchSamplerWrapper(_enlarged_batches(batches._batch_sampler, count))
    if type(batches) is BatchSampler:
        return BatchSampler(_undivided(batches.sampler), batches.batch_size * count, batches.drop_last)
    return _Joined(batches, count)


def _undivided(sampler: Any) -> Any:
    """A script's own `DistributedSampler`, as one process would have built it."""
    if type(sampler) is not DistributedSampler:
        return sampler
    return DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)


def _arrival(trainer: Trainer, world: World) -> torch.device:
    """NCCL is far quicker than gloo, but these hooks expect a batch on the host."""
    hooks = product(
        ("on_before_batch_transfer", "transfer_batch_to_device"), (trainer.model, trainer.datamodule)
    )
    return torch.device("cpu") if any(is_overridden(*each) for each in hooks) else world.device


def _can_take_turns(loader: DataLoader[Any]) -> bool:
    is_indexed = not (isinstance(loader.dataset, IterableDataset) or hasattr(loader, "load_state_dict"))
    return is_indexed and loader.num_workers > 0
