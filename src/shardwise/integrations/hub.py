"""Finding a model's configuration or weights: at a local path, or else on the Hugging Face hub."""

import os
import re
from pathlib import Path

from shardwise.errors import CheckpointError, InputError
from shardwise.integrations import diffusers

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHT_PATTERNS = ["config.json", "model.safetensors*", "model-*.safetensors", *diffusers.WEIGHT_PATTERNS]


def locate_config(name_or_folder: str) -> Path:
    """The config.json of an `hf:` target. That of a hub name is downloaded, unless it is in the cache."""
    from huggingface_hub import hf_hub_download

    path = Path(name_or_folder).expanduser()
    if not name_or_folder:
        raise InputError("hf: names no model. Give a name or a folder, as in hf:distilbert/distilgpt2.")
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if name_or_folder.startswith((".", "/", "~")):
        raise InputError(f"There is no folder {name_or_folder}. Name one that holds a config.json.")
    try:
        return Path(hf_hub_download(name_or_folder, "config.json"))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name_or_folder} is not a folder here, and Hugging Face gave no config.json for it "
            f"({type(error).__name__}: {reason}). Check the name and the connection. For a gated or private "
            "model, run `hf auth login` first."
        ) from error


def locate_weights(init_from: str | os.PathLike[str]) -> Path:
    """The file or folder of `init_from`. A hub name is downloaded, unless it is in the cache."""
    path = Path(init_from).expanduser()
    if path.exists():
        return path
    if not isinstance(init_from, str) or not _HUB_NAME.fullmatch(init_from) or path.suffix == ".safetensors":
        raise CheckpointError(
            f"init_from={str(init_from)!r} does not exist. Give a safetensors file or folder, or a "
            "Hugging Face name."
        )
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(init_from, allow_patterns=_WEIGHT_PATTERNS))
    except Exception as error:
        raise CheckpointError(
            f"init_from={init_from!r} is no file or folder, and could not be fetched from Hugging Face "
            f"({type(error).__name__}: {error}). Check the name, and that huggingface_hub is installed."
        ) from error
