"""`shardwise export`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A folder that trainer.save made.")
    ],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A folder, or a file that ends in .safetensors.")
    ],
    ema: Annotated[bool, typer.Option("--ema", help="Write the moving average of the weights.")] = False,
) -> None:
    """Turn a checkpoint into safetensors that the plain model loads."""
    from shardwise.checkpoint.export import export_checkpoint

    count = export_checkpoint(checkpoint, out, ema=ema)
    typer.echo(f"Wrote {count} tensors to {out}")
