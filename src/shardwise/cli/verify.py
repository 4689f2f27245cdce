"""`shardwise verify`."""

from functools import partial
from typing import Annotated

import typer

from shardwise.cli.common import (
    Devices,
    Layout,
    PrecisionOption,
    Script,
    ScriptArgs,
    read_precision,
    results_of,
)
from shardwise.errors import InputError
from shardwise.launch.failures import show_note


def command(
    script: Script,
    args: ScriptArgs = None,
    devices: Devices = None,
    layout: Layout = None,
    precision: PrecisionOption = None,
    rows: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Use only N rows of the example, if one device cannot take all."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="How many steps to train, both ways.")] = 4,
) -> None:
    """Compare gradients and updates with one device's. Exits with 1 on a mismatch."""
    checked_precision = read_precision(precision)

    from shardwise.tools.loop_recorder import LoopRecorder, Recording
    from shardwise.tools.loop_verify import SEED, verify_loop
    from shardwise.tools.verify import verify
    from shardwise.tools.views import print_verify_result

    launch = partial(results_of, script=script, args=args or [], devices=devices, seed=SEED)
    task = partial(verify, precision=checked_precision, rows=rows, steps=steps)
    recorder = partial(LoopRecorder, steps, checked_precision)
    results = launch(task, loop=recorder(), layout=layout)

    def on_one_device(reference: LoopRecorder) -> Recording:
        show_note("running the script again, as on one device")
        recording: Recording = launch(None, loop=reference)[0]
        return recording

    if isinstance(results[0], Recording):
        if rows is not None:
            raise InputError("--rows cannot cut the batches of a script's own loop. Give it smaller ones.")
        results = verify_loop(results[0], recorder, on_one_device)
    for place, result in enumerate(results):
        if place:
            typer.echo()
        print_verify_result(result)
    raise typer.Exit(0 if all(result.is_same for result in results) else 1)
