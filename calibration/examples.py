"""Real slices to calibrate on, and others to judge by."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptrt.runtime.catalogue.exams import read_real_exam
from ptrt.runtime.catalogue.subjects import Subject, subject_groups
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.slices import Slices, joined

CALIBRATION_SUBJECTS, GATE_SUBJECTS = 16, 8
# For each task: the fewest slices and the most. Between these, all tasks together get as many as six would.
CALIBRATION_SLICES, GATE_SLICES = (16, 32), (16, 64)
MOST_SLICES_EACH = 8
EXTREME = 1.7  # in a source, four deviations above the mean


class Example(NamedTuple):
    """Some slices of one subject's sources, and the same slices of the real target."""

    slices: Slices
    real: np.ndarray


class Examples:
    """The same few slices of each contrast of some subjects."""

    def __init__(
        self,
        subjects: list[Subject],
        network: Network,
        limits: tuple[int, int],
        threads: int,
        *,
        extremes: bool = False,
    ) -> None:
        wanted = int(np.clip(6 * limits[1] // len(network.tasks), *limits))
        count = min(MOST_SLICES_EACH, -(-wanted // len(subjects)))
        # Each subject gives other heights, so that together they cover the brain.
        phases = (0.5 + 0.382 * np.arange(len(subjects))) % 1
        with ThreadPoolExecutor(min(threads, 4)) as pool:
            extreme = [extremes and (count > 1 or turn % 2 == 0) for turn in range(len(subjects))]
            self._subjects = list(pool.map(partial(_load, network, count), subjects, phases, extreme))

    def of(self, task: Task) -> list[Example]:
        examples = []
        for scans in self._subjects:
            if scans.keys() >= task.contrasts:
                first, *further = (scans[source].slices for source in task.sources)
                if first.mask.any():
                    examples.append(Example(joined(first, further, first.mask), scans[task.target].real))
        return examples


def load_examples(data: Path, network: Network, threads: int) -> tuple[Examples, Examples]:
    """To calibrate on, and to judge by. They share no patient; train/ and val/ folders decide which is which."""

    def tasks_served(subject: Subject) -> int:
        return sum(subject.scans.keys() >= task.contrasts for task in network.tasks)

    groups = [list(filter(tasks_served, group)) for group in subject_groups(data)]
    patients = list(dict.fromkeys(subject.patient for subject in groups[-1]))
    judged = set(patients if len(groups) == 2 else patients[1::2])
    fitting = [subject for subject in groups[0] if subject.patient not in judged]
    judging = [subject for subject in groups[-1] if subject.patient in judged]
    if not fitting or not judging:
        raise InputError(
            f"{data}: needs at least two patients with the contrasts of a task, under BraTS or BIDS names: "
            "one to calibrate on, and one to check the result on"
        )

    def fullest(subjects: list[Subject], most: int) -> list[Subject]:
        """Spread over the cohort, with those who serve every task first."""
        least = sorted(map(tasks_served, subjects))[-most:][0]
        ranked = sorted((s for s in subjects if tasks_served(s) >= least), key=tasks_served, reverse=True)
        return ranked[:: -(-len(ranked) // most)] if tasks_served(ranked[0]) == least else ranked[:most]

    return (
        Examples(fullest(fitting, CALIBRATION_SUBJECTS), network, CALIBRATION_SLICES, threads, extremes=True),
        Examples(fullest(judging, GATE_SUBJECTS), network, GATE_SLICES, threads),
    )


def _load(network: Network, count: int, subject: Subject, phase: float, extreme: bool) -> dict[str, Example]:
    exam, _, members, *_ = read_real_exam(subject, network)
    tissue = exam.members[0].slices.mask.sum(axis=(1, 2)).cumsum()
    chosen = np.searchsorted(tissue, (np.arange(count) + phase) / count * tissue[-1], side="right")
    if extreme:  # a range that never saw a bright tumour or vessel would clip one
        chosen[0] = np.argmax(
            sum(np.square((m.slices.centres() - EXTREME).clip(min=0)).sum((1, 2)) for m in members.values())
        )
    chosen = np.unique(chosen)
    return {
        contrast: Example(slices.select(chosen), exam.grid.on_canvas(brain.values(), brain.mask)[chosen])
        for contrast, (brain, slices, *_) in members.items()
    }
