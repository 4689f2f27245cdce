"""What `verify` and `compare` found, in the terminal."""

from collections.abc import Sequence
from math import isfinite

from rich.table import Table

from shardwise.report.text import add_row, open_console, plain, print_list, table
from shardwise.spec.quantities import counted, format_seconds
from shardwise.tools.compare import TimedPlan
from shardwise.tools.verify import VerifyResult

_SHOWN_PARAMETERS = 8


def print_verify_result(result: VerifyResult) -> None:
    console, plan = open_console(), result.plan
    console.print(plain(f"{plan.model}: {plan.layout} against one device", "bold"), end="\n\n")
    console.print(_worst_parameters(result))
    console.print()
    print_list(console, "Notes", result.notes)
    total, limit = counted(len(result.errors), "gradient"), f"{result.tolerance:.2g}"
    updates = counted(len(result.updates), "update")
    steps = counted(result.steps, "step")
    steps += f" (rows: {', '.join(map(str, result.step_rows))})" if result.step_rows else ""
    if result.is_same:
        console.print(plain(f"Same result: all {total} match, to {limit}.", "bold green"))
        console.print(plain(f"So do all {updates} after {steps}, and every loss.", "bold green"))
        return
    if result.mismatches:
        console.print(plain(f"Mismatch: {result.mismatches} of {total} are off by over {limit}.", "bold red"))
    if wrong := sum(each.is_mismatch for each in result.updates.values()):
        console.print(plain(f"Mismatch: {wrong} of {updates} are off after {steps}.", "bold red"))
    for name, each in [(name, each) for name, each in result.scalars.items() if each.is_mismatch][:1]:
        console.print(plain(f"Mismatch: {name} is off by {each.relative_error:.1e}.", "bold red"))
    if result.mismatches:
        suspects = (
            "near those parameters for a hook, a custom backward or a term of the loss that depends on "
            "the whole batch"
        )
    else:
        suspects = (
            "for an optimizer that needs whole tensors, or for state that the forward or eval() changes"
        )
    console.print(
        f"Look {suspects}. If there is none, the fault is shardwise's: use another layout, and report it."
    )


def _worst_parameters(result: VerifyResult) -> Table:
    gradients = {error.name: error for error in result.errors}
    excess = {name: each.relative_error / each.limit for name, each in result.updates.items()}
    for name, error in gradients.items():
        excess[name] = max(excess.get(name, 0), error.relative_error / result.tolerance)
    rows = table(["Worst parameters"], ["Relative error", "Gradient norm", "On one device", "Update error"])
    for name in sorted(excess, key=lambda name: -excess[name])[:_SHOWN_PARAMETERS]:
        cells = ["", "", ""]  # A buffer has no gradient.
        if found := gradients.get(name):
            norms = ("none" if norm is None else f"{norm:.4g}" for norm in (found.norm, found.reference_norm))
            cells = [_distance(found.relative_error), *norms]
        update = _distance(result.updates[name].relative_error) if name in result.updates else ""
        add_row(rows, name, *cells, update, style="red" * (excess[name] > 1))
    return rows


def _distance(error: float) -> str:
    return f"{error:.1e}" if isfinite(error) else "differs"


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
