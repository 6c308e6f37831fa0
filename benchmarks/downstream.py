"""Does a synthetic contrast serve a tumour segmenter as well as the real one, and better than none?"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from tqdm import tqdm

from ptrt.benchmarks import segmenter
from ptrt.benchmarks.paired_results import PAIRED_TESTS_KEY, by_score, markdown, paired_tests, save_results
from ptrt.evaluation.labels import label_scores
from ptrt.evaluation.metrics import Scores
from ptrt.evaluation.statistics import summarise
from ptrt.runtime import Synthesizer
from ptrt.runtime.catalogue.subjects import Subject, find_subjects
from ptrt.runtime.core.errors import InputError, Refusal
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.tasks import CONTRASTS, PAPER_TASKS, Task
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_scan
from ptrt.training.loop import choose_device

SEGMENTER = "segmenter.safetensors"
RESULTS = "downstream.json"
ALL_REAL = "all real"
SCORES = [f"{region}_{metric}" for region in segmenter.SEGMENTED for metric in ("dice", "hd95")]

Synthesise = Callable[[Path, Task], SpatialImage]


def labelled_subjects(folder: Path) -> list[Subject]:
    subjects = [subject for subject in find_subjects(folder) if subject.scans.keys() >= {*CONTRASTS, LABELS}]
    if not subjects:
        raise InputError(f"{folder}: needs a subject with T1, T2, FLAIR and labels, named like SUBJECT_seg.nii.gz")
    return subjects


def conditions(task: Task) -> tuple[str, str]:
    """The names for the task's target being synthetic, and being left out."""
    return f"{task.target.upper()} from {task.source.upper()}", f"no {task.target.upper()}"


def score_subject(model: segmenter.Segmenter, subject: Subject, synthesise: Synthesise) -> dict[str, Scores]:
    real, truth, spacing = segmenter.read_subject(subject)

    def score(images: np.ndarray) -> Scores:
        scores = label_scores(segmenter.segment(model, images, float(spacing[0])), truth, spacing.tolist())
        return {name: scores[name] for name in SCORES}

    scores = {ALL_REAL: score(real)}
    for task in PAPER_TASKS:
        synthetic = segmenter.standardised(read_scan(synthesise(subject.scans[task.source], task)))
        for condition, replacement in zip(conditions(task), (synthetic, 0), strict=True):
            images = real.copy()
            images[:, CONTRASTS.index(task.target)] = replacement
            scores[condition] = score(images)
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


def _train(options: argparse.Namespace) -> None:
    if options.steps < 1:
        raise InputError("--steps: give at least one step")
    check_output(options.out / SEGMENTER, overwrite=True)
    subjects, device = labelled_subjects(options.data / "train"), choose_device(options.device)
    model, training = segmenter.train_segmenter(subjects, options.steps, device, options.seed)
    write_bytes(options.out / SEGMENTER, segmenter.pack_segmenter(model, training))
    print(json.dumps(training))


def _score(options: argparse.Namespace) -> None:
    check_output(options.out / RESULTS, overwrite=True)
    with Synthesizer(options.model) as synthesizer:

        def synthesise(path: Path, task: Task) -> SpatialImage:
            return synthesizer.run(path, source=task.source, target=task.target).image

        weights = options.segmenter or options.out / SEGMENTER
        results = score_downstream(options.data, weights, synthesise, options.device)
    save_results(options.out / RESULTS, {"model": synthesizer.bundle.hash, **results})
    tables = downstream_tables(results)
    write_bytes((options.out / RESULTS).with_suffix(".md"), tables.encode())
    print(tables, end="")


def _table(options: argparse.Namespace) -> None:
    print(downstream_tables(json.loads(options.results.read_bytes())), end="")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ptrt.benchmarks.downstream", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    train = commands.add_parser("train", help=f"train the segmenter on DATA/train, and write {SEGMENTER}")
    score = commands.add_parser("score", help=f"segment DATA/val, and write {RESULTS} and its tables")
    for command in (train, score):
        command.add_argument("data", type=Path, help="a folder that holds train/ and val/")
        command.add_argument("--out", type=Path, required=True, help="the folder to write in")
        command.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="the segmenter's")
    train.add_argument("--steps", type=int, default=2000)
    train.add_argument("--seed", type=int, default=0)
    score.add_argument("--segmenter", type=Path, help=f"default: {SEGMENTER} in --out")
    score.add_argument("--model", type=Path, metavar="BUNDLE", help="default: the bundled model")
    commands.add_parser("table", help="print the tables of saved results").add_argument("results", type=Path)
    options = parser.parse_args(arguments)
    try:
        {"train": _train, "score": _score, "table": _table}[options.command](options)
    except (Refusal, OSError, json.JSONDecodeError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
