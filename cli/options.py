"""Options that several commands share."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ptrt.runtime.backends.registry import BACKENDS, PRECISIONS
from ptrt.runtime.core.choices import MAX_SAMPLES
from ptrt.runtime.core.tasks import ALIASES, CONTRASTS

ContrastName = Enum("ContrastName", {name: name for name in (*CONTRASTS, *ALIASES)})  # type: ignore[misc]
BackendName = Enum("BackendName", {name: name for name in ("auto", *BACKENDS)})  # type: ignore[misc]
PrecisionName = Enum("PrecisionName", {name: name for name in PRECISIONS})  # type: ignore[misc]

Source = Annotated[ContrastName | None, Option("--from", case_sensitive=False, help="The source contrast.")]
Target = Annotated[
    ContrastName | None,
    Option("--to", case_sensitive=False, help="The contrast to make. [default: t1->t2, t2->flair, flair->t1]"),
]
Others = Annotated[
    list[str] | None, Option("--with", metavar="[CONTRAST=]SCAN", help="Another contrast of this subject. Repeatable.")
]
Model = Annotated[Path | None, Option(metavar="BUNDLE", help="A bundle folder. [default: the bundled model]")]
Profile = Annotated[Path | None, Option(metavar="FILE", help="Your site's profile, from `ptrt adapt`.")]
MaskFolder = Annotated[Path | None, Option(metavar="DIR", help="A folder with a brain mask for each subject.")]
Backend = Annotated[BackendName | None, Option(case_sensitive=False, help="[default: auto, what finishes first]")]
Precision = Annotated[PrecisionName | None, Option(case_sensitive=False, help="[default: the back end's own]")]
Samples = Annotated[
    int | None,
    Option(min=1, max=MAX_SAMPLES, help="1 writes a draw with a real scan's texture. More write a mean, and _sd."),
]
Sd = Annotated[bool, Option("--sd", help="Also write the error that the model expects of each voxel, as _sd.")]
Seed = Annotated[int, Option(min=0, help="Seeds the draws of --samples.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="[default: all that this job was granted]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing results.")]
Engines = Annotated[Path | None, Option(metavar="DIR", help="The TensorRT engine cache.")]


def value_of(choice: Enum | None) -> Any:
    return None if choice is None else ALIASES.get(choice.value, choice.value)


def further_scans(texts: list[str] | None) -> list[tuple[str | None, Path]]:
    return [_contrast_and_path(text) for text in texts or ()]


def _contrast_and_path(text: str) -> tuple[str | None, Path]:
    """A shell leaves the tilde in `t2=~/scan.nii` as it is."""
    word, equals, rest = text.partition("=")
    if equals and word.lower() in (*CONTRASTS, *ALIASES):
        return word, Path(rest).expanduser() if rest.startswith("~/") else Path(rest)
    return None, Path(text)


def note(message: str) -> None:
    print(f"ptrt: note: {message}", file=sys.stderr)
