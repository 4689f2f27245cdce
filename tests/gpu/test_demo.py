"""examples/demo.py on two GPUs, with a tiny model from a folder."""

import re

import pytest
import torch

from tests.examples.test_jobs import run_example, save_tiny_model


def run_demo(layout, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_SHOW_PLAN", "1")
        return run_example("demo.py", layout, *options)


@pytest.mark.parametrize("layout", ["auto", "fsdp=2"])
def test_the_demo_learns_in_bf16(ranks, tmp_path, layout):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs GPUs that have bf16")
    model = save_tiny_model(tmp_path / "llama", "llama", "ForCausalLM")
    (text := tmp_path / "text.txt").write_text("the test logger = 1 , a module header - 2 . " * 100)
    options = ["--model", model, "--text", text, "--steps", 10, "--seq-len", 16, "--out", tmp_path / "out"]
    out = ranks(2, run_demo, layout, *options)[0]
    assert re.search(r"8 rows a step, bf16\b", out), out
    assert layout == "auto" or layout in out
    before, after = map(float, re.search(r"held-out text: (\S+) before, (\S+) after", out).groups())
    assert after < before
    assert (tmp_path / "out" / "model.safetensors").exists()
