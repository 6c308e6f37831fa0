"""Does a synthetic contrast serve nnU-Net as well as the real one, and better than a blank or a copy of another?"""

import json
import shutil
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import nibabel as nib
import numpy as np
from typer import Argument, Option

from ptrt.benchmarks import command
from ptrt.benchmarks.nnunet import ENDING, NnUNet, case_name, channel_file
from ptrt.benchmarks.paired_results import PAIRED_TESTS_KEY, by_score, markdown, paired_tests, save_results
from ptrt.evaluation.labels import REGIONS, label_scores
from ptrt.evaluation.statistics import summarise
from ptrt.runtime import Bundle
from ptrt.runtime.catalogue.subjects import Subject, find_subjects
from ptrt.runtime.cohort import Cohort
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import check_output
from ptrt.runtime.core.tasks import CONTRASTS, display
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.comparison import Scores
from ptrt.runtime.imaging.scan import Scan, same_grid

SEGMENTER = "nnunet"
RESULTS = "downstream.json"
ALL_REAL = "all real"
NEAREST = {"t1": "t1c", "t1c": "t1", "t2": "flair", "flair": "t2"}
DICE = [f"{region}_dice" for region in REGIONS]
SCORES = [*DICE, *(f"{region}_hd95" for region in REGIONS)]

Segment = Callable[[Sequence[Path]], list[Path]]
Data = Annotated[Path, Argument(help="A folder that holds train/ and val/.")]
Out = Annotated[Path, Option(help="The folder to write in.")]
Python = Annotated[Path, Option(metavar="FILE", help="The Python of an environment that has nnunetv2.")]


def labelled_subjects(folder: Path) -> list[Subject]:
    subjects = [subject for subject in find_subjects(folder) if subject.scans.keys() >= {*CONTRASTS, LABELS}]
    if not subjects:
        raise InputError(f"{folder}: needs a subject with four contrasts and labels, named like SUBJECT_seg.nii.gz")
    if other := [file for subject in subjects for file in subject.scans.values() if not file.name.endswith(ENDING)]:
        raise InputError(f"{other[0]}: nnU-Net is given {ENDING} files; convert the scans with `ptrt prepare`")
    return subjects


def conditions(contrast: str) -> tuple[str, str, str]:
    """The names for its being synthetic, blank, and a copy of another."""
    name = display(contrast)
    return f"{name} synthetic", f"{name} blank", f"{name} a copy of {display(NEAREST[contrast])}"


def write_cases(subjects: Sequence[Subject], work: Path, model: Path | None, threads: int) -> dict[str, Path]:
    """nnU-Net's input folder for each condition. All start from the same aligned scans."""

    def batch(name: str, cohort: Sequence[dict[str, Path]]) -> Path:
        for number, scans in enumerate(cohort):
            (folder := work / "given" / name / case_name(number)).mkdir(parents=True)
            for contrast, file in scans.items():
                shutil.copyfile(file, folder / f"{folder.name}_{contrast}{ENDING}")
        options: dict[str, Any] = {"fill": ",".join(CONTRASTS), "layout": "nnunet", "model": model, "threads": threads}
        if failed := Cohort(work / "given" / name, work / name, **options).run().failed:
            whose = next(s for n, s in enumerate(subjects) if failed[0].output.startswith(f"{case_name(n)}_"))
            raise InputError(f"{whose.name}: {failed[0].reason}")
        return work / name

    real = batch("real", [{contrast: subject.scans[contrast] for contrast in CONTRASTS} for subject in subjects])
    cases = list(map(case_name, range(len(subjects))))
    folders = {ALL_REAL: real}
    for number, missing in enumerate(CONTRASTS):
        others = [{name: real / channel_file(case, name) for name in CONTRASTS if name != missing} for case in cases]
        made, blank, copied = batch(f"made{number}", others), work / f"blank{number}", work / f"copied{number}"
        for folder, (case, files) in product((blank, copied), zip(cases, others, strict=True)):
            folder.mkdir(exist_ok=True)
            for file in files.values():
                shutil.copyfile(file, folder / file.name)
            nearest, stand_in = files[NEAREST[missing]], folder / channel_file(case, missing)
            if folder is copied:
                shutil.copyfile(nearest, stand_in)
            else:
                like = nib.Nifti1Image.from_filename(nearest)
                nib.Nifti1Image(np.zeros(like.shape, np.uint8), like.affine).to_filename(stand_in)
        folders |= zip(conditions(missing), (made, blank, copied), strict=True)
    return folders


