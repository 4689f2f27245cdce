"""Races `with_shardwise(Trainer)` against transformers' Trainer under its own DDP, and prints Markdown.

Run it on a quiet machine. It exits with 1 if the logged losses differ.
"""

import argparse
import sys
import time
from itertools import count, pairwise
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory

from links import DEVICES, LINKS, answer, run_over

WARM_UP_STEPS = 2
TIMED_STEPS = 5
FEWEST_REPEATS = 3


def train(contender: str, workload_name: str, layout) -> dict:
    """One call of `train`, with the time from each step's end to the next's on the slowest rank."""
    import torch
    import transformers
    from workloads import WORKLOADS

    from shardwise.distributed.world import world
    from shardwise.integrations.transformers import with_shardwise

    workload, ends = WORKLOADS[workload_name](), []

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return workload.loss(model, (inputs["inputs"], inputs["targets"]))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    rows = [{"inputs": x, "targets": y} for batch in workload.batches for x, y in zip(*batch, strict=True)]
    with TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(workload.batches[0][0]) // DEVICES,
            max_steps=WARM_UP_STEPS + TIMED_STEPS,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            remove_unused_columns=False,
            use_cpu=not torch.cuda.is_available(),
            dataloader_pin_memory=torch.cuda.is_available(),
            disable_tqdm=True,
            report_to="none",
        )
        cls = Trainer if contender == "ddp" else with_shardwise(Trainer, layout=layout)
        trainer = cls(workload.model, args, train_dataset=rows, callbacks=[Clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = [end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 :])]
    return {
        "step_seconds": list(map(max, zip(*world().all_gather_object("times", seconds), strict=True))),
        "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log],
        "plan": getattr(trainer, "plan", None),
    }


def race(workload: str, seconds: float) -> dict:
    """On each rank. The contenders take turns, and no repeat starts that would end after `seconds`."""
    from shardwise.distributed.world import world
    from shardwise.tools.paired_rounds import balanced_orders, median_seconds, paired_ratio

    runs, layout, start = {"ddp": [], "auto": []}, "auto", time.perf_counter()
    for repeats, order in zip(count(1), balanced_orders(list(runs))):
        for name in order:
            runs[name].append(train(name, workload, layout))
        layout = runs["auto"][0]["plan"]  # Planning again might choose another.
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=("transformer", "cnn", "mlp"), default="transformer")
    parser.add_argument("--link", nargs="+", choices=LINKS, default=["loopback", "1gbit"])
    parser.add_argument("--seconds", type=float, default=80, help="the budget of each link. Default: 80")
    options = parser.parse_args()
    request = {"workload": options.workload, "seconds": options.seconds}
    with TemporaryDirectory() as cache:
        results = {link: run_over(link, Path(__file__), request, cache) for link in options.link}
    print(f"| {options.workload} | Trainer with DDP | with_shardwise | Layout | Speed-up | Same losses |")
    print("|---|---|---|---|---|---|")
    for link, result in results.items():
        times = " | ".join(f"{result[key] * 1000:.0f} ms" for key in ("ddp_seconds", "auto_seconds"))
        same = "yes" if result["has_same_losses"] else "**no**"
        print(f"| {link} | {times} | `{result['layout']}` | {result['speed_up']} | {same} |")
    return 0 if all(result["has_same_losses"] for result in results.values()) else 1


if __name__ == "__main__":
    # `run_over` starts this file again on each rank, with its request as JSON.
    is_rank = any(argument.startswith("{") for argument in sys.argv[1:2])
    raise SystemExit(answer(race) if is_rank else main())
