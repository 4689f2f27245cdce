"""Which collate functions and losses let a batch be split by its examples."""

import pytest
import torch
from torch import nn

from shardwise.analysis.analyse import analyse
from shardwise.data.uncollated import Uncollated
from shardwise.model.workload import Workload
from tests.collators import (
    KINDS,
    Model,
    examples,
    mean_over_padding,
    packed,
    padded,
    token_loss,
    unmasked_loss,
)
from tests.parity import sgd


def why_whole(collate, loss, model=None, rows=None):
    model, example = model or Model(), Uncollated(rows or examples(7), collate)
    workload = Workload.of(model, sgd(model), loss, example, device=torch.device("cpu"))
    rows = analyse(workload, values=True).batches.rows
    return None if rows.adds_up else rows.mixing.why


@pytest.mark.parametrize("name", KINDS)
def test_examples_are_split_unless_they_meet_in_the_collator_or_the_loss(name):
    collate, loss, expected = KINDS[name]
    found = why_whole(collate, loss)
    assert expected in found if expected else found is None


def test_a_term_with_no_weight_yet_may_not_depend_on_padding():
    def loss(model, batch):
        return token_loss(model, batch) + 0.0 * mean_over_padding(model, batch)

    assert "amount of padding" in why_whole(padded, loss)


@pytest.mark.parametrize("collate", [padded, packed])
def test_a_head_that_starts_at_zero_hides_no_attention_to_padding_or_other_examples(collate):
    model = Model()
    nn.init.zeros_(model.head.weight)
    assert "the loss depends on" in why_whole(collate, unmasked_loss, model)
    assert not model.head.weight.any()


def test_a_shortest_example_without_targets_hides_no_attention_to_padding():
    def collate(rows):
        batch = padded(rows)
        batch["labels"][:, :3] = -100
        return batch

    assert "amount of padding" in why_whole(collate, unmasked_loss, rows=examples(16))


def test_a_field_that_is_made_from_several_examples_matters_only_if_the_loss_reads_it():
    def loss(model, batch):
        return token_loss(model, batch) * batch["ends"][-1]

    assert "batch/ends" in why_whole(packed, loss)


def test_a_collator_that_sorts_its_examples_keeps_the_batch_whole():
    def collate(rows):
        return padded(sorted(rows, key=lambda row: len(row["tokens"])))

    assert "reorders" in why_whole(collate, token_loss)


def llama(attention="sdpa"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=16, attn_implementation=attention, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("has_positions", [True, False])
def test_transformers_padding_free_batches_are_split_if_positions_keep_examples_apart(
    attention, has_positions
):
    model, rows = llama(attention), [{"input_ids": row["tokens"]} for row in examples(7)]
    collate = pytest.importorskip("transformers").DataCollatorWithFlattening(
        return_position_ids=has_positions, return_flash_attn_kwargs=True
    )
    found = why_whole(collate, lambda model, batch: model(**batch).loss, model, rows)
    assert found is None if has_positions else "packed together" in found


@pytest.mark.parametrize("seed", [None, 1])
def test_transformers_masked_language_batches_are_split(seed):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = {"[PAD]": 0, "[MASK]": 16} | {str(token): token for token in range(1, 16)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=17, **sizes))
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, seed=seed)
    rows = [{"input_ids": row["tokens"]} for row in examples(7)]
    assert why_whole(collate, lambda model, batch: model(**batch).loss, model, rows) is None


def test_trls_preference_pairs_are_split():
    collate = pytest.importorskip("trl.trainer.dpo_trainer").DataCollatorForPreference(pad_token_id=0)
    rows = [
        {"prompt_ids": [1, 2], "chosen_ids": x["tokens"], "rejected_ids": x["other"]} for x in examples(7)
    ]

    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        scores = logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
        chosen, rejected = (scores * batch["completion_mask"][:, 1:]).sum(1).chunk(2)
        return -nn.functional.logsigmoid(chosen - rejected).mean()

    assert why_whole(collate, loss, llama(), rows) is None
