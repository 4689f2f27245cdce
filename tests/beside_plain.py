"""Small jobs that train beside plain PyTorch. They may read `Clock.step`, which the script sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise
from shardwise.data.tree import map_tensors
from tests.awkward import CLASSES, WIDTH, Block
from tests.parity import assert_close, assert_same_update, plain_copy, plain_step, sgd, weights_of

DP, ZERO, FSDP = "dp=2,zero=0,microbatches=1", "dp=2,zero=1,microbatches=1", "fsdp=2,microbatches=1"
TP, PP, MICROBATCHES = "tp=2,microbatches=1", "pp=2,microbatches=2", "microbatches=2"
TOLERANCE = 1e-4


class Clock:
    """A class, since the functions that are sent to the ranks would each take a copy of an object."""

    step = 0


class Residual(Block):
    def forward(self, x):
        return x + super().forward(x)


class Network(nn.Module):
    def __init__(self, block=Residual):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x))


def vectors(rows, step):
    generator = torch.Generator().manual_seed(step)
    return {
        "x": torch.randn(rows, WIDTH, generator=generator),
        "labels": torch.randint(CLASSES, (rows,), generator=generator),
        "scores": torch.randn(rows, CLASSES, generator=generator),
    }


def class_loss(model, batch, **options):
    return functional.cross_entropy(model(batch["x"]), batch["labels"], **options)


def contrastive(features):
    left, right = functional.normalize(features, dim=1).chunk(2, 1)
    return functional.cross_entropy(5 * left @ right.T, torch.arange(len(left), device=left.device))


@dataclass
class Job:
    loss: Callable[[nn.Module, Any], torch.Tensor] = class_loss
    model: Callable[[], nn.Module] = Network
    batch: Callable[[int, int], Any] = vectors
    """`batch(rows, step)`."""
    example: Callable[[Any], Any] = lambda batch: batch
    """Makes the example from the first batch."""
    rows: tuple[int, ...] = (8, 7, 6, 1, 5)
    options: dict[str, Any] = field(default_factory=dict)

    def batches(self):
        for Clock.step, rows in enumerate(self.rows):
            yield self.batch(rows, Clock.step)


class Pair:
    """A trainer, and the same model in plain PyTorch."""

    def __init__(self, job, layout):
        Clock.step = 0
        torch.manual_seed(0)
        self.job, self.model = job, job.model()
        self.plain, example = plain_copy(self.model), job.example(job.batch(job.rows[0], 0))
        self.optimizer, self._start = sgd(self.plain), weights_of(self.plain)
        self.trainer = shardwise.Trainer(
            self.model, sgd(self.model), job.loss, example, layout=layout, **job.options
        )
        self.model.train()
        self.plain.train()

    def step(self, batch, given=None, **options):
        """The trainer takes `given`, if that is only a share of the batch."""
        result = self.trainer.step(map_tensors(torch.clone, batch) if given is None else given, **options)
        loss, norm, _ = plain_step(self.plain, self.optimizer, self.job.loss, batch, clip_norm=None)
        expected = pytest.approx((loss, norm), rel=TOLERANCE, abs=1e-6)
        assert (result.loss, result.grad_norm) == expected, (Clock.step, result, loss, norm)

    def assert_same_state(self):
        found = self.trainer.state_dict()
        assert_same_update(found, weights_of(self.plain), self._start, TOLERANCE)
        for name, buffer in self.plain.named_buffers():
            if name in self.plain.state_dict():
                assert_close({name: found[name]}, {name: buffer.cpu()}, TOLERANCE, "the value")


def train(job, layout):
    """Checks every step's loss and gradient norm, and the whole update."""
    pair = Pair(job, layout)
    with pair.trainer:
        for batch in job.batches():
            pair.step(batch)
        pair.assert_same_state()
