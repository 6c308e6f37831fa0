"""The `ptrt` command. Commands import their work lazily, so that `--help` and `synth` start fast."""

import sys

import typer

from ptrt.cli.evaluate import evaluate
from ptrt.runtime.errors import PtrtError, Refusal

app = typer.Typer(
    help="Synthesise a missing brain MRI contrast. For research, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)  # or typer would run a lone command without its name
app.command("eval")(evaluate)


def main() -> None:
    try:
        app(prog_name="ptrt")
    except PtrtError as error:
        print("ptrt:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
