"""Packing part of a training set for a machine that takes only a small upload: `python -m ptrt.training.pack`."""

import random
import shutil
from pathlib import Path
from typing import Annotated

import typer

from ptrt.runtime.catalogue.subjects import subject_groups
from ptrt.runtime.core.errors import InputError, OutputError, as_exit_status
from ptrt.runtime.core.files import atomic_folder


def pack(
    data: Annotated[Path, typer.Argument(help="As for `ptrt train`. Its val/ is never packed.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    megabytes: Annotated[float, typer.Option(min=0)] = 32,
    part: Annotated[int, typer.Option(min=1, help="Each part holds other subjects.")] = 1,
) -> None:
    """Copy as many whole subjects as fit, in an order that mixes the sites."""
    if out.exists():
        raise OutputError(f"{out}: already exists; choose another folder")
    subjects = subject_groups(data)[0]
    parts: list[list[Path]] = [[]]
    for subject in random.Random(0).sample(subjects, len(subjects)):
        files = list(subject.scans.values())
        if parts[-1] and sum(file.stat().st_size for file in parts[-1] + files) > 1e6 * megabytes:
            parts.append([])
        parts[-1] += files
    if part > len(parts):
        raise InputError(f"{data}: fills only {len(parts)} parts of {megabytes:g} MB")
    with atomic_folder(out) as staging:
        for file in parts[part - 1]:
            if not file.is_file():
                raise InputError(f"{file}: is a DICOM series; run `ptrt prepare` first, and pack its output")
            (copy := staging / file.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    print(f"Wrote part {part} of {len(parts)} to {out}")


if __name__ == "__main__":
    with as_exit_status():
        typer.run(pack)
