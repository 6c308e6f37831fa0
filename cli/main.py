"""The `ptrt` command. Commands import their work lazily, so that `--help` and `synth` start fast."""

import sys

import typer

from ptrt.cli.evaluate import evaluate
from ptrt.cli.train import train
from ptrt.runtime.errors import PtrtError, Refusal

app = typer.Typer(
    help="Synthesise a missing brain MRI contrast. For research, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(train)
app.command("eval")(evaluate)


def main() -> None:
    try:
        app(prog_name="ptrt")
    except PtrtError as error:
        print("ptrt:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
