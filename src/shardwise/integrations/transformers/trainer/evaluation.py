"""`Evaluation`: the host's `prediction_step` for a global batch, with the rows spread over the ranks."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import nested_concat

from shardwise.data.batch import to_device
from shardwise.data.tree import map_tensors, rebuilt, tensors_in
from shardwise.data.uncollated import Uncollated
from shardwise.distributed.world import world
from shardwise.integrations.transformers.trainer.batches import (
    examples_in,
    for_engine,
    has_row_for_each,
    plain,
    sealed,
)
from shardwise.integrations.transformers.trainer.lifecycle import Lifecycle
from shardwise.integrations.transformers.trainer.modules import host_model
from shardwise.trainer import Trainer

Prediction = tuple[Any, Any, Any]
"""The loss, the logits and the labels. Any may be None."""
_IGNORED = -100
_INDICES = "indices in the global batch"


class _Packet:
    """A slice's prediction on its way to the other ranks. The engine does not look inside."""

    def __init__(self, prediction: Prediction, metrics: dict[str, Any], rows: int) -> None:
        self.is_by_row = all(tensor.shape[:1] == (rows,) for tensor in tensors_in(prediction[1:]))
        self.ndims = [tensor.ndim for tensor in tensors_in(prediction[1:])]
        self.prediction = map_tensors(lambda tensor: tensor.to("cpu", copy=True), prediction)
        self.metrics = {name: float(value) for name, value in metrics.items()}


class Evaluation:
    """One pass over a loader. The loss takes a forward of its own, in which the engine weights the slices."""

    def __init__(
        self, host: Any, lifecycle: Lifecycle, trainer: Trainer, loader: Any, *, whole: bool
    ) -> None:
        """With `whole`, the host's step may compute any loss, so one rank runs it on the whole batch."""
        self._host, self._lifecycle, self._trainer, self._loader = host, lifecycle, trainer, loader
        self._whole = whole
        self._step, self._preprocess = host.prediction_step, host.preprocess_logits_for_metrics
        self._has_loss = False

    def __call__(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Prediction:
        batch, device = sealed(inputs, self._loader), world().device
        if prediction_loss_only and self._has_loss:
            return self._loss(batch), None, None
        step = partial(self._step, prediction_loss_only=prediction_loss_only, ignore_keys=ignore_keys)
        packets = self._predict(batch, step, whole=self._whole)
        if len(packets) > 1 and not _can_be_joined(packets):
            packets = self._predict(batch, step, whole=True)
        loss = packets[0].prediction[0]
        if self._whole:
            self._lifecycle.loss.replay(packets[0].metrics)
        elif loss is not None:
            self._has_loss, loss = True, self._loss(batch)
        logits = _joined([each.prediction[1] for each in packets], self._padding())
        labels = _joined([each.prediction[2] for each in packets], _IGNORED)
        prediction: Prediction = to_device((loss, logits, labels), device)
        return prediction

    def _padding(self) -> int:
        """What follows the rows that end early. `generate` has a token for that."""
        host = self._host
        if not getattr(host.args, "predict_with_generate", False):
            return _IGNORED
        given, config = getattr(host, "_gen_kwargs", {}), host.model.generation_config
        tokens = (given.get(name, getattr(config, name)) for name in ("pad_token_id", "eos_token_id"))
        return next((int(torch.as_tensor(x).flatten()[0]) for x in tokens if x is not None), _IGNORED)

    def _loss(self, batch: Any) -> Tensor:
        host, loss, device = self._host, self._lifecycle.loss, world().device
        batch = host._for_compute_loss(batch)
        with loss.of_batch(host._get_num_items_in_batch([batch], device), batches=1):
            metrics = self._trainer.evaluate([for_engine(batch, splits_first=self._lifecycle.splits_first)])
        loss.replay(metrics)
        return torch.tensor(metrics["loss"], device=device)

    def _predict(self, batch: Any, step: Callable[[Any, Any], Prediction], *, whole: bool) -> list[_Packet]:
        """The engine deals only the rows' indices, so that predictions keep the whole batch's padding."""
        rows, batch = examples_in(batch), plain(batch)
        rows = 1 if whole or not (has_row_for_each(batch, rows) and hasattr(batch, "items")) else rows

        def on_slice(model: nn.Module, part: dict[str, Tensor]) -> list[_Packet | None]:
            indices = part[_INDICES].tolist()
            inputs = rebuilt(batch) if len(indices) == rows else _select(batch, indices, rows)
            with self._lifecycle.loss.recording() as recorded:
                loss, logits, labels = step(host_model(model), inputs)
            if logits is not None and self._preprocess is not None:
                logits = self._preprocess(logits, labels)
            return [_Packet((loss, logits, labels), recorded(), len(indices)), *[None] * (len(indices) - 1)]

        with self._lifecycle.loss.of_batch(None, batches=1):
            by_row = self._trainer.predict(Uncollated(list(range(rows)), _numbered), on_slice)
        return [each for each in by_row if each is not None]


def _numbered(indices: list[int]) -> dict[str, Tensor]:
    return {_INDICES: torch.tensor(indices)}


def _select(batch: Any, indices: list[int], rows: int) -> dict[str, Any]:
    def part(value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == rows and not tensors_in(value):
            return [value[index] for index in indices]
        return map_tensors(lambda tensor: tensor[indices] if tensor.ndim else tensor, value)

    return {key: part(value) for key, value in batch.items()}


def _can_be_joined(packets: list[_Packet]) -> bool:
    """Not so for a batch's totals, or where the host has unwrapped a slice's only row."""
    return all(each.is_by_row and each.ndims == packets[0].ndims for each in packets)


def _joined(parts: list[Any], padding: int) -> Any:
    if parts[0] is None:
        return None
    # An autocast layer gives 16 bits, where accelerate hands on 32.
    parts = map_tensors(lambda x: x.float() if x.dtype in (torch.bfloat16, torch.float16) else x, parts)
    return reduce(partial(nested_concat, padding_index=padding), parts)
