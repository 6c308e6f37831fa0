"""`ptrt adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ptrt.cli import options
from ptrt.cli.export import require_training_libraries
from ptrt.cli.text import printable


def adapt(
    data: Annotated[Path, Argument(help="Exams from your scanner, raw or prepared, each with two contrasts or more.")],
    out: Annotated[Path, Option(metavar="FILE", help="The profile to write. A picture goes beside it.")],
    model: options.Model = None,
    mask: options.MaskFolder = None,
    steps: Annotated[int | None, Option(min=1, max=100_000, help="[default: a few hundred, by the tasks]")] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Learn what your site's scans look like, as a profile for --profile. One exam is enough."""
    require_training_libraries("adapt")
    from ptrt.adaptation import adapter

    def say(text: str) -> None:
        print(*map(printable, text.split("\n")), sep="\n", flush=True)

    adapter.adapt(
        data, out, model=model, mask=mask, steps=steps, seed=seed, threads=threads, overwrite=overwrite, say=say
    )
    say(f"Wrote {out}. Look at {adapter.picture_path(out)}, and then pass --profile {out}")
