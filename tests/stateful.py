"""Models whose forward writes parameters, keeps state, or brings a backward of its own."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn

from tests.awkward import CLASSES, WIDTH, Block, Stack


class Counter(Stack):
    """A warm-up that counts the forwards, partly in a helper object."""

    def __init__(self):
        super().__init__()
        self.calls, self.schedule = 0, SimpleNamespace(scales=[0.5])

    def body(self, x, other):
        x = super().body(x * self.schedule.scales[-1], other)
        self.calls += 1
        self.schedule.scales.append(1 + self.calls / 4)
        return x


class CounterBuiltInEvalMode(Stack):
    calls = 0

    def body(self, x, other):
        self.calls += self.training
        return super().body(x * (1 + self.calls), other)


class CountingBlocks(Stack):
    class block(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) / self.calls


class CountingBuffers(Stack):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def forward(self, x):
            self.calls.data += 1
            return super().forward(x) / self.calls.clone()


class MomentumTeacher(Stack):
    """It starts equal to the student, so that the first update of it changes nothing."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.stem).requires_grad_(False)

    def forward(self, x, other):
        for student, teacher in zip(self.stem.parameters(), self.teacher.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.3)
        return self.head(self.body(self.stem(x) + self.teacher(other), other))


class MaxNorm(Stack):
    class Constrained(nn.Linear):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.head = self.Constrained(WIDTH, CLASSES)


class ClampedAfterUse(Stack):
    """A second microbatch would find the weights clamped already."""

    def body(self, x, other):
        x = super().body(x + self.stem.bias.clone(), other)
        self.stem.bias.data.clamp_(-0.05, 0.05)
        return x


class RescaledForInference(Stack):
    """As RWKV: the first forward after a change of mode divides or multiplies some weights."""

    is_rescaled = False

    def body(self, x, other):
        if self.is_rescaled == self.training:
            self.is_rescaled = not self.training
            with torch.no_grad():
                for block in self.blocks:
                    block.down.weight.mul_(0.5 if self.is_rescaled else 2)
        return super().body(x, other)


class Scratch(Stack):
    """It keeps a cache and its last results, neither of which changes the next forward."""

    class block(Block):
        table = None

        def forward(self, x):
            if self.table is None or len(self.table) < x.shape[1]:
                self.table = torch.linspace(0, 1, 6, device=x.device)[: x.shape[1], None]
            self.last, self.rows = super().forward(x + self.table[: x.shape[1]]), len(x)
            return self.last


class WeightNoise(Stack):
    def body(self, x, other):
        self.head.bias.data += 0.01 * torch.randn_like(self.head.bias)
        return super().body(x, other)


class SwitchedAdapters(Stack):
    """Each block runs twice, with a flag, a hook and the frozen parameters changed in between."""

    class block(Block):
        def __init__(self):
            super().__init__()
            self.scales = nn.ParameterList(torch.rand(WIDTH) + 0.5 for _ in range(2))
            self.options = {"active": 0}

        def forward(self, x):
            return super().forward(x * self.scales[self.options["active"]])

    def body(self, x, other):
        with self._switched():
            other = super().body(other, other)
        return super().body(x, other) + other

    @contextmanager
    def _switched(self):
        hooks = [block.norm.register_forward_hook(lambda _, __, out: out.tanh()) for block in self.blocks]
        for block in self.blocks:
            block.options["active"] = 1
        try:
            yield
        finally:
            for block, hook in zip(self.blocks, hooks, strict=True):
                block.options["active"] = 0
                hook.remove()


class SwitchedGlobal(Stack):
    """The blocks read something that is none of their attributes."""

    setting = SimpleNamespace(gain=1.0)

    class block(Block):
        def forward(self, x):
            return super().forward(x * SwitchedGlobal.setting.gain)

    def body(self, x, other):
        self.setting.gain = 2.0
        try:
            return super().body(x, other)
        finally:
            self.setting.gain = 1.0


class GrowingList(Stack):
    """As in a DenseNet, each block is given the list that later results are added to."""

    class block(Block):
        def forward(self, features):
            return super().forward(sum(features))

    def body(self, x, other):
        features = [x]
        for block in self.blocks:
            features.append(block(features))
        return sum(features)


class SmallTermsInAList(Stack):
    """Too small for a trial run of a pipeline to miss them in the loss."""

    class block(Block):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(WIDTH, 1)

        def forward(self, x, terms):
            terms.append(1e-4 * self.gate(x))
            return super().forward(x)

    def body(self, x, other):
        terms = []
        for block in self.blocks:
            x = x + block(x, terms)
        return x + sum(terms)


class Rerun(torch.autograd.Function):
    """Keeps no graph, and runs `function` again in backward."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.x, ctx.function = x.detach(), function
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x.requires_grad_()).backward(gradient)
        return ctx.x.grad, None


class RerunsItsBlocks(Stack):
    def body(self, x, other):
        return Rerun.apply(x, lambda x: Stack.body(self, x, other))


class RerunsInsideBlocks(Stack):
    class block(Block):
        def forward(self, x):
            return Rerun.apply(x, super().forward)
