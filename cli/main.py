"""The `ptrt` command. Commands import their work lazily, so that `--help` and `synth` start fast."""

import typer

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
app.command()(synth)
app.command()(batch)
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
