"""Real slices to calibrate on, and others to judge by."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ptrt.runtime.catalogue.subjects import Subject, subject_groups
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.formats.volumes import read_real_scans
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.geometry import axial_view
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.slices import Slices

CALIBRATION_SUBJECTS, CALIBRATION_SLICES = 16, 32
GATE_SUBJECTS, GATE_SLICES_EACH = 8, 8


@dataclass(frozen=True)
class Example:
    """Some slices of one scan, and the same slices of the subject's real contrasts."""

    slices: Slices
    real: dict[str, np.ndarray]


Examples = dict[str, list[Example]]
"""By source contrast."""


def load_examples(data: Path, network: Network, threads: int) -> tuple[Examples, Examples]:
    """To calibrate on, and to judge by. They share no subject; train/ and val/ folders decide which is which."""
    contrasts = sorted({contrast for task in network.tasks for contrast in task})
    groups = [[s for s in group if s.scans.keys() >= set(contrasts)] for group in subject_groups(data)]
    fitting, judging = groups if len(groups) == 2 else (groups[0][::2], groups[0][1::2])
    judged = {subject.name for subject in judging}
    fitting = [subject for subject in fitting if subject.name not in judged]
    if not fitting or not judging:
        raise InputError(
            f"{data}: needs at least two subjects with {', '.join(contrasts).upper()} under BraTS or BIDS names: "
            "one to calibrate on, and one to check the result on"
        )

    def load(subjects: list[Subject], most: int, slices_each: int | None) -> Examples:
        chosen = subjects[:: -(-len(subjects) // most)]
        count = slices_each or min(8, -(-CALIBRATION_SLICES // len(chosen)))
        # Each subject gives other heights, so that together they cover the brain.
        phases = (0.5 + 0.382 * np.arange(len(chosen))) % 1
        with ThreadPoolExecutor(min(threads, 4)) as pool:
            loaded = list(pool.map(lambda s, p: _examples(s, contrasts, network, count, p), chosen, phases))
        return {contrast: [examples[contrast] for examples in loaded] for contrast in contrasts}

    return load(fitting, CALIBRATION_SUBJECTS, None), load(judging, GATE_SUBJECTS, GATE_SLICES_EACH)


def _examples(subject: Subject, contrasts: list[str], network: Network, count: int, phase: float) -> dict[str, Example]:
    scans = dict(zip(contrasts, read_real_scans([subject.scans[contrast] for contrast in contrasts]), strict=True))
    examples = {}
    for contrast, scan in scans.items():
        brain = find_brain(scan)
        prepared = Grid(scan, brain, network)
        tissue = prepared.slices.mask.sum(axis=(1, 2)).cumsum()
        chosen = np.unique(np.searchsorted(tissue, (np.arange(count) + phase) / count * tissue[-1], side="right"))
        real = {
            name: prepared.on_canvas(np.nan_to_num(axial_view(other.voxels, other.affine)[brain.box].astype("f4")))[
                chosen
            ]
            for name, other in scans.items()
            if name != contrast
        }
        examples[contrast] = Example(prepared.slices.select(chosen), real)
    return examples
