"""`with_shardwise`: transformers' Trainer, or a subclass of it, on shardwise's engine.

That trainer is the *host*. Every rank runs its loop as one process would, on the global batch. The engine
takes the place of its forward, backward, clipping and optimizer step.
"""

import os
from typing import TypeVar, cast

from shardwise.errors import InputError
from shardwise.integrations.transformers.trainer.arguments import Options
from shardwise.integrations.transformers.trainer.versions import checked_trainer_class
from shardwise.spec.plan import Plan
from shardwise.spec.precision import Precision

T = TypeVar("T")


def with_shardwise(
    cls: type[T],
    *,
    layout: str | os.PathLike[str] | Plan = "auto",
    precision: Precision | None = None,
    sync_batch_norm: bool = False,
    compile: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    memory_limit: int | str | None = None,
    timeout: float = 600,
) -> type[T]:
    """A subclass of `cls` that takes the same arguments, and trains under `layout`.

    The options are `shardwise.Trainer`'s. `precision` defaults to what `args.bf16` and `args.fp16` say.
    """
    if not (isinstance(cls, type) and issubclass(cls, checked_trainer_class())):
        raise InputError(
            f"with_shardwise takes transformers' Trainer or a subclass of it, and got {cls!r}. Pass the "
            "class itself, as in with_shardwise(Trainer)(model=model, args=args)."
        )
    from shardwise.integrations.transformers.trainer.hooks import Inner, Outer

    if issubclass(cls, Outer):
        raise InputError(f"{cls.__name__} comes from with_shardwise already. Give all options in one call.")
    options = Options(layout, precision, sync_batch_norm, compile, init_from, memory_limit, timeout)
    bases = (Outer, Inner) if issubclass(Inner, cls) else (Outer, cls, Inner)
    return cast(type[T], type(cls.__name__, bases, {"_shardwise_options": options, "__doc__": cls.__doc__}))
