"""Small optimizers, each with one habit of those that libraries offer."""

from collections import defaultdict

import torch
from torch.optim import SGD, Optimizer


def with_gradients(optimizer):
    return [(group, x) for group in optimizer.param_groups for x in group["params"] if x.grad is not None]


class ByRule(Optimizer):
    """Subtracts `rule(weight, gradient, state)`."""

    def __init__(self, parameters, rule):
        super().__init__(parameters, {"lr": 0.05})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group, weight in with_gradients(self):
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            weight.sub_(self.rule(weight, weight.grad, state), alpha=group["lr"])


class GlobalRate(SGD):
    """After some steps, it takes its rate from all the gradients."""

    def __init__(self, parameters, after):
        super().__init__(parameters, 0.01)
        self.after, self.calls = after, 0

    def step(self):
        self.calls += 1
        if self.calls > self.after:
            self.param_groups[0]["lr"] = 1 / sum(x.grad.abs().sum().item() for _, x in with_gradients(self))
        super().step()


class Both(Optimizer):
    def __init__(self, *inner):
        self.optimizers = inner
        super().__init__([group for each in inner for group in each.param_groups], {})

    def step(self):
        for each in self.optimizers:
            each.step()


class Lookahead(Optimizer):
    """As is common, it shares the inner optimizer's groups, and does not call `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self.calls = defaultdict(dict), 0

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        for _, weight in with_gradients(self):
            self.state[weight].setdefault("slow", weight.clone())
        self.inner.step()
        self.calls += 1
        for weight, state in self.state.items() if self.calls % 2 == 0 else ():
            weight.copy_(state["slow"].lerp_(weight, 0.5))


class Averaging(SGD):
    """Like a schedule-free optimizer, it gives the model other weights for evaluation."""

    is_training = True

    def step(self):
        super().step()
        for _, weight in with_gradients(self):
            self.state[weight].setdefault("average", weight.detach().clone()).lerp_(weight.detach(), 0.3)

    def train(self, mode=True):
        for weight, state in self.state.items() if mode != self.is_training else ():
            weight.data.lerp_(state["average"], -1.0 if mode else 0.5)
        self.is_training = mode

    def eval(self):
        self.train(False)
