"""Each way to train a workload on two devices, set up as its own documentation advises."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

import torch
import torch.distributed as dist
from race import Contender
from torch import Tensor, nn
from workloads import Batch, Workload

import shardwise
from shardwise.loop.module import runtime_of


def ours(layout: str | shardwise.Plan, workload: Workload) -> Contender:
    model = deepcopy(workload.model)
    optimizer = _optimizer(workload, model)
    trainer = shardwise.Trainer(model, optimizer, workload.loss, workload.batches[0], layout=layout)
    return Contender(lambda batch: trainer.step(batch).loss, trainer, partial(ours, trainer.plan, workload))


def own_loop(layout: str, workload: Workload) -> Contender:
    model = shardwise.parallelize(deepcopy(workload.model), layout=layout)
    return replace(_loop(workload, model, rows=_all_rows), close=runtime_of(model).close)


def plain_loop(workload: Workload) -> Contender:
    if dist.get_rank() > 0:
        return Contender(lambda batch: None)
    return _loop(workload, _on_device(workload), rows=_all_rows)


def data_parallel(workload: Workload) -> Contender:
    if dist.get_rank() > 0:
        return Contender(lambda batch: None)
    model = nn.DataParallel(_on_device(workload), device_ids=range(dist.get_world_size()))
    # A model that computes its own loss returns one for each device.
    return _loop(workload, model, rows=_all_rows, backward=lambda loss: loss.mean().backward())


def ddp(workload: Workload) -> Contender:
    model = nn.parallel.DistributedDataParallel(_on_device(workload), gradient_as_bucket_view=True)
    return _loop(workload, model)


def fsdp2(workload: Workload) -> Contender:
    from torch.distributed.fsdp import fully_shard

    model = _on_device(workload)
    mesh = dist.init_device_mesh(shardwise.device().type, (dist.get_world_size(),))
    for module in (*workload.blocks(model), model):
        fully_shard(module, mesh=mesh)
    return _loop(workload, model)


def accelerate(workload: Workload) -> Contender:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=shardwise.device().type == "cpu")
    assert accelerator.num_processes == dist.get_world_size()
    model = deepcopy(workload.model)
    model, optimizer = accelerator.prepare(model, _optimizer(workload, model))
    return _loop(workload, model, optimizer, backward=accelerator.backward)


def fabric(workload: Workload) -> Contender:
    model = deepcopy(workload.model)
    model, optimizer = _launched_fabric().setup(model, _optimizer(workload, model))
    return _loop(workload, model, optimizer, backward=_launched_fabric().backward)


def pipelining(microbatches: int, workload: Workload) -> Contender:
    """torch's 1F1B on a model that is cut by hand. A weight in both halves has its gradients summed."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, device = dist.get_rank(), shardwise.device()
    layers = workload.chain(_on_device(workload))
    halves = nn.Sequential(*layers[: workload.cut]), nn.Sequential(*layers[workload.cut :])
    in_second = set(halves[1].parameters())
    tied = [weight for weight in halves[0].parameters() if weight in in_second]
    optimizer = _optimizer(workload, halves[rank])
    schedule = Schedule1F1B(PipelineStage(halves[rank], rank, 2, device), microbatches, workload.criterion)

    def step(batch: Batch) -> Tensor | None:
        losses = []
        if rank == 0:
            schedule.step(batch[0].to(device))
        else:
            schedule.step(target=batch[1].to(device), losses=losses, return_outputs=False)
        for weight in tied:
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return Contender(step)


# Those that the targets compare are neighbours, so that they share a heat when memory is short.
CONTENDERS: dict[str, Callable[[Workload], Contender]] = {
    "dp=2": partial(ours, "dp=2,zero=0"),
    "DDP": ddp,
    "parallelize": partial(own_loop, "dp=2,zero=0"),
    "auto": partial(ours, "auto"),
    "Accelerate": accelerate,
    "Fabric": fabric,
    **{f"pipelining/{count}": partial(pipelining, count) for count in (4, 2, 8)},
    "fsdp=2": partial(ours, "fsdp=2"),
    "FSDP2": fsdp2,
    "plain": plain_loop,
    "single": partial(ours, "single"),
    "dp=2,zero=1": partial(ours, "dp=2,zero=1"),
    "pp=2": partial(ours, "pp=2"),
    "tp=2": partial(ours, "tp=2"),
    "nn.DataParallel": data_parallel,
}


def can_run(name: str, workload: Workload) -> bool:
    if name.startswith("pipelining/"):
        return len(workload.batches[0][0]) % int(name.partition("/")[2]) == 0
    return name != "nn.DataParallel" or torch.cuda.is_available()


def _own_rows(tensor: Tensor) -> Tensor:
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def _all_rows(tensor: Tensor) -> Tensor:
    return tensor


def _loop(workload, model, optimizer=None, *, rows=_own_rows, backward=Tensor.backward) -> Contender:
    optimizer = optimizer or _optimizer(workload, model)
    device = shardwise.device()

    def step(batch: Batch) -> Tensor:
        loss = workload.loss(model, [rows(tensor).to(device) for tensor in batch])
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Contender(step)


def _on_device(workload: Workload) -> nn.Module:
    return deepcopy(workload.model).to(shardwise.device())


def _optimizer(workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
    return workload.optimizer([weight for weight in model.parameters() if weight.requires_grad])


@cache
def _launched_fabric():
    from lightning_fabric import Fabric

    launched = Fabric(accelerator=shardwise.device().type, devices=dist.get_world_size(), strategy="ddp")
    launched.launch()
    return launched
