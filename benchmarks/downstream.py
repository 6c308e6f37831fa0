"""Does a synthetic contrast serve a tumour segmenter as well as the real one, and better than none?"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from tqdm import tqdm
from typer import Argument, Option

from ptrt.benchmarks import command, segmenter
from ptrt.benchmarks.paired_results import PAIRED_TESTS_KEY, by_score, markdown, paired_tests, save_results
from ptrt.evaluation.labels import label_scores
from ptrt.evaluation.statistics import summarise
from ptrt.runtime import Synthesizer
from ptrt.runtime.catalogue.subjects import Subject, find_subjects
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.tasks import PAPER_TASKS, UNENHANCED, Task, display
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.comparison import Scores
from ptrt.runtime.synthesis import made_from
from ptrt.training.loop import choose_device

SEGMENTER = "segmenter.safetensors"
RESULTS = "downstream.json"
ALL_REAL = "all real"
SCORES = [f"{region}_{metric}" for region in segmenter.SEGMENTED for metric in ("dice", "hd95")]

Synthesise = Callable[[Path, Task], SpatialImage]
Data = Annotated[Path, Argument(help="A folder that holds train/ and val/.")]
Out = Annotated[Path, Option(help="The folder to write in.")]


def labelled_subjects(folder: Path) -> list[Subject]:
    subjects = [subject for subject in find_subjects(folder) if subject.scans.keys() >= {*UNENHANCED, LABELS}]
    if not subjects:
        raise InputError(f"{folder}: needs a subject with T1, T2, FLAIR and labels, named like SUBJECT_seg.nii.gz")
    return subjects


def conditions(task: Task) -> tuple[str, str]:
    """The names for the task's target being synthetic, and being left out."""
    return made_from(task.target, task.sources), f"no {display(task.target)}"


def score_subject(model: segmenter.Segmenter, subject: Subject, synthesise: Synthesise) -> dict[str, Scores]:
    real, truth, spacing = segmenter.read_subject(subject)

    def scored(images: np.ndarray) -> Scores:
        scores = label_scores(segmenter.segment(model, images, float(spacing[0])), truth, spacing.tolist())
        return {name: scores[name] for name in SCORES}

    scores = {ALL_REAL: scored(real)}
    for task in PAPER_TASKS:
        synthetic = segmenter.standardised(read_scan(synthesise(subject.scans[task.sources[0]], task)))
        for condition, replacement in zip(conditions(task), (synthetic, 0), strict=True):
            images = real.copy()
            images[:, UNENHANCED.index(task.target)] = replacement
            scores[condition] = scored(images)
    return scores


def score_downstream(data: Path, weights: Path, synthesise: Synthesise, device: str = "auto") -> dict[str, Any]:
    (model, training), subjects = segmenter.load_segmenter(weights), labelled_subjects(data / "val")
    model.to(choose_device(device))
    rows = [score_subject(model, subject, synthesise) for subject in tqdm(subjects, disable=None)]
    return {
        "segmenter": training,
        "subjects": [subject.name for subject in subjects],
        "scores": {condition: by_score([row[condition] for row in rows]) for condition in rows[0]},
    }


def downstream_tables(results: dict[str, Any]) -> str:
    scores, training = results["scores"], results["segmenter"]

    def cell(values: list[float]) -> str:
        summary = summarise(values)
        return f"{summary.mean:.1f} ({summary.median:.1f})"

    def tests(reference: str, others: Sequence[str]) -> str:
        return paired_tests({s: {name: scores[name][s] for name in (reference, *others)} for s in SCORES}, reference)

    parts = [
        f"A stand-in for nnU-Net, trained for {training['steps']} steps of batch {training['batch']} on "
        f"{training['subjects']} subjects ({training['device']}). "
        f"Mean (median) over {len(results['subjects'])} held-out subjects; Dice in %, HD95 in mm.",
        markdown(["Input", *SCORES], ([name, *(cell(row[s]) for s in SCORES)] for name, row in scores.items())),
    ]
    pairs = [conditions(task) for task in PAPER_TASKS]
    if against_real := tests(ALL_REAL, [name for pair in pairs for name in pair]):
        parts += [PAIRED_TESTS_KEY, against_real, *(tests(left_out, [synthetic]) for synthetic, left_out in pairs)]
    return "\n\n".join(parts) + "\n"


def train(
    data: Data,
    out: Out,
    steps: Annotated[int, Option(min=1)] = 2000,
    device: command.Device = command.AUTO,
    seed: int = 0,
) -> None:
    """Train the segmenter on DATA/train, and write segmenter.safetensors."""
    check_output(out / SEGMENTER, overwrite=True)
    subjects = labelled_subjects(data / "train")
    model, training = segmenter.train_segmenter(subjects, steps, choose_device(device.value), seed)
    write_bytes(out / SEGMENTER, segmenter.pack_segmenter(model, training))
    print(json.dumps(training))


def score(
    data: Data,
    out: Out,
    weights: Annotated[Path | None, Option("--segmenter", help=f"[default: {SEGMENTER} in --out]")] = None,
    model: command.Model = None,
    device: command.Device = command.AUTO,
) -> None:
    """Segment DATA/val, and write downstream.json and its tables."""
    check_output(out / RESULTS, overwrite=True)
    with Synthesizer(model) as synthesizer:

        def synthesise(path: Path, task: Task) -> SpatialImage:
            return synthesizer.run(path, source=task.sources[0], target=task.target).image

        results = score_downstream(data, weights or out / SEGMENTER, synthesise, device.value)
    save_results(out / RESULTS, {"model": synthesizer.bundle.hash, **results})
    tables = downstream_tables(results)
    write_bytes((out / RESULTS).with_suffix(".md"), tables.encode())
    print(tables, end="")


def table(results: Path) -> None:
    """Print the tables of saved results."""
    print(command.read_results(results, downstream_tables)[1], end="")


def main(arguments: Sequence[str] | None = None) -> None:
    command.run(train, score, table, arguments=arguments)


if __name__ == "__main__":
    main()
