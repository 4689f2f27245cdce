import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import save

from shardwise.tools.file_guard import FileGuard


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """The test runs in a user's folder, which must be as it was afterwards."""
    (tmp_path / "own" / "run").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "own")
    for name in ("model.pt", "model.safetensors", "log.txt", "array.npy", "run/last.pt"):
        Path(name).write_text("mine")
    before = contents(tmp_path / "own")
    with ExitStack() as undo:
        FileGuard(tmp_path / "scratch").install(undo)
        yield
    assert contents(tmp_path / "own") == before


@pytest.mark.usefixtures("guarded")
def test_a_script_reads_back_what_it_saves():
    state = {"x": torch.ones(2)}
    save(state, "model.pt")
    torch.save(state, f=Path("new.pt"))
    save_file(state, "model.safetensors")
    np.save("array.npy", np.ones(2))
    assert torch.load("model.pt")["x"].sum() == torch.load("new.pt")["x"].sum() == np.load("array.npy").sum()
    assert load_file("model.safetensors")["x"].sum() == 2
    with Path("log.txt").open("a") as log:
        log.write(" and more")
    assert Path("log.txt").read_text() == "mine and more"


@pytest.mark.usefixtures("guarded")
def test_checkpoints_are_written_atomically_and_rotated():
    Path("run/step-1").mkdir(parents=True)
    with tempfile.NamedTemporaryFile("w", dir="run/step-1", delete=False) as draft:
        draft.write("new")
    Path(draft.name).replace("run/last.pt")
    shutil.copy2("run/last.pt", "run/step-1/copy.pt")
    assert [each.read_text() for each in Path("run/step-1").iterdir()] == ["new"]
    Path("model.pt").rename("model.old")
    assert Path("model.old").read_text() == "mine"
    os.truncate("log.txt", 0)
    remove("array.npy")  # noqa: PTH107 (imported by name)
    shutil.rmtree("run")


@pytest.mark.usefixtures("guarded")
def test_other_processes_find_new_temporary_files():
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("raise SystemExit(7)")
        file.flush()
        assert os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-S", file.name]) == 7
