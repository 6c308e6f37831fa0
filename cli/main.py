"""The `ptrt` command. Commands import their work lazily, so that `--help` and `synth` start fast."""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from ptrt.runtime.core.errors import as_exit_status

COMMANDS = {
    "synth": "synth.synth",
    "batch": "batch.batch",
    "adapt": "adapt.adapt",
    "prepare": "prepare.prepare",
    "train": "train.train",
    "export": "export.export",
    "calibrate": "export.calibrate",
    "verify": "verify.verify",
    "bench": "bench.bench",
    "build": "build.build",
    "eval": "evaluate.evaluate",
    "doctor": "doctor.doctor",
}


def _print_version(asked: bool) -> None:
    if asked:
        from ptrt.runtime import __version__

        print(f"ptrt {__version__}")
        raise typer.Exit()


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def application(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="Synthesise a missing brain MRI contrast. For research, not for diagnosis.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for name in names:
        module, function = COMMANDS[name].split(".")
        app.command(name)(getattr(import_module(f"ptrt.cli.{module}"), function))
    return app


def main() -> None:
    # typer builds a validator for every option that it is given, so it gets only the command that was named.
    with as_exit_status():
        application(COMMANDS.keys() & sys.argv[1:2] or COMMANDS)(prog_name="ptrt")
