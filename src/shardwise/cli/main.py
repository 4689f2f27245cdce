"""The `shardwise` command. Nothing imported here may import torch: `--help` must answer at once."""

from importlib import import_module, metadata
from typing import Annotated

import typer

from shardwise.errors import ShardwiseError
from shardwise.launch.failures import exit_status, show_error

_SCRIPT_COMMANDS = ("run", "plan", "verify", "compare")
_OTHER_COMMANDS = ("probe", "export")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"shardwise {metadata.version('shardwise')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the fastest way to spread a PyTorch model over your devices, and train it that way.

    Exit status: 0 done, 1 failed or nothing fits, 2 bad usage or input.
    """


for _name in (*_SCRIPT_COMMANDS, *_OTHER_COMMANDS):
    # Whatever follows a script is the script's own, even where it looks like an option of ours.
    _settings = {"allow_interspersed_args": _name not in _SCRIPT_COMMANDS}
    app.command(_name, context_settings=_settings)(import_module(f"shardwise.cli.{_name}").command)


def main() -> None:
    try:
        app(prog_name="shardwise")
    except ShardwiseError as error:
        show_error(str(error))
        raise SystemExit(exit_status(error)) from None
