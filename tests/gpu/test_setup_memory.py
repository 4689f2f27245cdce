"""Set-up needs no more memory than the plan that it makes."""

import gc
import os

import pytest
import torch
from torch import nn

import shardwise
from shardwise.errors import NoFitError

simgpu = pytest.importorskip("simgpu")
transformers = pytest.importorskip("transformers")


def llama_trainer(layers, rows, length, words, **options):
    """Its key/value heads are grouped, which CUDA's fused attention takes only in 16 bits."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=words, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).train(), torch.randint(words, (rows, length))
    optimizer = torch.optim.AdamW(model.parameters())
    loss = lambda model, tokens: model(input_ids=tokens, labels=tokens).loss  # noqa: E731
    return shardwise.Trainer(model, optimizer, loss, tokens, precision="bf16", **options), tokens


def test_the_peak_of_set_up_is_below_the_plans(ranks):
    def peaks():
        before = simgpu.used_bytes()
        simgpu.reset_peak()
        with llama_trainer(4, 1, 512, 128)[0] as trainer:
            return simgpu.peak_bytes() - before, trainer.plan.tensor_bytes

    [(set_up_bytes, planned_bytes)] = ranks(1, peaks)
    assert set_up_bytes <= planned_bytes


@pytest.mark.parametrize(
    ("sizes", "layout"),
    [((2, 1, 512, 128), "auto"), ((1, 1, 256, 2048), "auto"), ((8, 4, 128, 128), "single,microbatches=4")],
    ids=["long rows", "large logits", "microbatches"],
)
def test_a_device_that_just_holds_the_plan_sets_up_and_trains(ranks, tmp_path, sizes, layout):
    def train():
        with llama_trainer(*sizes, layout=layout)[0] as trainer:
            planned_bytes = trainer.plan.peak_bytes
        del trainer
        gc.collect()
        os.environ["SHARDWISE_CACHE"] = str(tmp_path)
        with simgpu.memory_cap(simgpu.used_bytes() + int(1.02 * planned_bytes)):
            trainer, tokens = llama_trainer(*sizes, layout=layout)
            assert trainer.step(tokens).loss > trainer.step(tokens).loss
        trainer.close()

    ranks(1, train)


def test_a_batch_whose_check_does_not_fit_is_split_only_on_the_users_word(ranks):
    def start(**options):
        def loss(model, x):
            torch.empty(len(x), 2**20, device=x.device)  # 4 MiB a row.
            return model(x).square().mean()

        model, x = nn.Linear(4, 4), torch.randn(8, 4)
        with simgpu.memory_cap(simgpu.used_bytes() + 7 * 2**20):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            with shardwise.Trainer(model, optimizer, loss, x, **options) as trainer:
                assert not trainer.step(x).skipped

    def both():
        with pytest.raises(shardwise.ShardwiseError, match="no room to follow"):
            start(layout="single,microbatches=8")
        with pytest.warns(shardwise.errors.ShardwiseWarning, match="unchecked"):
            start(layout="single,microbatches=8", count="rows")

    ranks(1, both)


def test_a_row_that_does_not_fit_is_explained(ranks):
    def start():
        with simgpu.memory_cap(simgpu.used_bytes() + 2**18), pytest.raises(NoFitError, match="shorter rows"):
            llama_trainer(1, 1, 512, 128)

    ranks(1, start)
