"""Making the host behave as one process that has the global batch, while it keeps its rank."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

from accelerate import Accelerator, DistributedType
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardwise.data.tree import children, map_tensors, tensors_in
from shardwise.distributed.world import world
from shardwise.errors import InputError
from shardwise.model.patching import override

OWN_STEP = (
    "This trainer runs backward in a training_step of its own, which would reach only this rank. Move the "
    "loss into compute_loss, and let training_step call super().training_step."
)


def join_ranks(args: Any, timeout: float) -> None:
    """Leaves `args` with this process's rank, and one device."""
    ranks = world(timeout)
    if args.world_size != ranks.size and ranks.device.type == "cpu":
        args.use_cpu = True  # Without it, accelerate takes each rank on the CPU for the only process.
        vars(args).pop("_setup_devices")
    if (args.device.type, args.world_size) != (ranks.device.type, ranks.size):
        raise InputError(
            f"accelerate sees {args.world_size} processes on {args.device.type}, and shardwise {ranks.size} "
            f"on {ranks.device.type}. Start the script with `shardwise run` or torchrun."
        )
    args._n_gpu = min(args.n_gpu, 1)  # More would mean nn.DataParallel.


@contextmanager
def as_one_process(host: Any) -> Iterator[None]:
    """Inside, the host's arguments give one process, and the global batch sizes."""
    processes = host.args.world_size
    factor = 1 if host.accelerator.split_batches else processes
    args = copy.copy(host.args)
    args.per_device_train_batch_size *= factor
    args.per_device_eval_batch_size *= factor
    args.distributed_state = SimpleNamespace(
        num_processes=1,
        process_index=args.process_index,
        local_process_index=args.local_process_index,
        distributed_type=DistributedType.NO,
    )
    with ExitStack() as undo:
        if processes > 1:
            override(undo, host, "args", args)
            override(undo, host, "_train_batch_size", host._train_batch_size * factor)
        yield


class HostOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """What the host's loop steps. `update` makes the engine's update, and tells if fp16 overflowed."""

    def __init__(self, optimizer: Optimizer, update: Callable[[], bool]) -> None:
        super().__init__(optimizer, device_placement=False)
        self._update = update

    def step(self, closure: Any = None) -> None:
        self._is_overflow = self._update()


def plain_optimizer(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


class OneProcessAccelerator(Accelerator):  # type: ignore[misc]
    """It wraps no model, shards no loader, and has nothing to gather: every rank has the global batch."""

    @classmethod
    def take_over(cls, accelerator: Any, update: Callable[[], bool]) -> None:
        accelerator.__class__, accelerator._update = cls, update

    @property
    def num_processes(self) -> int:
        return 1

    def gather(self, tensor: Any) -> Any:
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As in one process, it cuts a last batch to the rows that were left."""
        state = self.gradient_state
        if not (state.end_of_dataloader and state.remainder > 0):
            return input_data
        if children(input_data) and not tensors_in(input_data):
            return input_data
        return map_tensors(lambda tensor: tensor[: state.remainder] if tensor.ndim else tensor, input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def backward(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(OWN_STEP)

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, HostOptimizer):
            optimizer = HostOptimizer(plain_optimizer(optimizer), self._update)
        self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(self, data_loader: DataLoader[Any], *_: Any, **__: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return data_loader
        return prepare_data_loader(
            data_loader,
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
        )
