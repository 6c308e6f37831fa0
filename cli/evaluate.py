"""`ptrt eval`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ptrt.runtime.core.errors import require


def evaluate(
    real_dir: Annotated[Path, typer.Argument(metavar="REAL_DIR", help="The real scans and their label maps.")],
    synthetic_dirs: Annotated[
        list[Path], typer.Argument(metavar="SYNTHETIC_DIR...", help="Scans or label maps, one folder per method.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the CSV, JSON and HTML files.")] = Path("ptrt-eval"),
    contrast: Annotated[
        str | None, typer.Option(metavar="t1|t1c|t2|flair|seg", help="What files are whose names do not say.")
    ] = None,
    real_labels: Annotated[
        str, typer.Option(metavar="brats|nnunet", help="How the real label maps are numbered.")
    ] = "brats",
    synthetic_labels: Annotated[
        str, typer.Option(metavar="brats|nnunet", help="How the methods' label maps are numbered.")
    ] = "brats",
    worst: Annotated[int, typer.Option(min=0, help="How many of each method's worst cases to draw.")] = 3,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Real scans scored at once. Default: the cores granted, up to 8.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier report.")] = False,
) -> None:
    """Score synthetic scans or label maps against real ones, and compare methods."""
    for module in "scipy", "surface_distance", "jinja2":
        require(module, "eval", "ptrt eval")
    from ptrt.evaluation.report import check_folder, summary_lines, write_report
    from ptrt.evaluation.study import evaluate_folders

    check_folder(out, overwrite=overwrite)
    study = evaluate_folders(
        real_dir,
        synthetic_dirs,
        contrast=contrast and contrast.lower(),
        real_labels=real_labels,
        synthetic_labels=synthetic_labels,
        threads=threads,
        progress=True,
    )
    for heading, remarks in ("not paired", study.unpaired), ("note", study.notes), ("failed", study.failed):
        for remark in remarks:
            print(f"ptrt: {heading}: {remark}", file=sys.stderr)
    write_report(study, out, worst=worst, threads=threads)
    tally = f"{len(study.cases)} scored, {len(study.failed)} failed, {len(study.unpaired)} not paired"
    text = "\n".join([*summary_lines(study), f"{tally}; see {out / 'report.html'}"])
    print(text.encode(errors="backslashreplace").decode())  # folder names need not be valid Unicode
    if study.failed:
        raise typer.Exit(3)
