"""A case whose real scans are results too. They are stripped and aligned first, and the rest is made from those."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ptrt.runtime.catalogue.exams import read_real_exam
from ptrt.runtime.catalogue.subjects import subject_of
from ptrt.runtime.cohort.planning import Case
from ptrt.runtime.core.tasks import display
from ptrt.runtime.doubts import doubts_of_scan
from ptrt.runtime.formats.sources import Source
from ptrt.runtime.imaging.exam import FULL_COVERAGE
from ptrt.runtime.imaging.plausibility import check_magnitude
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.job import Job
from ptrt.runtime.synthesis import Timings
from ptrt.runtime.synthesizer import Synthesizer


def aligned_job(synthesizer: Synthesizer, root: Path, case: Case, timings: Timings) -> Job:
    with timings.of("prepare"):
        subject = subject_of(root, case.scans, case.masks)
        exam = read_real_exam(subject, synthesizer.bundle.network, threads=synthesizer.threads).complete()
        if case.is_check:
            check_magnitude(exam.scans[case.targets[0]])
        first, *further = (Source(exam.stripped(contrast), None, contrast, None, ()) for contrast in exam.scans)
    first = replace(first, mask=exam.mask(), notes=tuple(exam.moves()))
    job = synthesizer.prepare(first, others=[(None, source) for source in further], timings=timings)
    return replace(job, skull_stripped=exam.exam.brain.stripped)


def real_channel(job: Job, contrast: str) -> tuple[Scan, list[str], dict[str, Any]]:
    """The scan, its doubts, and as much of a synthesis's report as applies to it."""
    placed = job.scans[job.sources.index(contrast)]
    doubts = doubts_of_scan(placed)
    if placed.coverage < FULL_COVERAGE:
        doubts.append(f"the {display(contrast)} covers {placed.coverage:.0%} of the brain, and is 0 in the rest")
    report = {
        "source": contrast,
        "source_basis": placed.identity.basis,
        "source_probability": round(placed.identity.probability, 3),
        "skull_stripped": job.skull_stripped,
        "brain_ml": job.brain_ml,
        "notes": [*doubts, *job.scans[0].given.notes],
        "timings": dict(job.timings),
    }
    return placed.given.scan, doubts, report
