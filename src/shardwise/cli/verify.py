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
    result_of,
)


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

    from shardwise.tools.verify import verify
    from shardwise.tools.views import print_verify_result

    task = partial(verify, precision=checked_precision, rows=rows, steps=steps)
    result = result_of(task, script, args or [], devices=devices, layout=layout)
    print_verify_result(result)
    raise typer.Exit(0 if result.is_same else 1)
