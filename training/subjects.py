"""Choosing subjects, and turning each into a block of aligned slices of one fixed size."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ptrt.runtime.brain import find_brain
from ptrt.runtime.contrasts import CONTRASTS
from ptrt.runtime.datasets import Subject, subject_groups
from ptrt.runtime.errors import InputError
from ptrt.runtime.geometry import axial_view, model_shape, resample_inside
from ptrt.runtime.scans import read_real_scans

CANVAS = (208, 176)
DEPTH = 80
SLICE_MM = 2.0
TISSUE_FLOOR = 0.01


@dataclass(frozen=True)
class Split:
    training: list[Subject]
    validation: list[Subject]
    test: list[Subject]
    incomplete: list[Subject]
    """Left out, for lack of a contrast."""


def split_subjects(root: Path, shares: tuple[float, float]) -> Split:
    """Follow train/ and val/ folders if both exist, else split by a hash of each subject's name."""
    groups = subject_groups(root)
    complete = [[subject for subject in group if subject.scans.keys() >= set(CONTRASTS)] for group in groups]
    incomplete = [subject for group in groups for subject in group if not subject.scans.keys() >= set(CONTRASTS)]
    if len(groups) == 2:
        split = Split(complete[0], complete[1], [], incomplete)
    else:
        ranked = sorted(complete[0], key=lambda subject: hashlib.sha256(subject.name.encode()).digest())
        validation = max(1, round(shares[0] * len(ranked)))
        held_out = validation + round(shares[1] * len(ranked))
        split = Split(ranked[held_out:], ranked[:validation], ranked[validation:held_out], incomplete)
    if not split.training or not split.validation:
        raise InputError(
            f"{root}: needs one subject to train on and one to validate on, each with T1, T2 and FLAIR, "
            "named like SUBJECT_t1.nii.gz or SUBJECT-t1n.nii.gz"
        )
    if shared := {subject.name for subject in split.training} & {subject.name for subject in split.validation}:
        raise InputError(f"{root}: {min(shared)} is in both train/ and val/; keep it in one")
    return split


@dataclass(frozen=True)
class Block:
    planes: np.ndarray
    """[depth, contrast, *CANVAS], 2 mm apart, each contrast over its brain's median, and zero outside it."""
    levels: np.ndarray
    """[contrast, 3]: mean, standard deviation and 99.9th percentile, on that scale."""


def load_block(subject: Subject, depth: int, phase: int = 0) -> Block:
    """Slices around the brain's centre, or with depth 1 the scan's middle slice. `phase` picks odd or even slices."""
    scans = read_real_scans([subject.scans[contrast] for contrast in CONTRASTS])
    brains = [find_brain(scan) for scan in scans]
    spacing = brains[0].spacing
    start = np.min([[side.start for side in brain.box] for brain in brains], axis=0)
    shape = tuple(np.max([[side.stop for side in brain.box] for brain in brains], axis=0) - start)

    middle = len(axial_view(scans[0].voxels, scans[0].affine)) // 2 - start[0]
    centre = middle if depth == 1 else shape[0] // 2 + phase
    wanted = np.floor(centre + (np.arange(depth) - depth // 2) * SLICE_MM / spacing[0] + 0.5).astype(int)
    present = (wanted >= 0) & (wanted < shape[0])

    planes, levels = np.zeros((depth, len(CONTRASTS), *CANVAS), np.float16), []
    for channel, (scan, brain) in enumerate(zip(scans, brains, strict=True)):
        median, mean, deviation = brain.levels
        if median < deviation / 2:
            raise InputError(f"{scan.name}: is z-scored or mostly negative; train on the original intensities")
        volume = np.zeros(shape, np.float32)
        inside = tuple(slice(side.start - at, side.stop - at) for side, at in zip(brain.box, start, strict=True))
        volume[inside] = (brain.values() / median).clip(TISSUE_FLOOR, 16) * brain.mask
        sample = volume[:, ::2, ::2]
        levels.append((mean / median, deviation / median, np.percentile(sample[sample > 0], 99.9)))
        planes[present, channel] = _on_canvas(_at_model_resolution(volume[wanted[present]], spacing))
    return Block(planes, np.array(levels, np.float32))


def _at_model_resolution(planes: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    shape = (len(planes), *model_shape(planes.shape, spacing)[1:])
    if shape == planes.shape:
        return planes
    values, coverage = resample_inside(planes, planes > 0, shape)
    return np.maximum(values, TISSUE_FLOOR) * (coverage > 0.5)


def _on_canvas(planes: np.ndarray) -> np.ndarray:
    """Centred, by padding or cropping."""
    spare = np.subtract(CANVAS, planes.shape[1:])
    planes = np.pad(planes, [(0, 0), *((n // 2, n - n // 2) for n in spare.clip(min=0))])
    top, left = (-spare).clip(min=0) // 2
    return planes[:, top : top + CANVAS[0], left : left + CANVAS[1]]
