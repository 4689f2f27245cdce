"""benchmarks/gpu_costs.py, which holds a sharded step to FSDP2's bytes and waits."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_costs.py"


def test_bf16_master_costs_no_more_than_fsdp2():
    pytest.importorskip("simgpu")
    ran = subprocess.run(
        [sys.executable, SCRIPT, "--precision", "bf16-master"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "bf16-master" in ran.stdout
