"""Small jobs with awkward `forward` code, and plain PyTorch's account of what they cost."""

import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from shardwise.analysis.analyse import analyse
from shardwise.distributed.world import World
from shardwise.model.tensor_parallel_plan import TensorParallelPlan
from shardwise.model.workload import Workload
from shardwise.profiling import clock, timing
from shardwise.profiling.measured import measure_profile
from tests.architectures import Case

WIDTH = 16
LENGTH = 5
CPU = torch.device("cpu")


def block(width=WIDTH):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Stack(nn.Module):
    def __init__(self, make=block, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(depth))

    def forward(self, x):
        for each in self.blocks:
            x = x + each(x.tanh())
        return x


class CalledTwice(Stack):
    def forward(self, x):
        return super().forward(super().forward(x))


class InPlace(Stack):
    def forward(self, x):
        for each in self.blocks:
            x = each(x).relu_()
        return x


class InPlaceOnInput(Stack):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)))

    def forward(self, x):
        x = x.clone()
        for each in self.blocks:
            x = each(x)
        return x


class Recurrent(Stack):
    def __init__(self):
        super().__init__(lambda: nn.GRU(WIDTH, WIDTH, batch_first=True))

    def forward(self, x):
        state = None
        for each in self.blocks:
            x, state = each(x, state)
        return x


class _DictLayer(nn.Linear):
    def forward(self, *, hidden, skip):
        return {"hidden": super().forward(hidden).sigmoid(), "skip": skip, "name": "layer"}


class DictOutputs(Stack):
    def __init__(self):
        super().__init__(lambda: _DictLayer(WIDTH, WIDTH), depth=4)

    def forward(self, x):
        state = {"hidden": x, "skip": x.cos()}
        for each in self.blocks:
            state = each(hidden=state["hidden"], skip=state["skip"])
        return state["hidden"] * state["skip"]


class FrozenAndUnused(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[:2].requires_grad_(False)
        self.unused = block()


class NoSubmodules(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        return (x @ self.matrix).tanh()


class WeightInGlue(Stack):
    def forward(self, x):
        return super().forward(x) @ self.blocks[0][0].weight[:WIDTH]


class _Leaky(nn.Linear):
    def forward(self, x):
        self.seen = super().forward(x).exp()
        return self.seen.tanh()


class SideChannel(Stack):
    def __init__(self):
        super().__init__(lambda: _Leaky(WIDTH, WIDTH))

    def forward(self, x):
        return super().forward(x) + sum(vars(each).pop("seen") for each in self.blocks)


class _Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class CheckpointInside(Stack):
    def __init__(self):
        super().__init__(lambda: _Checkpointed(*block(), nn.Dropout(0.1)))


AWKWARD = (
    *(Stack, CalledTwice, InPlace, InPlaceOnInput, Recurrent, DictOutputs, FrozenAndUnused),
    *(NoSubmodules, WeightInGlue, SideChannel, CheckpointInside),
)


def vectors(rows, step=0):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(rows, LENGTH, WIDTH, generator=generator) for name in ("x", "y")}


def squared_error(model, batch):
    return functional.mse_loss(model(batch["x"]), batch["y"])


def case_of(build):
    torch.manual_seed(0)
    return Case(build(), squared_error, vectors)


def arguments(case, rows=4):
    return case.model, torch.optim.AdamW(case.model.parameters()), case.loss, case.batch(rows, 0)


def measure(model, optimizer, loss, example, *, world=None, limit=None, cache=False, timed=True, **options):
    """Without `cache`, it starts from an empty cache folder."""
    world = world or World(CPU)
    workload = Workload.of(model, optimizer, loss, example, device=world.device, **options)
    analysis = analyse(workload, values=False)
    with (
        TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {} if cache else {"SHARDWISE_CACHE": folder}),
    ):
        return measure_profile(
            workload, analysis, TensorParallelPlan(), world, memory_limit_bytes=limit, timed=timed
        )


class VirtualClock:
    """Stands in for the profiler's clock, so that the machine's load cannot change what it measures."""

    def __init__(self):
        self._seconds, self._tick_seconds = 0.0, 1e-3

    def perf_counter(self):
        self._tick_seconds += 1e-9  # As with a real clock, no two measurements are equal.
        self.sleep(self._tick_seconds)
        return self._seconds

    def sleep(self, seconds):
        self._seconds += seconds


@contextmanager
def virtual_clock():
    virtual = VirtualClock()
    with mock.patch.object(clock, "time", virtual), mock.patch.object(timing, "time", virtual):
        yield virtual


def works(profile):
    return [work for segment in profile.segments for work in (segment.unit, segment.glue)]


def operators(profile):
    return [operator for work in works(profile) for operator in work.forward + work.backward]


def counted_saved_bytes(profile, rows):
    return sum(work.saved_bytes.at(rows) for work in works(profile))


def counted_flops(profile, rows, kind="matmul"):
    return sum(each.calls * each.flops.at(rows) for each in operators(profile) if each.kind == kind)


def real_saved_bytes(case, rows):
    batch = case.batch(rows, 0)
    given = [
        tensor.untyped_storage()
        for tensor in (*case.model.parameters(), *case.model.buffers(), *batch.values())
    ]
    saved = {}

    def pack(tensor):
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        case.loss(case.model, batch)
    return sum(storage.nbytes() for key, storage in saved.items() if key not in map(id, given))


def real_flops(case, rows):
    with FlopCounterMode(display=False) as counter:
        case.loss(case.model, case.batch(rows, 0)).backward()
    # Only newer releases count the CPU's fused attention, which is not among our matrix products.
    return sum(
        flops for op, flops in counter.get_flop_counts()["Global"].items() if "attention" not in str(op)
    )
