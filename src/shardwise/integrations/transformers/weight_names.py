"""Reading published weights as transformers would: old names, fused tensors, and heads for other tasks."""

import re
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.safetensors_file import StoredTensor

# Buffers that old releases stored, and that from_pretrained passes over for every model.
_RETIRED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


@dataclass(frozen=True)
class _Conversion:
    """Stored tensors that transformers turns into others, such as experts that it stacks into one."""

    converter: Any
    first_target: str
    parts: list[tuple[str, str, StoredTensor]]
    """Each with its name and the converter's pattern that it matched."""
    model: Any

    def run(self, *, values: bool) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for name, pattern, stored in self.parts:
            tensor = (
                stored.whole() if values else torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            )
            converter.add_tensor(self.first_target, name, pattern, tensor)
        made = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


@dataclass(frozen=True)
class ConvertedTensor:
    conversion: _Conversion
    name: str
    shape: tuple[int, ...]

    def whole(self) -> Tensor:
        return self.conversion.run(values=True)[self.name]


def is_transformers_model(model: object) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def rename_stored(
    model: Any, stored: dict[str, StoredTensor], wanted: dict[str, Tensor]
) -> dict[str, StoredTensor | ConvertedTensor]:
    """`stored` under the names that this release's model has."""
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
    renamed: dict[str, StoredTensor | ConvertedTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for name in sorted(stored, key=dot_natural_key):  # Expert 10 comes after expert 9.
        target, pattern = rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted:
            target, pattern = rename_source_key(name, [], [], prefix, wanted)
        if pattern is None:
            renamed[target] = stored[name]
        else:
            conversion = conversions.setdefault(target, _Conversion(by_pattern[pattern], target, [], model))
            conversion.parts.append((name, pattern, stored[name]))
    for conversion in conversions.values():
        for name, outline in conversion.run(values=False).items():
            renamed[name] = ConvertedTensor(conversion, name, tuple(outline.shape))
    return renamed


def is_retired(model: Any, name: str) -> bool:
    """Whether the model's class says that a stored tensor of this name has no use any more."""
    own = (
        getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in (model, model.base_model)
    )
    return any(re.search(pattern, name) for patterns in (_RETIRED, *own) for pattern in patterns or ())


def is_head(model: Any, name: str) -> bool:
    """Whether a tensor belongs to one task, and not to the base model that all tasks share."""
    parts = name.removeprefix(f"{model.base_model_prefix}.").split(".")
    if parts[0] == "pooler":
        return True
    return not name.startswith(f"{model.base_model_prefix}.") and not hasattr(model.base_model, parts[0])


def is_unused_head(model: Any, name: str) -> bool:
    """Whether the model has a place for this part of a head, and leaves it empty, as BERT's do."""
    path = name.removeprefix(f"{model.base_model_prefix}.").split(".")[:-1]
    if not path or not is_head(model, name):
        return False
    owner = reduce(lambda module, child: getattr(module, child, None), path, model)
    return owner is None and (hasattr(model, path[0]) or hasattr(model.base_model, path[0]))
