"""One script under each launcher."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.lightning_modules import Classifier, Run, assert_alike, outcome
from tests.loop.beside_plain import FSDP

SCRIPT = f"""
import sys, torch
from tests.integrations.lightning_modules import Classifier, Run, examples, outcome

def script(run, module):
    run.fit(module)
    trainer = run.trainer()
    trainer.test(module, run.loader(examples(11)), verbose=False)
    return trainer

if __name__ == "__main__":
    found = outcome(script, Classifier, Run({FSDP!r}, 2))
    torch.save(found, f"rank{{torch.distributed.get_rank()}}.pt")
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.corner
@pytest.mark.parametrize(
    "launcher",
    [[], ["-m", "shardwise", "run", "--devices", "2"], TORCHRUN],
    ids=["lightning", "shardwise", "torchrun"],
)
def test_a_script_with_two_trainers(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(Path(__file__).parents[2])])
    command = [sys.executable, *launcher, "train.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=280)
    exec(SCRIPT, names := {"__name__": "train"})
    expected = outcome(names["script"], Classifier, Run(None))
    assert_alike(torch.load(tmp_path / "rank0.pt", weights_only=False), expected)
