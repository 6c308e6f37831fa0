"""A cohort's plan and outcome as lines of text."""

import re
from collections.abc import Iterator

from ptrt.runtime.cohort.batch import Cohort, Outcome
from ptrt.runtime.cohort.outputs import unused_lines
from ptrt.runtime.cohort.planning import Plan
from ptrt.runtime.cohort.records import FAILED, PENDING, Record
from ptrt.runtime.cohort.summary import OUTDATED, SUPERSEDED
from ptrt.runtime.core.tasks import display


def plan_lines(cohort: Cohort) -> Iterator[str]:
    waiting, kept = cohort.survey()
    yield from (f"keep    {record.output}" for record in kept)
    for case in waiting:
        if case.problem:
            yield f"fail    {case.scan.path.as_posix()}: {case.problem}"
            continue
        sources = " and ".join(scan.path.as_posix() for scan in case.scans)
        masked = f", with {case.mask.name}" if case.mask else ""
        for target in case.targets:
            unless = "" if case.scan.contrast else f", unless the image is {display(target)}"
            if real := case.real(target):
                yield f"align   {case.output(target)} from {real.path.as_posix()}{masked}"
            else:
                yield f"make    {case.output(target)} from {sources}{masked}{unless}"
        yield from (f"        without {name}: {reason}" for name, reason in case.left_out)
    yield from (
        f"skip    {gap.subject}: no {display(gap.target)} is made; {gap.reason}" for gap in cohort.plan.unserved
    )
    yield from (f"score   {check.others[-1].path.as_posix()}" for check in cohort.waiting_checks())
    yield from (f"ignore  {name}: {reason}" for name, reason in cohort.plan.ignored)
    count = sum(len(case.targets) for case in waiting if not case.problem)
    yield f"Would make {count} and keep {len(kept)}. Nothing was written."


def plan_notes(plan: Plan) -> Iterator[str]:
    yield from unused_lines(plan.ignored)
    if count := sum(len(case.targets) for case in plan.cases if case.left_out):
        yield f"results that leave out one of their subject's scans: {count}; the summary says which and why"
    if plan.channels:
        yield f"channels: {', '.join(f'{at:04} {display(contrast)}' for at, contrast in enumerate(plan.channels))}"
    if plan.without_t1c:
        yield f"subjects without T1c: {len(plan.without_t1c)}; it is a guess, so it is made only if --fill names it"


def record_lines(record: Record, noted: set[str]) -> Iterator[str]:
    """Each kind of note is told once, and added to `noted`. Doubts are left to the summary, where the picture is."""
    if record.status == FAILED:
        yield f"failed: {record.source}: {record.reason}"
    for note in record.notes:
        if (kind := re.sub(r"[\d.]+", "", note)) not in noted:
            noted.add(kind)
            yield f"note: {record.output}: {note}"


def outcome_lines(outcome: Outcome, plan: Plan) -> Iterator[str]:
    if plan.cases or outcome.lacking:
        doubtful = sum(bool(record.doubts) for record in outcome.made + outcome.kept)
        yield f"Made {len(outcome.made)}, kept {len(outcome.kept)}, failed {len(outcome.failed)}; {doubtful} doubtful"
    else:
        yield "Nothing to do: no subject lacks a contrast. To make one anyway, name it with --to."
    yield from (f"Not made: {display(gap.target)} for {gap.subject}; {gap.reason}" for gap in outcome.lacking)
    yield from map(str, outcome.measured)
    yield from (f"Not scored: {record.others[-1]}; {record.reason}" for record in outcome.unscored)
    if superseded := sum(SUPERSEDED in record.doubts for record in outcome.records):
        yield f"Results in the folder whose sources have since changed: {superseded}. Delete them or make them again."
    if outdated := sum(OUTDATED in record.doubts for record in outcome.records):
        yield f"Results of another version of ptrt that this command does not make again: {outdated}"
    if pending := sum(record.status == PENDING for record in outcome.records):
        yield f"{pending} of other shards are pending"
