"""`HostLoss`: the host's `compute_loss`, as a loss that the engine may run any number of times."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.data.tree import rebuilt
from shardwise.integrations.transformers.trainer import trl_metrics
from shardwise.integrations.transformers.trainer.modules import held_modules, host_model
from shardwise.integrations.transformers.trainer.one_process import as_one_process
from shardwise.model.patching import override

PART_OF_THE_LOSS = True

_REPORTS = ("log", "track_loss_components")
"""The methods to which a loss hands a dict of scalars. The second is sentence-transformers'."""


class HostLoss:
    """What `compute_loss` logs comes back as metrics, and `replay` logs it once, for the whole batch."""

    def __init__(self, host: Any) -> None:
        self._host = host
        self._items: Any = None
        self._batches = 1

    @contextmanager
    def of_batch(self, num_items_in_batch: Any, *, batches: int) -> Iterator[None]:
        """Inside, it is the loss of one of an update's `batches`, which hold these items in all."""
        host, self._items, self._batches = self._host, num_items_in_batch, batches
        with ExitStack() as undo:
            undo.enter_context(as_one_process(host))
            override(undo, host, "current_gradient_accumulation_steps", batches)
            for module in held_modules(host).values():
                if getattr(module, "gather_across_devices", False):  # It sees the global batch already.
                    override(undo, module, "gather_across_devices", False)
            yield

    @contextmanager
    def recording(self) -> Iterator[Callable[[], dict[str, Any]]]:
        """Inside, what the host logs is kept from it. The function gives that, as metrics."""
        reported: dict[str, Any] = {}
        with ExitStack() as undo:
            trl_recorded = trl_metrics.record(undo, self._host)
            for method in _REPORTS:
                override(undo, self._host, method, partial(_note, reported, method))
            yield lambda: trl_recorded() | reported

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, dict[str, Any]]:
        host = self._host
        with self.recording() as recorded, host.compute_loss_context_manager():
            loss = host.compute_loss(host_model(model), rebuilt(batch), num_items_in_batch=self._items)
        if host.args.gradient_accumulation_steps > 1 and not self._is_scaled():
            loss = loss / self._batches
        return loss, recorded()

    def replay(self, metrics: Mapping[str, float]) -> None:
        host = self._host
        trl_metrics.replay(host, metrics)
        logs, components = (_under(method, metrics) for method in _REPORTS)
        if logs:
            host.log(logs)
        if components:
            device = host.args.device
            host.track_loss_components({key: torch.tensor(x, device=device) for key, x in components.items()})

    def _is_scaled(self) -> bool:
        """Whether `compute_loss` itself allows for accumulation. The rule is the stock trainer's."""
        host = self._host
        if host.loss_is_scaled_for_ga is not None:
            return bool(host.loss_is_scaled_for_ga)
        takes_items = host.model_accepts_loss_kwargs and self._items is not None
        return takes_items or host.compute_loss_func is not None


def _note(reported: dict[str, Any], method: str, values: Mapping[str, Any], *_: Any, **__: Any) -> None:
    reported.update({f"{method}:{key}": value for key, value in values.items()})


def _under(method: str, metrics: Mapping[str, float]) -> dict[str, float]:
    prefix = f"{method}:"
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
