"""Times `nn.DataParallel` on a user's model, as a baseline."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch_compat import register_replicated_parameters
from shardwise.data.batch import count_rows, slice_rows, to_device
from shardwise.model.patching import set_data
from shardwise.model.workload import Workload
from shardwise.spec.rows import split_rows


class _WithLoss(nn.Module):
    """Computes the loss on each device, as `nn.DataParallel`'s users do to spare the first one."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self._workload = workload.model, workload
        self.batch_format = workload.batch_format

    def forward(self, batch: Any) -> Tensor:
        policy = self._workload.policy
        # Under autocast the casts replace `forward` on one module, so each replica needs its own.
        casts = policy.casts([self.model]) if policy.rules.autocast else nullcontext()
        # Each replica's thread inherits whether autocast is on, but not its type, and would run in fp16.
        with self._workload.autocast(), casts:
            result = self._workload.loss(self.model, batch)
        loss: Tensor = result[0] if isinstance(result, tuple) else result
        return loss.reshape(1)


class _ByRows(nn.DataParallel[_WithLoss]):
    """torch's own scatter passes some batches whole to every device, a `BatchEncoding` among them."""

    def scatter(self, inputs: tuple[Any, ...], kwargs: Any, device_ids: Sequence[Any]) -> Any:
        (batch,), start, shares = inputs, 0, []
        batch_format = self.module.batch_format
        counts = split_rows(count_rows(batch, batch_format), [1 / len(device_ids)] * len(device_ids))
        for index, rows in zip(device_ids, filter(None, counts), strict=False):
            share = slice_rows(batch, start, start + rows, batch_format)
            shares.append((to_device(share, torch.device("cuda", index)),))
            start += rows
        return shares, [{} for _ in shares]

    def replicate(self, module: _WithLoss, device_ids: Sequence[Any]) -> list[_WithLoss]:
        """torch's replicas have no `parameters()`, from which the precision's casts read their types."""
        replicas = super().replicate(module, device_ids)
        for replica in replicas:
            for copy in replica.modules():
                register_replicated_parameters(copy)
        return replicas


class DataParallelLoop:
    """A training loop in the workload's precision. It changes the model for good."""

    def __init__(self, workload: Workload, devices: int) -> None:
        self._workload, policy = workload, workload.policy
        for module in (workload.model, *workload.frozen):
            module.to(workload.device)
            for parameter in module.parameters():
                set_data(parameter, parameter.data.to(policy.master_dtype(parameter)))
        compute_dtypes = {each: policy.compute_dtype(each) for each in workload.model.parameters()}
        self._compute_dtypes = {each: dtype for each, dtype in compute_dtypes.items() if dtype != each.dtype}
        self._casts = ExitStack()
        if policy.rules.casts_parameters:  # These casts are hooks, which the replicas inherit.
            self._casts.enter_context(policy.casts([workload.model, *workload.frozen]))
        self._model = _ByRows(_WithLoss(workload), device_ids=list(range(devices)))
        self._scaler = torch.amp.GradScaler(workload.device.type, enabled=policy.rules.scales_loss)

    def step(self, batch: Any) -> None:
        with self._in_compute_dtypes():
            self._scaler.scale(self._model(batch).mean()).backward()
        self._scaler.step(self._workload.optimizer)
        self._scaler.update()
        self._workload.optimizer.zero_grad()

    @contextmanager
    def _in_compute_dtypes(self) -> Iterator[None]:
        """Casts the masters before they are broadcast, and their gradients back after they are reduced."""
        masters = {parameter: parameter.data for parameter in self._compute_dtypes}
        for parameter, dtype in self._compute_dtypes.items():
            parameter.grad = None
            set_data(parameter, parameter.data.to(dtype))
        yield
        for parameter, master in masters.items():
            gradient, parameter.grad = parameter.grad, None
            set_data(parameter, master)
            parameter.grad = None if gradient is None else gradient.to(master.dtype)
