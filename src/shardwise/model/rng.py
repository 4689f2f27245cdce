"""Seeding the RNGs inside a step, and replacing random operators by fixed numbers in a probe."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._torch_compat import DispatchMode, argument_names, is_active
from shardwise.data.rng_state import rng_digest, rng_state_kept, torch_generators

_GOLDEN_RATIO = (sqrt(5) - 1) / 2
_DROPOUT_RATES = {"dropout_p", "dropout"}
_UNTAGGED = {"_scaled_dot_product_flash_attention_backward", "_cudnn_rnn_backward"}
"""CUDA backwards that generate their forward's dropout masks again."""
_MASK = (1 << 64) - 1


class _FixedRandomness(DispatchMode):
    """Turns dropout off, and makes other random operators give every row the same fixed numbers."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "overloadpacket", func).__name__
        if name == "native_dropout_backward":
            return func(args[0], args[1], 1.0)
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) or name in _UNTAGGED
        if not is_random or name == "_cudnn_init_dropout_state":  # cuDNN refuses a state for a rate of 0.
            return func(*args, **kwargs)
        names = argument_names(func)
        rates = _DROPOUT_RATES | {"p"} if name == "native_dropout" else _DROPOUT_RATES
        args = [0.0 if key in rates else value for key, value in zip(names, args, strict=False)]
        kwargs = {key: 0.0 if key in rates else value for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.numel():
            given = dict(zip(names, args, strict=False)) | kwargs
            fixed = _fixed_values(name.removesuffix("_").removesuffix("_like"), given, result)
            if fixed is not None:
                result.copy_(fixed)
        return result


def _fixed_values(name: str, given: dict[str, Any], result: Tensor) -> Tensor | None:
    """Values that are spread like the operator's own, and depend only on the position in a row."""
    if name == "randperm":
        return torch.arange(len(result))
    if name == "multinomial":
        return torch.as_tensor(given["self"]).argmax(-1, keepdim=True)
    row_shape = result.shape[1:]
    steps = torch.arange(prod(row_shape), dtype=torch.float64, device=result.device)
    uniform = (steps * _GOLDEN_RATIO + 0.7).frac().clamp(1e-6, 1 - 1e-6).view(row_shape)
    values: Tensor | None = None
    if name in ("rand", "uniform", "randint", "random"):
        low = given.get("low", given.get("from", 0))
        high = given.get("high", given.get("to")) or 1
        values = low + uniform * (high - low)
        values = values if name in ("rand", "uniform") else values.floor()
    elif name in ("randn", "normal"):
        values = given.get("mean", 0) + given.get("std", 1) * sqrt(2) * torch.erfinv(2 * uniform - 1)
    elif name == "exponential":
        values = -uniform.log() / given.get("lambd", 1)
    elif name == "bernoulli":
        p = given.get("p", 0.5 if given["self"] is result else given["self"])
        # Dropout divides its mask by this same probability, which leaves the input as it was.
        values = uniform < p if isinstance(p, Tensor) else torch.tensor(p, dtype=torch.float64)
    return values


def mix_seed(seed: int, *keys: int) -> int:
    """A new seed from an old one and some keys, by SplitMix64's finaliser."""
    for key in keys:
        seed = (seed + (key + 1) * 0x9E3779B97F4A7C15) & _MASK
        seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        seed = (seed ^ seed >> 27) * 0x94D049BB133111EB & _MASK
        seed ^= seed >> 31
    return seed >> 1


def current_seed(device: torch.device) -> int:
    return torch_generators(device)[-1].initial_seed()


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds torch on the host and on `device`. `torch.manual_seed` would also seed other ranks' GPUs."""
    for generator in torch_generators(device):
        generator.manual_seed(seed)


def seed_everything(device: torch.device, seed: int, *, even_if_fixed: bool = False) -> None:
    """Seeds torch, numpy and `random`. Inside `fixed_randomness` the last two restart from seed 0."""
    draws = _draws.get()
    if draws is not None:
        draws.look()
    seed_device(device, seed)
    host_seed = seed if even_if_fixed else unless_fixed(seed)
    random.seed(host_seed)
    np.random.seed(host_seed & 0xFFFFFFFF)
    if draws is not None:
        draws.mark()


class Draws:
    """Whether any generator was drawn from, although `seed_everything` resets them time and again."""

    def __init__(self, device: torch.device) -> None:
        self.any = False
        self._device, self._marked = device, rng_digest(device)

    def look(self) -> None:
        self.any = self.any or rng_digest(self._device) != self._marked

    def mark(self) -> None:
        self._marked = self._marked if self.any else rng_digest(self._device)


_draws: ContextVar[Draws | None] = ContextVar("draws", default=None)


@contextmanager
def draws_noticed(device: torch.device) -> Iterator[Draws]:
    token = _draws.set(draws := Draws(device))
    try:
        yield draws
        draws.look()
    finally:
        _draws.reset(token)


def unless_fixed(seed: int) -> int:
    """The seed, or 0 inside `fixed_randomness`."""
    return 0 if is_active(_FixedRandomness) else seed


@contextmanager
def fixed_randomness() -> Iterator[None]:
    """Takes the randomness out of a loss, so that its slices can be compared with the whole.

    Dropout is off, and every row gets the same numbers from torch in any slice.
    """
    host = torch.device("cpu")
    with rng_state_kept(host), _FixedRandomness():
        seed_everything(host, 0)
        yield
