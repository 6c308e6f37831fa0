"""The model card's figures: every direction on every subject of a folder, through the default path.

python -m ptrt.benchmarks.quality DATA [--model BUNDLE] [--samples N]
"""

import argparse
from pathlib import Path

import numpy as np

from ptrt.evaluation.metrics import image_scores
from ptrt.evaluation.uncertainty import error_ranking
from ptrt.runtime import Synthesizer
from ptrt.runtime.catalogue.subjects import Subject, find_subjects
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.formats.volumes import read_real_scans
from ptrt.runtime.imaging.geometry import axial_view


def subject_scores(synthesizer: Synthesizer, subject: Subject, task: Task, samples: int | None) -> dict[str, float]:
    source, real = read_real_scans([subject.scans[contrast] for contrast in task])
    made = synthesizer.run(subject.scans[task.source], source=task.source, target=task.target, samples=samples)

    def ras(voxels: object, affine: np.ndarray = source.affine) -> np.ndarray:
        return axial_view(np.asarray(voxels, np.float32), affine).T

    image, truth = ras(made.image.dataobj), ras(real.voxels, real.affine)
    scores = image_scores(image, truth)
    if made.deviation is not None:
        scores |= error_ranking(image, ras(made.deviation.dataobj), truth, ras(source.voxels))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--samples", type=int, help="score the mean of this many draws, and their deviation")
    parser.add_argument("--tasks", nargs="+", type=Task.from_key, metavar="t1-t2")
    options = parser.parse_args()
    subjects = find_subjects(options.data)
    with Synthesizer(options.model) as synthesizer:
        for task in options.tasks or synthesizer.bundle.network.tasks:
            paired = [subject for subject in subjects if subject.scans.keys() >= set(task)]
            rows = [subject_scores(synthesizer, subject, task, options.samples) for subject in paired]
            means = (f"{key} {np.mean([row[key] for row in rows]):.3f}" for key in (rows[0] if rows else ()))
            print(f"{task}, {len(rows)} subjects:", *means, flush=True)


if __name__ == "__main__":
    main()
