"""What it costs to know that a job's slices add up: the watch in each step, and analysis at set-up.

The watch's time does not depend on the tensors' sizes. So it is measured on one row, as the difference
between the fastest of many watched and plain forwards, and is set against a step of one of two replicas.
"""

import time
from functools import partial

import torch
from peers_report import table
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import WORKLOADS

from shardwise.analysis.analyse import analyse
from shardwise.analysis.loss_terms import Terms
from shardwise.analysis.rows.follow import Follower, Path
from shardwise.analysis.rows.verdict import follow_rows
from shardwise.analysis.tracer import forward_only
from shardwise.data.batch import resize_rows
from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.probe import probing
from shardwise.model.workload import Workload

HOST = torch.device("cpu")


def fastest(runs, rounds):
    """Each one's least seconds, taking turns."""
    seconds = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, seconds, strict=True):
            start = time.process_time()
            run()
            times.append(time.process_time() - start)
    return [min(times) for times in seconds]


def watch_seconds(workload):
    rows, row = analyse(workload, values=True).batches.rows, resize_rows(workload.example, 1)

    def plain():
        with intercepted(workload.units, UnitCall.run):
            workload.run(row)

    def watched():
        terms = Terms(rows.normalization)
        with intercepted(workload.units, terms.around):
            terms.run(partial(workload.run, row))
        rows.sites.issuperset(terms.seen)

    without, with_watch = fastest([plain, watched], rounds=60)
    return with_watch - without


def step_seconds(workload):
    share = resize_rows(workload.example, workload.example_rows // 2)

    def step():
        workload.run(share)[0].backward()
        workload.optimizer.step()
        workload.optimizer.zero_grad()

    return fastest([step], rounds=5)[0]


def deep_llama():
    """So narrow that its time is all in Python."""
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=32, **sizes))
    optimizer, example = torch.optim.SGD(model.train().parameters(), 0.1), torch.randint(500, (8, 32))
    return Workload.of(model, optimizer, lambda model, x: model(x, labels=x).loss, example, device=HOST)


def main():
    torch.set_num_threads(1)
    rows = []
    for name, build in WORKLOADS.items():
        each = build()
        optimizer = each.optimizer(x for x in each.model.parameters() if x.requires_grad)
        workload = Workload.of(each.model, optimizer, each.loss, each.batches[0], device=HOST)
        watch, step = watch_seconds(workload), step_seconds(workload)
        rows.append([name, f"{1e3 * step:.1f} ms", f"{1e3 * watch:.2f} ms", f"{watch / step:.1%}"])
    print(table(["Workload", "Step", "Watch", "Share"], rows))
    llama = deep_llama()
    with probing(llama) as probe:
        follower = Follower(llama, llama.roots, partial(forward_only, probe), Path())
        (following,) = fastest([partial(follow_rows, follower, llama.example, 2)], rounds=3)
    (analysing,) = fastest([partial(analyse, llama, values=True)], rounds=3)
    print(f"\nA Llama of 32 blocks: the watch takes {1e3 * watch_seconds(llama):.0f} ms a forward.")
    print(f"Following its rows takes {following:.2f} s, of {analysing:.2f} s for all analysis.")


if __name__ == "__main__":
    main()
