"""How diffusers stores a model. Its models are recognised without importing it."""

from pathlib import Path
from typing import Any

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
WEIGHT_PATTERNS = (f"{WEIGHTS_FILE}*", "diffusion_pytorch_model-*.safetensors")
"""The one file, or the index and the files that it names."""


def is_diffusers_model(model: object) -> bool:
    return any(base.__name__ == "ModelMixin" for base in type(model).__mro__)


def save_config(model: Any, folder: Path) -> None:
    model.save_config(folder)
