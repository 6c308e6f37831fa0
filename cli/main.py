"""The `ptrt` command. Commands import their work lazily, so that `--help` and `synth` start fast."""

from typing import Annotated

import typer

from ptrt.cli.adapt import adapt
from ptrt.cli.batch import batch
from ptrt.cli.bench import bench
from ptrt.cli.build import build
from ptrt.cli.doctor import doctor
from ptrt.cli.evaluate import evaluate
from ptrt.cli.export import calibrate, export
from ptrt.cli.prepare import prepare
from ptrt.cli.synth import synth
from ptrt.cli.train import train
from ptrt.cli.verify import verify
from ptrt.runtime.core.errors import as_exit_status

app = typer.Typer(
    help="Synthesise a missing brain MRI contrast. For research, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from ptrt.runtime import __version__

        print(f"ptrt {__version__}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(synth)
app.command()(batch)
app.command()(adapt)
app.command()(prepare)
app.command()(train)
app.command()(export)
app.command()(calibrate)
app.command()(verify)
app.command()(bench)
app.command()(build)
app.command("eval")(evaluate)
app.command()(doctor)


def main() -> None:
    with as_exit_status():
        app(prog_name="ptrt")
