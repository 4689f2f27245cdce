"""From an empty model, through a Trainer, to an export."""

import pytest
import torch
from safetensors.torch import save_file

import shardwise
from shardwise.errors import CheckpointError
from tests.architectures import ARCHITECTURES
from tests.checkpoint.whole import assert_identical, read_all, tensors_once, with_lora

LAYOUTS = ["single", "dp=2,zero=1", "fsdp=2", "tp=2", "pp=2"]


def empty_trainer(name, layout, wrap=lambda model: model, **settings):
    with shardwise.empty_weights():
        case = ARCHITECTURES[name]()
        model = wrap(case.model)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    return shardwise.Trainer(model, optimizer, case.loss, case.batch(4, 0), layout=layout, **settings), case


def plain_step(case):
    case.loss(case.model, case.batch(4, 1)).backward()
    torch.optim.SGD(case.model.parameters(), 0.1).step()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("name", "layout"),
    [*(("GPT-2", layout) for layout in LAYOUTS), ("T5", "pp=2"), ("Mixtral", "fsdp=2"), ("ResNet", "auto")],
)
def test_sharded_files_go_in_and_from_pretrained_loads_what_comes_out(name, layout, ranks, tmp_path):
    def run():
        trainer, case = empty_trainer(name, layout, init_from=tmp_path / "in")
        start = trainer.state_dict()
        trainer.step(case.batch(4, 1))
        trainer.export(tmp_path / "out")
        return start

    plain = ARCHITECTURES[name]()
    for buffer in (each for key, each in plain.model.named_buffers() if "running" in key):
        buffer.uniform_(0.5, 1.5)
    plain.model.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    assert_identical(ranks(2, run), [dict(plain.model.state_dict())] * 2)
    plain_step(plain)
    # Equal names, each tensor once, mean equal ties.
    loaded = type(plain.model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(tensors_once(loaded), tensors_once(plain.model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["Llama", "Hand-written GPT"])
def test_without_files_the_start_is_the_same_under_every_layout(name, ranks):
    def start(layout):
        return empty_trainer(name, layout, seed=7)[0].state_dict()

    first, *others = (ranks(2, start, layout)[1] for layout in LAYOUTS)
    assert_identical(others, [first] * len(others))
    with shardwise.empty_weights():
        model = ARCHITECTURES[name]().model
    expected = read_all(model, seed=7)
    assert_identical({key: first[key] for key in expected}, expected)


def test_a_wrappers_prefix_and_a_ties_other_name_load(ranks, tmp_path):
    model, file = ARCHITECTURES["Hand-written GPT"]().model, tmp_path / "weights.safetensors"
    weights = tensors_once(model).items()
    save_file({f"module._orig_mod.{key.replace('tokens.', 'head.')}": each for key, each in weights}, file)
    found = ranks(2, lambda: empty_trainer("Hand-written GPT", "pp=2", init_from=file)[0].state_dict())
    assert_identical(found[0], dict(model.state_dict()))


def test_every_rank_names_missing_extra_and_misshapen_tensors_before_training(ranks, tmp_path):
    def run():
        with pytest.raises(CheckpointError, match=r"norm\.bias.*stray\.weight.*norm\.weight \(\[3\] stored"):
            empty_trainer("Hand-written GPT", "fsdp=2", init_from=tmp_path)

    weights = tensors_once(ARCHITECTURES["Hand-written GPT"]().model)
    del weights["norm.bias"]
    wrong = {"stray.weight": torch.ones(1), "norm.weight": torch.ones(3)}
    save_file(weights | wrong, tmp_path / "model.safetensors")
    ranks(2, run)


def test_lora_on_an_empty_model_gives_an_adapter_that_peft_loads(ranks, tmp_path):
    from peft import PeftModel

    def run():
        trainer, case = empty_trainer("Llama", "fsdp=2", with_lora, init_from=tmp_path / "base")
        first_loss = trainer.step(case.batch(4, 1)).loss
        trainer.export(tmp_path / "out")
        return first_loss, trainer.state_dict()

    plain = ARCHITECTURES["Llama"]()
    plain.model.save_pretrained(tmp_path / "base")
    first_loss, weights = ranks(2, run)[0]
    assert first_loss == pytest.approx(plain.loss(plain.model, plain.batch(4, 1)).item(), rel=1e-5)
    assert all(each.any() for key, each in weights.items() if "lora_" in key)
    assert_identical(dict(PeftModel.from_pretrained(plain.model, tmp_path / "out").state_dict()), weights)
