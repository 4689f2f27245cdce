"""What the GPU report runs on a given machine, in which order, and with which share of the time."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from itertools import cycle, product
from math import inf
from typing import Any

import torch

from gpu_report.dependencies import CannotStartError
from shardwise.spec.precision import POLICIES

LAYOUTS = {
    1: ["single,microbatches=1,recompute=0", "single,microbatches=2,recompute=1"],
    2: [
        *("dp=2,zero=0", "dp=2,zero=1", "fsdp=2", "fsdp=2,microbatches=2,recompute=1"),
        *("tp=2", "pp=2,microbatches=2"),
    ],
}
"""By the number of ranks."""
_PARITY_CASE_SECONDS = 60
_PREDICTION_SHARES = {"Llama 1B": 70, "BERT base": 35, "ViT-B/16": 35, "ResNet-50": 35}


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...]
    """Each one's name and memory."""
    is_simulated: bool
    software: str

    @property
    def ranks_share_a_gpu(self) -> bool:
        return len(self.gpus) == 1


@dataclass
class Task:
    """One call that the ranks make. It ends with a `result` or a `failure`, unless the report is stopped."""

    kind: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    failure: str | None = None


@dataclass
class Section:
    ranks: int
    share: float
    """Its weight when the time that is left is divided among the sections that are left."""
    tasks: list[Task]
    task_seconds: float = inf
    """The most for one task, so that one that hangs leaves time for the rest."""


def describe_machine() -> Machine:
    if not torch.cuda.is_available():
        raise CannotStartError(
            f"torch {torch.__version__} sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES. To try the "
            "report without one: make gpu-report PYTHON='tests/simulated_gpu/run python' OPTIONS=--small"
        )
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    toolkit = torch.version.cuda or torch.version.hip
    is_simulated = toolkit is None or "simulated" in gpus[0].name.lower()
    software = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    software += [] if is_simulated else [f"{'CUDA' if torch.version.cuda else 'ROCm'} {toolkit}"]
    software += [f"transformers {metadata.version('transformers')}"]
    names = tuple(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus)
    return Machine(names, is_simulated, ", ".join(software))


def sections_for(machine: Machine, *, small: bool, only: Sequence[str] | None = None) -> list[Section]:
    """Those of one rank come first, so that the ranks start twice, and trouble with NCCL costs them nothing.

    Ranks that share a GPU take turns on it, so nothing is timed on them.
    """
    precisions = cycle(POLICIES)

    def parity(ranks: int, share: float) -> Section:
        layouts = LAYOUTS[ranks]
        # A small run still meets every layout and every precision, but not every pair.
        pairs = [(next(precisions), each) for each in layouts] if small else product(POLICIES, layouts)
        tasks = [
            Task(
                "parity",
                f"{layout} in {precision}",
                {"layout": layout, "precision": precision, "small": small},
            )
            for precision, layout in pairs
        ]
        return Section(ranks, share, tasks, _PARITY_CASE_SECONDS)

    def race(ranks: int, name: str) -> Section:
        return Section(ranks, 45, [Task("race", name, {"small": small})])

    def predictions(ranks: int) -> list[Section]:
        return [
            Section(ranks, share, [Task("prediction", name, {"name": name, "small": small})])
            for name, share in _PREDICTION_SHARES.items()
        ]

    sections = [parity(1, 50), race(1, "`single` over a plain loop")]
    sections += predictions(1) if machine.ranks_share_a_gpu else []
    sections += [Section(2, 40, [Task("nccl", "an all-reduce between two ranks")]), parity(2, 120)]
    sections += [] if machine.ranks_share_a_gpu else [race(2, "`dp=2` over DDP"), *predictions(2)]
    chosen = [section for section in sections if not only or section.tasks[0].kind in (*only, "nccl")]
    needs_nccl = sum(section.ranks == 2 for section in chosen) > 1
    return [section for section in chosen if section.ranks == 1 or needs_nccl]
