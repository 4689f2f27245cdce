"""What goes with a model's weights, so that the library that it comes from can load them."""

import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from shardwise.checkpoint.names import first_names, plain_name, stored_tensors
from shardwise.checkpoint.weight_files import DIFFUSERS_FILE, MODEL_FILE
from shardwise.integrations import peft
from shardwise.integrations.transformers.weight_names import is_transformers_model


@dataclass(frozen=True)
class Packaging:
    """Plain data, which a checkpoint keeps so that it can be exported without the model."""

    weights_file: str
    names: dict[str, str]
    """For each name of a tensor, the first, under which it is stored."""
    configs: dict[str, str]
    """The text of each file."""
    adapter: dict[str, str]
    """For each name in peft's adapter file, the model's."""


def packaging_of(model: nn.Module) -> Packaging:
    tensors = stored_tensors(model)
    names = {plain_name(name): plain_name(first) for name, first in first_names(tensors).items()}
    is_diffusers = any(base.__name__ == "ModelMixin" for base in type(model).__mro__)
    adapter = peft.adapter_names(model, list(names)) if peft.is_peft_model(model) else {}
    with TemporaryDirectory() as folder:
        if adapter:
            _save_adapter_config(model, folder)
        elif is_diffusers:
            _save_diffusers_config(model, folder)
        elif is_transformers_model(model):
            _save_transformers_configs(model, folder)
        configs = {file.name: file.read_text(encoding="utf-8") for file in Path(folder).iterdir()}
    return Packaging(DIFFUSERS_FILE if is_diffusers else MODEL_FILE, names, configs, adapter)


def _save_adapter_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    config.save_pretrained(folder)


def _save_diffusers_config(model: Any, folder: str) -> None:
    model.save_config(folder)


def _save_transformers_configs(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.to_json_file(Path(folder) / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(Path(folder) / "generation_config.json")
