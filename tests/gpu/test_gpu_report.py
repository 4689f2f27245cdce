"""`make gpu-report`, run small from end to end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs real or simulated GPUs")


def run_report(folder, gpus, *options):
    """The exit status and the page."""
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1"
    variables = {"SIM_GPUS": str(gpus), "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:gpus])}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BENCHMARKS)]))
    command = [sys.executable, "-m", "gpu_report", "--small", "--output", folder / "page.md", *options]
    status = subprocess.run(command, env=os.environ | variables).returncode
    return status, (folder / "page.md").read_text()


def test_on_two_gpus_every_part_finishes(tmp_path):
    status, page = run_report(tmp_path, 2)
    assert (status, "did not finish" in page) == (0, False), page
    assert page.startswith(f"# shardwise on 2 x {torch.cuda.get_device_name()}")
    assert ("are simulated" in page) == ("Simulated" in torch.cuda.get_device_name())
    assert all(text in page for text in ("Parity holds", "`tp=2`", "over DDP", "Llama 1B", "ResNet-50"))


def test_on_one_gpu_two_ranks_share_it(tmp_path):
    status, page = run_report(tmp_path, 1, "--only", "parity", "prediction")
    assert (status, "did not finish" in page) == (0, False), page
    assert ("simulated NCCL" in page) == ("Simulated" in torch.cuda.get_device_name())
    assert "succeeded between two ranks that share the one GPU" in page
    assert all(text in page for text in ("on 1 x", "Parity holds", "`fsdp=2`", "ViT-B/16"))


def test_without_time_parity_is_undecided_and_the_page_says_why(tmp_path):
    status, page = run_report(tmp_path, 1, "--seconds", "0.1")
    assert status == 1
    assert all(text in page for text in ("Parity is undecided", "Nothing ran on two ranks", "out of time"))
