"""Checking that the installed libraries still have the private hooks that `with_shardwise` relies on."""

import inspect
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from shardwise.errors import InputError

WORKING = {"transformers": "5.27", "accelerate": "1.16", "trl": "1.21", "sentence-transformers": "6.3"}

_HOOKS = {
    "_clip_grad_norm": "model",
    "_finalize_training": "",
    "_get_grad_norm": "model grad_norm",
    "_get_num_items_in_batch": "batch_samples device",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_move_model_to_device": "model device",
    "_prepare_inputs": "inputs",
    "_save": "output_dir",
    "_save_checkpoint": "",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "compute_loss": "model inputs return_outputs num_items_in_batch",
    "create_accelerator_and_postprocess": "",
    "evaluation_loop": "dataloader",
    "get_batch_samples": "",
    "prediction_step": "model inputs prediction_loss_only ignore_keys",
    "store_flos": "",
    "training_step": "model inputs num_items_in_batch",
}
"""The Trainer's methods, with the first parameters that each must have."""
_ACCELERATOR_HOOKS = ("_prepare_one", "gather_for_metrics", "optimizer_step_was_skipped", "prepare_model")


def checked_trainer_class() -> Any:
    """transformers' `Trainer`. Raises if it is missing, or if a hook has moved."""
    try:
        from accelerate import Accelerator
        from transformers import Trainer
    except ImportError as error:
        raise InputError(
            "with_shardwise needs transformers and accelerate. Run `pip install 'shardwise[hf-trainer]'`."
        ) from error
    for why in _changes(Trainer):
        raise moved("transformers", why)
    for name in (name for name in _ACCELERATOR_HOOKS if not hasattr(Accelerator, name)):
        raise moved("accelerate", f"Accelerator has no {name}")
    return Trainer


def moved(library: str, why: str) -> InputError:
    working = ", ".join(f"{name} {version}" for name, version in WORKING.items())
    return InputError(
        f"with_shardwise cannot run on {library} {metadata.version(library)}, because {why}. It works with "
        f"{working}. Run `pip install '{library}=={WORKING[library]}.*'`, or upgrade shardwise."
    )


def _changes(trainer: Any) -> Iterator[str]:
    methods = [inspect.unwrap(each) for each in vars(trainer).values() if inspect.isfunction(each)]
    called = {name for method in methods for name in method.__code__.co_names}
    for name, parameters in _HOOKS.items():
        wanted = parameters.split()
        if not hasattr(trainer, name):
            yield f"Trainer has no {name}"
        elif list(inspect.signature(getattr(trainer, name)).parameters)[1 : 1 + len(wanted)] != wanted:
            yield f"Trainer.{name} takes other arguments"
        elif name not in called:
            yield f"Trainer no longer calls {name}"
    if not hasattr(trainer, "loss_is_scaled_for_ga"):
        yield "Trainer has no loss_is_scaled_for_ga"
