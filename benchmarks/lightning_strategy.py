"""Races `ShardwiseStrategy` against Lightning's own DDP strategy, and prints Markdown.

Run it on a quiet machine. It exits with 1 if the losses differ.
"""

import argparse
import logging
import sys
import time
import warnings
from itertools import count, cycle, islice, pairwise
from math import isclose
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from links import DEVICES, LINKS, answer, run_over

RACES = {"loopback": ["cnn", "transformer"], "1gbit": ["transformer"]}
WARM_UP_STEPS = 2
TIMED_STEPS = 4
FEWEST_REPEATS = 3


def fit(strategy, workload_name: str) -> dict:
    """One call of `fit`, with the time from each step's end to the next's on the slowest rank."""
    import lightning
    import torch
    from workloads import WORKLOADS

    from shardwise.distributed.world import world

    workload, ends, losses = WORKLOADS[workload_name](), [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = workload.model

        def training_step(self, batch, _):
            self.log("loss", loss := workload.loss(self.model, batch))
            return loss

        def on_train_batch_end(self, outputs, *_):
            losses.append(outputs["loss"].item())
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

        def configure_optimizers(self):
            return workload.optimizer(self.parameters())

    steps, rows = WARM_UP_STEPS + TIMED_STEPS, len(workload.batches[0][0])
    data = [row for batch in islice(cycle(workload.batches), steps) for row in zip(*batch, strict=True)]
    # DDP would shuffle a loader that has the default sampler. This one gives both the same global batches.
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    loader = torch.utils.data.DataLoader(data, rows // DEVICES, sampler=sampler)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    lightning.Trainer(strategy=strategy, devices=DEVICES, max_epochs=1, **quiet).fit(Module(), loader)
    seconds = [end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 :])]
    return {
        "step_seconds": list(map(max, *world().all_gather_object("times", seconds))),
        "losses": list(map(mean, zip(*world().all_gather_object("losses", losses), strict=True))),
    }


def race(workload: str, seconds: float) -> dict:
    """The contenders take turns, and no repeat starts that would end after `seconds`."""
    from shardwise.distributed.world import world
    from shardwise.integrations.lightning import ShardwiseStrategy
    from shardwise.tools.paired_rounds import balanced_orders, median_seconds, paired_ratio

    runs, layout, start = {"ddp": [], "auto": []}, "auto", time.perf_counter()
    for repeats, order in zip(count(1), balanced_orders(list(runs))):
        strategies = {"ddp": "ddp", "auto": ShardwiseStrategy(layout)}
        for name in order:
            runs[name].append(fit(strategies[name], workload))
        layout = strategies["auto"].plans[""]  # Planning again might choose another.
        elapsed = max(world().all_gather_object("clock", time.perf_counter() - start))
        if repeats >= FEWEST_REPEATS and elapsed * (1 + 1 / repeats) > seconds:
            break
    ddp, auto = ([run["step_seconds"] for run in runs[name]] for name in ("ddp", "auto"))
    losses = zip(runs["ddp"][0]["losses"], runs["auto"][0]["losses"], strict=True)
    return {
        "ddp_seconds": median_seconds(ddp),
        "auto_seconds": median_seconds(auto),
        "layout": str(layout.layout),
        "speed_up": paired_ratio(ddp, auto).text(),
        "has_same_losses": all(isclose(*pair, rel_tol=1e-3) for pair in losses),
    }


def race_all(workloads: list[str], seconds: float) -> dict:
    """On each rank."""
    from lightning.fabric.utilities.warnings import PossibleUserWarning

    from shardwise.distributed.world import world

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)
    world()  # Both contenders then use this process group.
    return {name: race(name, seconds) for name in workloads}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=("transformer", "cnn", "mlp"))
    parser.add_argument("--link", nargs="+", choices=LINKS, default=list(RACES))
    parser.add_argument("--seconds", type=float, default=45, help="the budget of each race. Default: 45")
    options, results = parser.parse_args(), {}
    with TemporaryDirectory() as cache:
        for link in options.link:
            workloads = options.workload or RACES.get(link, ["transformer"])
            found = run_over(
                link, Path(__file__), {"workloads": workloads, "seconds": options.seconds}, cache
            )
            results |= {f"{name}, {link}": result for name, result in found.items()}
    print("| | Lightning's DDP | ShardwiseStrategy | Layout | Speed-up | Same losses |")
    print("|---|---|---|---|---|---|")
    for name, result in results.items():
        times = " | ".join(f"{result[key] * 1000:.0f} ms" for key in ("ddp_seconds", "auto_seconds"))
        same = "yes" if result["has_same_losses"] else "**no**"
        print(f"| {name} | {times} | `{result['layout']}` | {result['speed_up']} | {same} |")
    return 0 if all(result["has_same_losses"] for result in results.values()) else 1


if __name__ == "__main__":
    # `run_over` starts this file again on each rank, with its request as JSON.
    is_rank = any(argument.startswith("{") for argument in sys.argv[1:2])
    raise SystemExit(answer(race_all) if is_rank else main())
