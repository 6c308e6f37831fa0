"""`ptrt prepare`."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ptrt.cli import options
from ptrt.cli.text import printable

if TYPE_CHECKING:
    from ptrt.runtime.cohort import Prepared


def prepare(
    folder: Annotated[Path, Argument(metavar="IN_DIR", help="A BIDS dataset, or folders of scans or DICOM series.")],
    out: Annotated[Path, Argument(metavar="OUT_DIR", help="Each subject gets a folder in it.")],
    mask: Annotated[Path | None, Option(metavar="DIR", help="A folder with a brain mask for each subject.")] = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write each subject's real contrasts without the skull, aligned on one grid. Run it again to resume."""
    from ptrt.runtime.cohort.preparation import KEPT, TABLE, prepare_cohort
    from ptrt.runtime.cohort.records import DONE, FAILED

    def progress(subject: "Prepared") -> None:
        told = "; ".join(filter(None, (subject.reason, *subject.notes)))
        print(printable(f"ptrt: {subject.status}: {subject.folder}{': ' * bool(told)}{told}"), file=sys.stderr)

    def notify(message: str) -> None:
        options.note(printable(message))

    subjects = prepare_cohort(
        folder, out, mask=mask, threads=threads, overwrite=overwrite, progress=progress, notify=notify
    )
    counts = Counter(subject.status for subject in subjects)
    print(printable(f"Prepared {counts[DONE]}, kept {counts[KEPT]}, failed {counts[FAILED]}; see {out / TABLE}"))
    if counts[FAILED]:
        raise Exit(3)
