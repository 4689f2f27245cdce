"""The GPU report's models, from their published sizes, with random weights, random data and no dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]

_FULL_BATCH_BYTES = 64 * 2**30
"""A GPU with less memory gets half of the rows for each halving."""
_ADAMW_BYTES_PER_PARAMETER = 16
_TINY_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@dataclass(frozen=True)
class Job:
    model_class: type[nn.Module]
    config: Any
    make_batch: Callable[[int, torch.Generator], Batch]
    row: str
    """What one row of a batch is, in words."""
    full_rows: int

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        with device:  # A billion weights take the host many seconds to draw.
            return self.model_class(self.config).train()

    def batch(self, rows: int, seed: int = 0) -> Batch:
        """On the host, as a loader gives it."""
        return self.make_batch(rows, torch.Generator().manual_seed(seed))

    def rows_for(self, memory_bytes: int) -> int:
        """For each GPU."""
        halvings = ((_FULL_BATCH_BYTES - 1) // memory_bytes).bit_length()
        return max(2, self.full_rows >> halvings)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def optimizer_for(model: nn.Module, memory_bytes: int) -> torch.optim.Optimizer:
    """AdamW, unless its state would leave too little room for a step."""
    state_bytes = _ADAMW_BYTES_PER_PARAMETER * sum(weight.numel() for weight in model.parameters())
    kind = torch.optim.AdamW if state_bytes < 0.6 * memory_bytes else torch.optim.SGD
    return kind(model.parameters(), lr=1e-5, fused=True)


def llama(small: bool) -> Job:
    """Llama 3.2 1B."""
    if small:
        return tiny_llama(32)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    return _llama(sizes | {"num_attention_heads": 32, "num_key_value_heads": 8}, tokens=1024, full_rows=8)


def tiny_llama(width: int) -> Job:
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "vocab_size": 2 * width,
    }
    return _llama(
        sizes | {"num_attention_heads": 4, "num_key_value_heads": 2}, tokens=width // 2, full_rows=2
    )


def bert(small: bool) -> Job:
    sizes = _TINY_ENCODER | {"vocab_size": 64} if small else {}
    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    tokens = 16 if small else 256

    def batch(rows: int, generator: torch.Generator) -> Batch:
        return {
            "input_ids": torch.randint(1, config.vocab_size, (rows, tokens), generator=generator),
            "labels": torch.randint(2, (rows,), generator=generator),
        }

    return Job(
        transformers.BertForSequenceClassification, config, batch, f"{tokens} tokens", 2 if small else 128
    )


def vit(small: bool) -> Job:
    sizes = _TINY_ENCODER | {"image_size": 32} if small else {}
    return _images(
        transformers.ViTForImageClassification, transformers.ViTConfig(num_labels=1000, **sizes), small
    )


def resnet(small: bool) -> Job:
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if small else {}
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    return _images(transformers.ResNetForImageClassification, config, small)


JOBS = {"Llama 1B": llama, "BERT base": bert, "ViT-B/16": vit, "ResNet-50": resnet}


def _llama(sizes: dict[str, int], tokens: int, full_rows: int) -> Job:
    config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes)

    def batch(rows: int, generator: torch.Generator) -> Batch:
        ids = torch.randint(config.vocab_size, (rows, tokens), generator=generator)
        return {"input_ids": ids, "labels": ids.clone()}

    return Job(transformers.LlamaForCausalLM, config, batch, f"{tokens} tokens", full_rows)


def _images(model_class: type[nn.Module], config: Any, small: bool) -> Job:
    side = 32 if small else 224

    def batch(rows: int, generator: torch.Generator) -> Batch:
        return {
            "pixel_values": torch.randn(rows, 3, side, side, generator=generator),
            "labels": torch.randint(config.num_labels, (rows,), generator=generator),
        }

    return Job(model_class, config, batch, f"{side}x{side} pixels", 2 if small else 128)
