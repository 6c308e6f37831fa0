"""Choosing subjects, and turning each into a block of aligned slices of one fixed size."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ptrt.runtime.catalogue.exams import RealExam, read_real_exam
from ptrt.runtime.catalogue.subjects import Subject, subject_groups
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS, Task
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.imaging.geometry import axial_view
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.slices import between_slices
from ptrt.training.regions import find_regions

CANVAS = (208, 176)
DEPTH = 80
SLICE_MM = 2.0
TISSUE_FLOOR = 0.01
ANY_NETWORK = Network((), steps=1, stride=1, context_slices=1, context_mm=SLICE_MM, croppable=True)


@dataclass(frozen=True)
class Split:
    training: list[Subject]
    validation: list[Subject]
    test: list[Subject]
    incomplete: list[Subject]
    """Left out, since no task can use them."""


def can_teach(subject: Subject, task: Task) -> bool:
    return subject.scans.keys() >= task.contrasts


def may_bound(subject: Subject, task: Task) -> bool:
    """Whether it can show what a FLAIR is not, should its labels turn out to be empty."""
    return task.target == "flair" and task.sources == ("t1",) and subject.scans.keys() >= {"t1", LABELS}


def split_subjects(
    root: Path, shares: tuple[float, float], tasks: list[Task], earlier: dict[str, list[str]] | None = None
) -> Split:
    """Follow train/ and val/ folders if both exist, else split by a hash of each patient's name.

    `earlier` holds the names in each part of a run that is being resumed. If they are all still there, it stands.
    """
    groups = subject_groups(root)
    paired = [[subject for subject in group if any(can_teach(subject, task) for task in tasks)] for group in groups]
    taught_by = {subject.name for subject in paired[0]}
    bounding = [s for s in groups[0] if s.name not in taught_by and any(may_bound(s, task) for task in tasks)]
    used = {subject.name for group in (*paired, bounding) for subject in group}
    incomplete = [subject for group in groups for subject in group if subject.name not in used]
    by_name = {subject.name: subject for group in groups for subject in group}
    kept = [earlier[part] for part in ("training", "validation", "test")] if earlier else []
    if kept and by_name.keys() == {name for names in (earlier or {}).values() for name in names}:
        parts = [[by_name[name] for name in names] for names in kept]
        return Split(parts[0], parts[1], parts[2], [by_name[name] for name in (earlier or {})["incomplete"]])
    if len(groups) == 2:
        split = Split(paired[0], paired[1], [], incomplete)
    else:
        patients = sorted({s.patient for s in paired[0]}, key=lambda name: hashlib.sha256(name.encode()).digest())
        validation = max(1, round(shares[0] * len(patients)))
        held_out = validation + round(shares[1] * len(patients))
        sides = map(set, (patients[held_out:], patients[:validation], patients[validation:held_out]))
        training, *others = ([subject for subject in paired[0] if subject.patient in part] for part in sides)
        split = Split(training, others[0], others[1], incomplete)
        bounding = [subject for subject in bounding if subject.patient not in patients[:held_out]]
    if not split.training or not split.validation:
        raise InputError(
            f"{root}: needs one subject to train on and one to validate on, each with two contrasts or more, "
            "named like SUBJECT_t1.nii.gz or SUBJECT-t1n.nii.gz"
        )
    split.training.extend(bounding)
    if shared := {subject.patient for subject in split.training} & {subject.patient for subject in split.validation}:
        raise InputError(f"{root}: {min(shared)} is in both train/ and val/; keep it in one")
    return split


@dataclass(frozen=True)
class Block:
    planes: np.ndarray
    """[depth, contrast + 1, *CANVAS], 2 mm apart.

    Each contrast is over its brain's median, and zero outside the brain or if missing. The last holds the regions.
    """
    levels: np.ndarray
    """[contrast, 3]: mean, standard deviation and 99.9th percentile, on that scale."""
    present: np.ndarray
    """[contrast]."""
    healthy: bool
    """Whether it has a label file with no label in it."""
    left_out: list[str]


def load_block(subject: Subject, depth: int, phase: int = 0) -> Block:
    return block_of(read_real_exam(subject, ANY_NETWORK, with_labels=True), depth, phase)


def block_of(real: RealExam, depth: int, phase: int = 0) -> Block:
    """Slices around the brain's centre, or with depth 1 the scan's middle slice. `phase` picks odd or even slices."""
    exam, scans, members, labels, left_out = real.exam, real.scans, real.members, real.labels, real.left_out
    first, brain = next(iter(scans.values())), exam.brain
    volumes, levels = {}, np.ones((len(CONTRASTS), 3), np.float32)
    for contrast, (own, *_) in members.items():
        median, mean, deviation = own.levels
        if median < deviation / 2:
            raise InputError(f"{scans[contrast].name}: is z-scored or mostly negative; train on the original values")
        volumes[contrast] = (own.values() / median).clip(TISSUE_FLOOR, 16), own.mask
        peak = np.percentile(volumes[contrast][0][:, ::2, ::2][own.mask[:, ::2, ::2]], 99.9)
        levels[CONTRASTS.index(contrast)] = mean / median, deviation / median, peak
    labelled = None if labels is None else labels > 0
    if labelled is not None:
        volumes[LABELS] = labelled[brain.box].astype(np.float32), labelled[brain.box] & brain.mask

    stacks, slice_mm = [canvas_planes(exam.grid, *volume) for volume in volumes.values()], exam.grid.slice_mm
    middle = (len(axial_view(first.voxels, first.affine)) // 2 - brain.box[0].start) * brain.spacing[0] / slice_mm
    centre = middle if depth == 1 else len(stacks[0]) // 2 + phase
    wanted = centre + (np.arange(depth) - depth // 2) * SLICE_MM / slice_mm
    images = {kind: _slices_at(stack, wanted, slice_mm) for kind, stack in zip(volumes, stacks, strict=True)}

    blank = np.zeros((depth, *CANVAS), np.float32)
    tumour = images.pop(LABELS, blank) > 0
    regions = find_regions(images, tumour)
    planes = np.stack([*(images.get(contrast, blank) for contrast in CONTRASTS), regions], axis=1, dtype=np.float16)
    present = np.array([contrast in images for contrast in CONTRASTS])
    return Block(planes, levels, present, healthy=labelled is not None and not labelled.any(), left_out=left_out)


def _slices_at(volume: np.ndarray, positions: np.ndarray, slice_mm: float) -> np.ndarray:
    """The nearest slices, or where slices are thick a blend of two. Past the ends they are empty."""
    padded, thick = np.pad(volume, [(1, 1), (0, 0), (0, 0)]), slice_mm > 1.25 * SLICE_MM
    at = ((positions if thick else np.floor(positions + 0.5)) + 1).clip(0, len(padded) - 1)
    return np.stack([between_slices(padded[int(z)], padded[math.ceil(z)], z % 1) for z in at])


def canvas_planes(grid: Grid, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """From the brain's box to [N, *CANVAS]: onto the runtime's own grid, and then centred by padding or cropping."""
    planes = grid.on_canvas(values, mask, TISSUE_FLOOR)
    spare = np.subtract(CANVAS, planes.shape[1:])
    planes = np.pad(planes, [(0, 0), *((n // 2, n - n // 2) for n in spare.clip(min=0))])
    top, left = (-spare).clip(min=0) // 2
    return planes[:, top : top + CANVAS[0], left : left + CANVAS[1]]