def _scores(predicted: Scan, truth: Scan) -> Scores:
    if not same_grid(predicted, truth):
        raise InputError(f"{truth.name}: is not on the grid of the subject's T1; register it first")
    scores = label_scores(predicted.voxels, truth.voxels, nib.affines.voxel_sizes(truth.affine).tolist())
    return {name: scores[name] for name in SCORES}


def score_downstream(
    subjects: Sequence[Subject], work: Path, segment: Segment, model: Path | None = None, threads: int = 1
) -> dict[str, Any]:
    folders = write_cases(subjects, work, model, threads)
    labelled = dict(zip(folders, segment(list(folders.values())), strict=True))
    rows = []
    for number, subject in enumerate(subjects):
        truth, name = read_scan(subject.scans[LABELS]), f"{case_name(number)}{ENDING}"
        rows.append({condition: _scores(read_scan(folder / name), truth) for condition, folder in labelled.items()})
    return {
        "model": Bundle(model).hash,
        "subjects": [subject.name for subject in subjects],
        "scores": {condition: by_score([row[condition] for row in rows]) for condition in folders},
    }


def downstream_tables(results: dict[str, Any]) -> str:
    scores, training = results["scores"], results["segmenter"]

    def cell(values: list[float]) -> str:
        summary = summarise(values)
        return f"{summary.mean:.1f} ({summary.median:.1f})"

    def tests(reference: str, others: Sequence[str]) -> str:
        return paired_tests({s: {name: scores[name][s] for name in (reference, *others)} for s in DICE}, reference)

    parts = [
        f"nnU-Net {training['nnunet']} with {training['parameters'] / 1e6:.1f} M parameters, trained for "
        f"{training['minutes']:g} minutes ({training['steps']} steps of batch {training['batch']}; "
        f"{training['device']}) on {training['subjects']} subjects. "
        f"Mean (median) over {len(results['subjects'])} held-out subjects; Dice in %, HD95 in mm.",
        markdown(["Input", *SCORES], ([name, *(cell(row[s]) for s in SCORES)] for name, row in scores.items())),
    ]
    groups = list(map(conditions, CONTRASTS))
    if against_real := tests(ALL_REAL, [synthetic for synthetic, *_ in groups]):
        parts += [PAIRED_TESTS_KEY, against_real, *(tests(synthetic, others) for synthetic, *others in groups)]
    return "\n\n".join(parts) + "\n"


def train(
    data: Data,
    out: Out,
    python: Python,
    minutes: Annotated[float, Option(min=0.01, help="How long to train, without preprocessing.")] = 20,
    device: command.Device = command.AUTO,
) -> None:
    """Train nnU-Net on the four real contrasts of DATA/train."""
    segmenter = NnUNet(python, out / SEGMENTER, device.value, granted_threads())
    segmenter.train(labelled_subjects(data / "train"), minutes)
    print(json.dumps(segmenter.training()))


def score(
    data: Data, out: Out, python: Python, model: command.Model = None, device: command.Device = command.AUTO
) -> None:
    """Segment DATA/val, and write downstream.json and its tables."""
    check_output(out / RESULTS, overwrite=True)
    segmenter = NnUNet(python, out / SEGMENTER, device.value, granted_threads())
    subjects, training = labelled_subjects(data / "val"), segmenter.training()
    segmenter.check()
    with TemporaryDirectory(dir=out) as work:
        results = score_downstream(subjects, Path(work), segmenter.segment, model, segmenter.threads)
    results = {"segmenter": training, **results}
    save_results(out / RESULTS, results, tables := downstream_tables(results))
    print(tables, end="")


def table(results: Path) -> None:
    """Print the tables of saved results."""
    print(command.read_results(results, downstream_tables)[1], end="")


def main(arguments: Sequence[str] | None = None) -> None:
    command.run(train, score, table, arguments=arguments)


if __name__ == "__main__":
    main()
