"""Counts what a small Llama's step costs under fsdp=2, beside stock FSDP2, and prints Markdown.

Start it as `tests/simulated_gpu/run PYTHON benchmarks/gpu_costs.py`; docs/gpus.md gives the method.
It exits with 1 if bf16-master takes more bytes of any kind than FSDP2, or more than one wait more.
"""

import argparse
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from peers_report import table
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise

try:
    import simgpu
except ModuleNotFoundError:
    sys.exit(f"The counts need simulated GPUs. Run: tests/simulated_gpu/run {sys.executable} {sys.argv[0]}")

DEVICES = 2
VOCABULARY = 1024
CLIP_NORM = 1.0
WARM_UP_STEPS = 2
"""The first makes the optimizer's state, and the second is the first to prefetch by a known order."""
LOSS_TOLERANCE = 2e-3
PEER = "FSDP2"
JUDGED_PRECISION = "bf16-master"

Step = Callable[[Tensor], float | Tensor]
"""Trains on a global batch, and gives this rank's loss or the whole batch's."""


class Costs(NamedTuple):
    """One rank's, in one step."""

    counts: simgpu.Counts
    peak_bytes: int
    loss: float
    layout: str

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "Wire": self.counts.wire_bytes.total(),
            "Peak": self.peak_bytes,
            "Kernels": self.counts.kernel_bytes.total(),
        }


def llama(width: int, layers: int) -> nn.Module:
    """Llama 3's proportions: an MLP of 3.5 widths, and a key/value head to four query heads."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


@contextmanager
def ours(model: nn.Module, batch: Tensor, *, layout: str, precision: str) -> Iterator[tuple[Step, str]]:
    options = {"layout": layout, "precision": precision, "clip_norm": CLIP_NORM}
    trainer = shardwise.Trainer(model, adamw(model), loss_of, batch, **options)
    yield lambda batch: trainer.step(batch).loss, str(trainer.plan.layout)
    trainer.close(restore=False)


@contextmanager
def fsdp2(model: nn.Module, batch: Tensor, *, microbatches: int) -> Iterator[tuple[Step, str]]:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh("cuda", (DEVICES,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model)

    def step(batch: Tensor) -> Tensor:
        losses = []
        for rows in batch.chunk(DEVICES)[dist.get_rank()].chunk(microbatches):
            loss = loss_of(model, rows.to("cuda", non_blocking=True)) / microbatches
            loss.backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum()

    yield step, "each block, and the root"


def count_step(contender: Callable, model: nn.Module, batch: Tensor) -> Costs:
    gc.collect()
    others_bytes = simgpu.used_bytes()
    with contender(model, batch) as (step, layout):
        for _ in range(WARM_UP_STEPS):
            step(batch)
        gc.collect()
        simgpu.reset_peak()
        with simgpu.count() as counts:
            loss = step(batch)
        peak_bytes = simgpu.peak_bytes() - others_bytes
    mean_loss = torch.tensor(float(loss), device="cuda")
    dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
    return Costs(counts, peak_bytes, float(mean_loss), layout)


def measure(options: argparse.Namespace) -> dict[int, dict[str, Costs]]:
    """By number of microbatches, and then by contender."""
    shardwise.barrier()  # Joins the ranks, so that FSDP2 finds a process group.
    found = {}
    for microbatches in options.microbatches:
        torch.manual_seed(0)
        batch = torch.randint(VOCABULARY, (DEVICES * microbatches, options.tokens)).pin_memory()
        layout = f"{options.layout},microbatches={microbatches}"
        contenders = {PEER: partial(fsdp2, microbatches=microbatches)}
        contenders |= {each: partial(ours, layout=layout, precision=each) for each in options.precision}
        found[microbatches] = {
            name: count_step(contender, llama(options.width, options.layers), batch)
            for name, contender in contenders.items()
        }
    return found


def summary(found: dict[int, dict[str, Costs]]) -> str:
    rows = []
    for microbatches, by_name in found.items():
        peer = by_name[PEER].sizes
        for name, costs in by_name.items():
            sizes = [f"{size / 2**20:.2f} ({size / peer[kind]:.3f}x)" for kind, size in costs.sizes.items()]
            waits = str(costs.counts.waits.total())
            rows.append([str(microbatches), name, costs.layout, *sizes, waits, f"{costs.loss:.4f}"])
    return table(["Microbatches", "Run", "Layout", *(f"{kind}, MiB" for kind in peer), "Waits", "Loss"], rows)


def breakdown(by_name: dict[str, Costs], top: int) -> Iterator[str]:
    """Tables of where the bytes and the waits come from. Those that differ most between runs come first."""

    def side_by_side(title: str, counter_of: Callable[[simgpu.Counts], Counter], unit: int) -> str:
        counters = [counter_of(costs.counts) for costs in by_name.values()]
        values = {key: [each[key] for each in counters] for counter in counters for key in counter}
        keys = sorted(values, key=lambda key: (min(values[key]) - max(values[key]), -max(values[key])))[:top]
        rows = [
            [key if isinstance(key, str) else " at ".join(key), *(f"{x / unit:.5g}" for x in values[key])]
            for key in keys
        ]
        return table([title, *by_name], rows)

    yield side_by_side("Wire, KiB", lambda counts: counts.wire_bytes, 2**10)
    yield side_by_side("Kernels by operator, MiB", lambda counts: counts.kernel_bytes, 2**20)
    yield side_by_side("Kernels by line, MiB", lambda counts: counts.kernel_bytes_by_line, 2**20)
    yield side_by_side("Waits", lambda counts: counts.waits, 1)


def failures(by_name: dict[str, Costs]) -> Iterator[str]:
    peer = by_name[PEER]
    for name, costs in by_name.items():
        if not abs(costs.loss - peer.loss) <= LOSS_TOLERANCE * peer.loss:
            yield f"{name} does not train as {PEER} does: its loss is {costs.loss}, against {peer.loss}"
    if (judged := by_name.get(JUDGED_PRECISION)) is None:
        return
    for kind, size in judged.sizes.items():
        if size > peer.sizes[kind]:
            yield f"{JUDGED_PRECISION} takes {size - peer.sizes[kind]} bytes more than {PEER} ({kind})"
    if (more_waits := judged.counts.waits.total() - peer.counts.waits.total()) > 1:
        yield f"{JUDGED_PRECISION} waits for the device {more_waits} times more than {PEER}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    precisions = ["bf16", JUDGED_PRECISION]
    parser.add_argument("--precision", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--microbatches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--layout", default="fsdp=2,recompute=0,reshard=1", help="without microbatches")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128, help="in a microbatch")
    parser.add_argument(
        "--breakdown", nargs="?", type=int, const=25, metavar="ROWS", help="by operator and source line"
    )
    options = parser.parse_args()
    found = shardwise.spawn(measure, options, devices=DEVICES)
    print(summary(found))
    if options.breakdown:
        for microbatches, by_name in found.items():
            print(f"\n## microbatches={microbatches}", *breakdown(by_name, options.breakdown), sep="\n\n")
    failed = [f"microbatches={count}: {each}." for count, runs in found.items() for each in failures(runs)]
    print(*failed, sep="\n", end="\n" if failed else "", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
