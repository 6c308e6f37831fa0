"""The model card's figures: each task of a bundle on each subject of a folder, through the default path."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from tqdm import tqdm
from typer import Argument, Exit, Option

from ptrt.benchmarks import command
from ptrt.benchmarks.paired_results import by_score, save_results
from ptrt.benchmarks.quality_tables import quality_table, summary
from ptrt.evaluation.lesions import bright_ml
from ptrt.evaluation.loading import in_ras, read_volume
from ptrt.evaluation.study import in_threads
from ptrt.evaluation.truth import Truth
from ptrt.evaluation.uncertainty import error_ranking
from ptrt.runtime import Synthesizer
from ptrt.runtime.catalogue.subjects import Subject, find_subjects
from ptrt.runtime.core.choices import MAX_SAMPLES
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.network import DEVIATION
from ptrt.runtime.core.tasks import CONTRASTS, Task
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.formats.volumes import is_synthetic
from ptrt.runtime.imaging.comparison import Scores
from ptrt.runtime.job import Job

RESULTS = "quality.json"
SCORING_THREADS = 2  # one scores while the other's network has every core


def can_score(subject: Subject, task: Task) -> bool:
    """A FLAIR's largest bright region needs no real FLAIR, and tells most about healthy people."""
    return subject.scans.keys() >= set(task.sources) and (task.target in subject.scans or task.target == "flair")


class Exam:
    """A subject's scans, read once for all tasks."""

    def __init__(self, synthesizer: Synthesizer, subject: Subject, tasks: Sequence[Task], samples: int | None) -> None:
        self._synthesizer, self._samples = synthesizer, samples
        self.ran_on: set[str] = set()
        needed = {contrast for task in tasks for contrast in (*task.sources, task.target)} & subject.scans.keys()
        self._given = {contrast: read_source(subject.scans[contrast]) for contrast in CONTRASTS if contrast in needed}
        scans = [given.scan for given in self._given.values()]
        if synthetic := [scan.name for scan in scans if is_synthetic(scan.image)]:
            raise InputError(f"{synthetic[0]}: is synthetic; use real scans only")
        first = in_ras(scans[0])
        self._scans = {contrast: in_ras(given.scan, first) for contrast, given in self._given.items()}
        labels = read_volume(subject.scans[LABELS], first).voxels if LABELS in subject.scans else None
        self._truths = {target: Truth(self._scans[target], labels) for target in needed & {t.target for t in tasks}}

    def prepare(self, sources: Sequence[str]) -> Job:
        """As `ptrt synth` would, so that the target's mask cannot help. IN is the first of T1, T1c, T2 and FLAIR."""
        (source, given), *others = (pair for pair in self._given.items() if pair[0] in sources)
        return self._synthesizer.prepare(given, others=others, source=source)

    def scores(self, job: Job, task: Task) -> Scores:
        truth = self._truths.get(task.target)
        sd = bool(truth and not self._samples and DEVIATION in self._synthesizer.bundle.network.outputs)
        made = self._synthesizer.finish(job, target=task.target, sd=sd, samples=self._samples)
        self.ran_on.add(f"{made.backend} {made.precision}")

        def ras(image: SpatialImage) -> np.ndarray:
            scan = made.input.scan
            return in_ras(replace(scan, voxels=np.asarray(image.dataobj).reshape(scan.voxels.shape))).voxels

        image = ras(made.image)
        scores: Scores = {"doubted": float(bool(made.doubts))}
        if made.least_certain:
            scores["peak_deviation"] = made.least_certain["error"]
        if truth is None:
            return scores | {"bright_ml": bright_ml(image, made.input.scan.affine)}
        scores |= truth.compare(image).scores() | truth.lesion_scores(image)
        if made.deviation is not None:
            scores |= error_ranking(image, ras(made.deviation), truth.real.voxels, self._scans[task.sources[0]].voxels)
        return scores


def subject_scores(synthesizer: Synthesizer, subject: Subject, task: Task, samples: int | None = None) -> Scores:
    exam = Exam(synthesizer, subject, [task], samples)
    return exam.scores(exam.prepare(task.sources), task)


