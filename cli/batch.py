"""`ptrt batch`."""

import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.cli.text import printable
from ptrt.runtime.core.errors import InputError

if TYPE_CHECKING:
    from ptrt.runtime.cohort import Cohort, Outcome, Record


def batch(
    folder: Annotated[Path, Argument(metavar="IN_DIR", help="A BIDS dataset, or folders of scans or DICOM series.")],
    out: Annotated[Path, Argument(metavar="OUT_DIR", help="A folder without real scans. It may lie in IN_DIR.")],
    source: options.Source = None,
    target: Annotated[
        options.ContrastName | None,
        Option("--to", case_sensitive=False, help="Make this for every subject. [default: what each one lacks]"),
    ] = None,
    fill: Annotated[
        str | None, Option(metavar="CONTRASTS", help="Make these where they are lacking. [default: t1,t2,flair]")
    ] = None,
    model: options.Model = None,
    profile: options.Profile = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    mask: options.MaskFolder = None,
    sd: options.Sd = False,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Also redo the results that are up to date.")] = False,
    engines: options.Engines = None,
    layout: Annotated[
        str | None, Option(metavar="nnunet", help="Write each subject's whole set, real and synthetic, for nnU-Net.")
    ] = None,
    dicom: Annotated[bool, Option("--dicom", help="Also write each result as a series of its source's study.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and write nothing.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Do one of N shares. I counts from 0 or from 1.")] = "1/1",
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
) -> None:
    """Fill in the contrasts that a cohort lacks, from all that each subject has. Run it again to resume."""
    from ptrt.runtime.cohort import Cohort
    from ptrt.runtime.cohort.lines import outcome_lines, plan_lines, plan_notes
    from ptrt.runtime.cohort.summary import PAGE

    if not (share := re.fullmatch(r"([0-9]+)/([0-9]+)", shard)):
        raise InputError(f"--shard {shard}: not of the form I/N; write, for example, --shard 3/8")
    cohort = Cohort(
        folder,
        out,
        source=value_of(source),
        target=value_of(target),
        fill=fill,
        model=model,
        profile=profile,
        backend=value_of(backend) or "auto",
        precision=value_of(precision),
        mask=mask,
        sd=sd,
        samples=samples,
        seed=seed,
        threads=threads,
        engines=engines,
        overwrite=overwrite,
        shard=(int(share[1]), int(share[2])),
        layout=layout and layout.lower(),
        dicom=dicom,
    )
    if dry_run:
        return print(*map(printable, plan_lines(cohort)), sep="\n")
    for line in plan_notes(cohort.plan):
        options.note(printable(line))
    outcome = _run(cohort, scheduler)
    print(*map(printable, outcome_lines(outcome, cohort.plan)), sep="\n")
    if profile is None and any(check.is_low for check in outcome.measured):
        command = ["ptrt", "adapt", folder, "--out", "our-site.profile"]
        command += [word for pair in (("--model", model), ("--mask", mask)) if pair[1] for word in pair]
        learn = printable(shlex.join(map(str, command)))
        print(f"These scores are low. Run `{learn}`, and then this command with --profile our-site.profile")
    if outcome.records or outcome.lacking:
        print(f"See {out / PAGE}")
    if outcome.failed:
        raise Exit(3)


def _run(cohort: "Cohort", scheduler: str | None) -> "Outcome":
    from tqdm import tqdm

    from ptrt.runtime.cohort.lines import record_lines

    said: set[str] = set()
    with tqdm(unit="scan", disable=None, delay=1e-3, leave=False) as bar:

        def say(line: str) -> None:
            if line not in said:
                said.add(line)
                bar.write(f"ptrt: {printable(line)}", file=sys.stderr)

        def progress(finished: int, total: int, records: list["Record"]) -> None:
            bar.total = total
            bar.update(finished - bar.n)
            if bar.disable and finished % max(1, total // 20) == 0:  # a job's log gets lines, not a moving bar
                say(f"{finished} of {total} scans")
            for record in records:
                for line in record_lines(record, said):
                    say(line)

        return cohort.run(scheduler=scheduler, progress=progress, notify=lambda message: say(f"note: {message}"))
