"""transformers' weight files: old names, fused tensors, heads for other tasks, and the configuration."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# Buffers that old releases stored, and that from_pretrained passes over for every model.
_RETIRED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class LazyTensor(Protocol):
    """A tensor in a file, which is not read until `read` is called."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self) -> Tensor: ...


@dataclass(frozen=True)
class _Conversion:
    """Stored tensors that transformers turns into others, such as experts that it stacks into one."""

    converter: Any
    first_target: str
    parts: list[tuple[str, str, LazyTensor]]
    """Each with its name and the converter's pattern that it matched."""
    model: Any

    def run(self, *, values: bool) -> dict[str, Tensor]:
        """The converted tensors by name. Without `values` nothing is read, and they are meta tensors."""
        converter = deepcopy(self.converter)
        for name, pattern, stored in self.parts:
            tensor = stored.read() if values else torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            converter.add_tensor(self.first_target, name, pattern, tensor)
        made = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


@dataclass(frozen=True)
class _ConvertedTensor:
    """A `LazyTensor` that is one result of a conversion."""

    conversion: _Conversion
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> Tensor:
        return self.conversion.run(values=True)[self.name]


def is_transformers_model(model: object) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def rename_stored(
    model: Any, stored: Mapping[str, LazyTensor], wanted: dict[str, Tensor]
) -> dict[str, LazyTensor]:
    """`stored` under the names in `wanted`, renamed and converted as `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix = model.base_model_prefix
    renamed: dict[str, LazyTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for name in sorted(stored, key=dot_natural_key):  # Expert 10 comes after expert 9.
        target, pattern = rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted:
            target, pattern = rename_source_key(name, [], [], prefix, wanted)
        if pattern is None:
            renamed[target] = stored[name]
        else:
            conversion = conversions.setdefault(
                target, _Conversion(converter=by_pattern[pattern], first_target=target, parts=[], model=model)
            )
            conversion.parts.append((name, pattern, stored[name]))
    for conversion in conversions.values():
        for name, meta in conversion.run(values=False).items():
            renamed[name] = _ConvertedTensor(conversion, name=name, shape=tuple(meta.shape), dtype=meta.dtype)
    return renamed


class AllowedDifferences(NamedTuple):
    """The names by which a file may differ from a model, as `from_pretrained` allows."""

    retired: list[str]
    """In the file, and of no use to any model now."""
    unused_head: list[str]
    """In the file, as part of a head that this model lacks."""
    new_head: list[str]
    """Missing from the file, which was saved for another task."""


def allowed_differences(
    model: Any, path: Path, *, missing: list[str], extra: list[str]
) -> AllowedDifferences:
    """Sorts out the model's names that the files at `path` lack, and their names that the model lacks."""
    saved_from = _saved_architectures(path)
    is_other_task = bool(saved_from) and type(model).__name__ not in saved_from
    is_unused = _is_head if is_other_task else _is_unused_head
    retired = [name for name in extra if _is_retired(model, name)]
    return AllowedDifferences(
        retired=retired,
        unused_head=[name for name in extra if name not in retired and is_unused(model, name)],
        new_head=[name for name in missing if is_other_task and _is_head(model, name)],
    )


def save_config(model: Any, folder: Path) -> None:
    """Writes the configuration files that `from_pretrained` needs beside the weights."""
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


def _saved_architectures(path: Path) -> list[str]:
    """The transformers classes that the weights were saved from, if a configuration beside them says."""
    try:
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        return list(config["architectures"])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _is_retired(model: Any, name: str) -> bool:
    """Whether the model's class says that a stored tensor of this name has no use any more."""
    own = (
        getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in (model, model.base_model)
    )
    return any(re.search(pattern, name) for patterns in (_RETIRED, *own) for pattern in patterns or ())


def _is_head(model: Any, name: str) -> bool:
    """Whether a tensor belongs to one task, and not to the base model that all tasks share."""
    parts = name.removeprefix(f"{model.base_model_prefix}.").split(".")
    if parts[0] == "pooler":
        return True
    return not name.startswith(f"{model.base_model_prefix}.") and not hasattr(model.base_model, parts[0])


def _is_unused_head(model: Any, name: str) -> bool:
    """Whether the model has a place for this part of a head, and leaves it empty, as BERT's do."""
    path = name.removeprefix(f"{model.base_model_prefix}.").split(".")[:-1]
    if not path or not _is_head(model, name):
        return False
    owner = reduce(lambda module, child: getattr(module, child, None), path, model)
    return owner is None and (hasattr(model, path[0]) or hasattr(model.base_model, path[0]))
