"""Putting modules back in the training or eval mode that they were in."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def modes_kept(*roots: nn.Module) -> Iterator[None]:
    """Restores each mode through `train(mode)`, never by setting `training`.

    Modules override `train`: transformers swaps kernels in it, and some adapters merge their weights.
    """
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        yield
    finally:
        for module, training in modes:  # Parents first, since `train` reaches their children.
            if module.training != training:
                module.train(training)
