"""What the `python -m ptrt.benchmarks.*` commands share."""

import json
import sys
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from ptrt.runtime.core.errors import InputError, as_exit_status

DeviceName = Enum("DeviceName", {name: name for name in ("auto", "cpu", "cuda")})  # type: ignore[misc]
Device = Annotated[DeviceName, typer.Option(help="Where to train or segment. auto is the GPU if there is one.")]
Model = Annotated[Path | None, typer.Option(metavar="BUNDLE", help="[default: the bundled model]")]
AUTO = DeviceName["auto"]
SOME_FAILED = 3


def run(
    *commands: Callable[..., None], arguments: Sequence[str] | None = None, lists: Collection[str] = ()
) -> NoReturn:
    """Run one command, or one of several by its name, and exit. The options in `lists` take several words each."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    for command in commands:
        app.command()(command)
    with as_exit_status():
        app(repeated_options(sys.argv[1:] if arguments is None else arguments, lists))
    sys.exit(0)


def repeated_options(arguments: Sequence[str], lists: Collection[str]) -> list[str]:
    """`--tasks a b` as `--tasks a --tasks b`, the only way that typer reads a list."""
    words: list[str] = []
    option = ""
    for word in arguments:
        if word.startswith("-"):
            option = word
        elif option in lists and words[-1] != option:
            words.append(option)
        words.append(word)
    return words


def read_results(path: Path, tables: Callable[[Any], str]) -> tuple[dict[str, Any], str]:
    """Saved results, and their tables."""
    try:
        results = json.loads(path.read_bytes())
        return results, tables(results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not this benchmark's results ({error}); give the JSON that it wrote") from error
