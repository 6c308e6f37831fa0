"""`ptrt batch`."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.runtime.core.errors import InputError

if TYPE_CHECKING:
    from ptrt.runtime.cohort import Cohort, Outcome, Record


def batch(
    folder: Annotated[Path, Argument(metavar="IN_DIR", help="A BIDS dataset, BraTS folders or a folder of scans.")],
    out: Annotated[Path, Argument(metavar="OUT_DIR", help="A folder without real scans. It may lie in IN_DIR.")],
    source: options.Source = None,
    target: Annotated[
        options.ContrastName | None,
        Option("--to", case_sensitive=False, help="Make this for every subject. [default: what each one lacks]"),
    ] = None,
    model: options.Model = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    mask: Annotated[Path | None, Option(metavar="DIR", help="A folder with a brain mask for each subject.")] = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Also redo the results that are up to date.")] = False,
    engines: options.Engines = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and write nothing.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Do one of N shares. I counts from 0 or from 1.")] = "1/1",
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
) -> None:
    """Fill in the contrasts that a cohort lacks. Run it again to resume."""
    from ptrt.runtime.cohort import Cohort
    from ptrt.runtime.cohort.records import PENDING
    from ptrt.runtime.cohort.summary import PAGE

    if not (share := re.fullmatch(r"([0-9]+)/([0-9]+)", shard)):
        raise InputError(f"--shard {shard}: not of the form I/N; write, for example, --shard 3/8")
    cohort = Cohort(
        folder,
        out,
        source=value_of(source),
        target=value_of(target),
        model=model,
        backend=value_of(backend) or "auto",
        precision=value_of(precision),
        mask=mask,
        samples=samples,
        seed=seed,
        threads=threads,
        engines=engines,
        overwrite=overwrite,
        shard=(int(share[1]), int(share[2])),
    )
    if dry_run:
        return _show_plan(cohort)
    for reason, count in Counter(reason for _, reason in cohort.plan.ignored).items():
        options.note(f"images not used ({reason}): {count}")
    for lacking, count in Counter(contrast for _, contrast in cohort.plan.unserved).items():
        options.note(f"subjects without a source for {lacking.upper()}: {count}; --dry-run names them")
    if not cohort.plan.cases:
        return print("Nothing to do: no subject lacks a contrast. To make one anyway, name it with --from and --to.")
    outcome = _run(cohort, scheduler)
    doubtful = sum(bool(record.doubts) for record in outcome.made + outcome.kept)
    pending = sum(record.status == PENDING for record in outcome.records)
    print(f"Made {len(outcome.made)}, kept {len(outcome.kept)}, failed {len(outcome.failed)}; {doubtful} doubtful")
    print(f"See {out / PAGE}" + f", where {pending} of other shards are pending" * bool(pending))
    if outcome.failed:
        raise Exit(3)


def _run(cohort: "Cohort", scheduler: str | None) -> "Outcome":
    from tqdm import tqdm

    said: set[str] = set()
    with tqdm(unit="scan", disable=None, delay=1e-3, leave=False) as bar:

        def say(line: str) -> None:
            if line not in said:
                said.add(line)
                bar.write(f"ptrt: {_printable(line)}", file=sys.stderr)

        def progress(finished: int, total: int, records: list["Record"]) -> None:
            bar.total = total
            bar.update(finished - bar.n)
            if bar.disable and finished % max(1, total // 20) == 0:  # a job's log gets lines, not a moving bar
                say(f"{finished} of {total} scans")
            for record in records:
                if record.status == "failed":
                    say(f"failed: {record.source}: {record.reason}")
                for note in record.report.get("notes", ()):
                    if note not in record.doubts:  # doubts are on the page; the rest concern the whole run
                        say(f"note: {note}")

        return cohort.run(scheduler=scheduler, progress=progress, notify=lambda message: say(f"note: {message}"))


def _show_plan(cohort: "Cohort") -> None:
    waiting, kept = cohort.survey()
    lines = [f"keep    {record.output}" for record in kept]
    for case in waiting:
        source = case.scan.path.as_posix()
        if case.problem:
            lines.append(f"fail    {source}: {case.problem}")
            continue
        masked = f", with {case.mask.name}" if case.mask else ""
        for target in case.targets:
            unless = "" if case.scan.contrast else f", unless the image is {target.upper()}"
            lines.append(f"make    {case.output(target)} from {source}{masked}{unless}")
    lines += [f"skip    {subject}: no source for {target.upper()}" for subject, target in cohort.plan.unserved]
    lines += [f"ignore  {name}: {reason}" for name, reason in cohort.plan.ignored]
    count = sum(len(case.targets) for case in waiting if not case.problem)
    print(*map(_printable, lines), f"Would make {count} and keep {len(kept)}. Nothing was written.", sep="\n")


def _printable(line: str) -> str:
    """File names may hold control characters, or bytes that are not Unicode."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