def _score_subject(
    synthesizer: Synthesizer, subject: Subject, tasks: list[Task], samples: int | None, ran_on: set[str]
) -> dict[Task, Scores | InputError]:
    try:
        exam = Exam(synthesizer, subject, tasks, samples)
    except InputError as error:
        return dict.fromkeys(tasks, error)

    def score_group(sources: frozenset[str]) -> dict[Task, Scores | InputError]:
        group = [task for task in tasks if set(task.sources) == sources]
        outcomes: dict[Task, Scores | InputError] = {}
        try:
            job = exam.prepare(group[0].sources)
            for task in group:
                outcomes[task] = exam.scores(job, task)
        except InputError as error:
            return {task: outcomes.get(task, error) for task in group}
        return outcomes

    groups = list(dict.fromkeys(frozenset(task.sources) for task in tasks))
    scored = in_threads(score_group, groups, min(SCORING_THREADS, synthesizer.threads))
    ran_on |= exam.ran_on
    return {task: outcome for group in scored for task, outcome in group.items()}


def measure(
    synthesizer: Synthesizer, data: Path, tasks: Sequence[Task] = (), samples: int | None = None
) -> dict[str, Any]:
    """With no `tasks`, all of the bundle's that a subject has the scans for. A refused scan is listed as failed."""
    subjects, known = find_subjects(data), synthesizer.bundle.network.tasks
    tasks = [_bundle_task(task, known) for task in tasks]
    for task in tasks:
        if not any(can_score(subject, task) for subject in subjects):
            raise InputError(f"{data}: no subject has the scans for {task}; leave it out of --tasks")
    rows: dict[Task, dict[str, Scores]] = {task: {} for task in tasks or known}
    failed: list[dict[str, str]] = []
    ran_on: set[str] = set()
    for subject in tqdm(subjects, unit="subject", leave=False, disable=None):
        possible = [task for task in rows if can_score(subject, task)]
        for task, outcome in (
            _score_subject(synthesizer, subject, possible, samples, ran_on).items() if possible else ()
        ):
            if isinstance(outcome, InputError):
                failed.append({"subject": subject.name, "task": task.key, "reason": str(outcome)})
            else:
                rows[task][subject.name] = outcome
    if not any(rows.values()):
        reason = failed[0]["reason"] if failed else "it needs subjects with files named like SUBJECT_t1.nii.gz"
        raise InputError(f"nothing to score in {data}: {reason}")
    by_task = {task.key: _task_results(scored) for task, scored in rows.items() if scored}
    return {
        "model": synthesizer.bundle.hash,
        "ran_on": sorted(ran_on),
        "samples": samples,
        "tasks": by_task,
        "failed": failed,
    }


def _bundle_task(asked: Task, known: Sequence[Task]) -> Task:
    """Its sources may come in any order."""
    for task in known:
        if (sorted(task.sources), task.target) == (sorted(asked.sources), asked.target):
            return task
    raise InputError(f"there is no task {asked.key}; choose from {', '.join(task.key for task in known)}")


def _task_results(subjects: dict[str, Scores]) -> dict[str, Any]:
    blank = {name: math.nan for scores in subjects.values() for name in scores}
    columns = by_score([blank | scores for scores in subjects.values()])
    return {"summary": summary(columns), "subjects": list(subjects), "scores": columns}


def quality(
    data: Annotated[Path, Argument(help="Subjects with BraTS names, and their labels if there are any.")],
    out: Annotated[Path | None, Option(help=f"The folder for {RESULTS} and its table.")] = None,
    model: command.Model = None,
    tasks: Annotated[list[str] | None, Option(metavar="t1+flair-t2...", help="[default: all of the bundle's]")] = None,
    samples: Annotated[
        int | None, Option(min=1, max=MAX_SAMPLES, help="Score one draw, or the mean and deviation of more.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, help="[default: all that this job was granted]")] = None,
) -> None:
    """Score a bundle's tasks on every subject of a folder, and print the model card's table."""
    if out:
        check_output(out / RESULTS, overwrite=True)
    with Synthesizer(model, threads=threads) as synthesizer:
        results = measure(synthesizer, data, [Task.from_key(key.lower()) for key in tasks or ()], samples)
    table = quality_table(results)
    if out:
        save_results(out / RESULTS, results)
        write_bytes((out / RESULTS).with_suffix(".md"), table.encode())
    print(table, end="")
    for failure in results["failed"]:
        print("ptrt: failed: {task} of {subject}: {reason}".format(**failure), file=sys.stderr)
    if results["failed"]:
        raise Exit(command.SOME_FAILED)


def main(arguments: Sequence[str] | None = None) -> None:
    command.run(quality, arguments=arguments, lists=["--tasks"])


if __name__ == "__main__":
    main()
