"""What `verify` and `compare` found, in the terminal."""

from collections.abc import Sequence
from math import isfinite

from shardwise.report.text import add_row, open_console, plain, print_list, table
from shardwise.spec.quantities import counted, format_seconds
from shardwise.tools.compare import TimedPlan
from shardwise.tools.verify import VerifyResult

_SHOWN_PARAMETERS = 8


def print_verify_result(result: VerifyResult) -> None:
    console, plan = open_console(), result.plan
    console.print(plain(f"{plan.model}: {plan.layout} against one device", "bold"), end="\n\n")
    rows = table(["Worst parameters"], ["Relative error", "Gradient norm", "On one device"])
    for error in result.errors[:_SHOWN_PARAMETERS]:
        norms = ("none" if norm is None else f"{norm:.4g}" for norm in (error.norm, error.reference_norm))
        distance = f"{error.relative_error:.1e}" if isfinite(error.relative_error) else "differs"
        add_row(rows, error.name, distance, *norms, style="red" * (error.relative_error > result.tolerance))
    console.print(rows)
    console.print()
    print_list(console, "Notes", result.notes)
    total, limit = counted(len(result.errors), "gradient"), f"{result.tolerance:.2g}"
    if result.mismatches:
        console.print(plain(f"Mismatch: {result.mismatches} of {total} are off by over {limit}.", "bold red"))
        console.print(
            "Look near those parameters for a hook, a custom backward or a term of the loss that depends on "
            "the whole batch. If there is none, the fault is shardwise's: use another layout, and report it."
        )
    else:
        console.print(plain(f"Same result: all {total} match, to {limit}.", "bold green"))


def print_trials(trials: Sequence[TimedPlan], winner: TimedPlan | None) -> None:
    console = open_console()
    rows = table(["", "Layout"], ["Predicted", "Measured", "Error", "Relative (95% interval)"])
    for trial in trials:
        predicted = "" if trial.predicted_seconds is None else format_seconds(trial.predicted_seconds)
        if trial.failure or winner is None:
            add_row(rows, "", trial.name, predicted, "failed", style="red")
            continue
        seconds = trial.median_seconds
        add_row(
            rows,
            ">" if trial is winner else "",
            trial.name,
            predicted,
            format_seconds(seconds),
            "" if trial.predicted_seconds is None else f"{trial.predicted_seconds / seconds - 1:+.0%}",
            "1.00x" if trial is winner else trial.relative_to(winner).text(),
            style="bold" if trial is winner else "",
        )
    console.print(rows)
    console.print()
    print_list(console, "Failed", (f"{trial.name}: {trial.failure}" for trial in trials if trial.failure))
    if winner is not None:
        console.print(
            plain(f"Fastest: {winner.name}, at {format_seconds(winner.median_seconds)} a step.", "bold")
        )
        others = [trial for trial in trials if trial.plan and not trial.failure and trial is not winner]
        if close := [trial.name for trial in others if trial.relative_to(winner).covers(1)]:
            console.print(plain(f"Not shown to be slower: {'; '.join(close)}. More --repeats may tell."))
