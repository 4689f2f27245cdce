"""What is particular to transformers: its models, and `with_shardwise` for its Trainer."""

from importlib import import_module
from typing import Any

__all__ = ["with_shardwise"]


def __getattr__(name: str) -> Any:
    """Imports on first use, since the lowest layers import this package for its models."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.trainer"), name)
