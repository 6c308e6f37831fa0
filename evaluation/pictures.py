"""The worst cases, drawn side by side as PNGs for the report."""

import base64
from dataclasses import dataclass

import numpy as np

from ptrt.evaluation.loading import Numbering, read_labels, read_volume
from ptrt.evaluation.reference import Reference
from ptrt.evaluation.study import Case, Study, in_threads
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.imaging.geometry import Box, axial_spacing, bounding_box
from ptrt.runtime.imaging.pictures import draw_slice, png_bytes, windowed
from ptrt.runtime.imaging.scan import Scan

FULL_ERROR = 0.4  # of the real scan's white, where the difference's colours saturate
TISSUE_COLOURS = np.array([(0, 0, 0), (230, 60, 50), (60, 190, 110), (70, 140, 255)]) / 255
TOO_DARK, TOO_BRIGHT = np.array([(60, 160, 255), (255, 140, 30)]) / 255
MARGIN = 4
LONGEST_SIDE = 320


@dataclass(frozen=True)
class Panel:
    title: str
    scores: dict[str, float]
    uri: str


@dataclass(frozen=True)
class Strip:
    subject: str
    slice: int
    """Counted from the lowest axial slice, from 0."""
    panels: list[Panel]


def ranking_score(contrast: str) -> str:
    return "mean_dice" if contrast == LABELS else "brain_ssim"


def worst_cases(study: Study, count: int, threads: int | None = None) -> dict[str, list[Strip]]:
    """By contrast, each method's `count` worst subjects, worst first, with every method's answer for them.

    The files are read again, so that scoring a cohort need keep no voxels.
    """
    strips = {}
    for contrast, measures in study.measures.items():
        ranked = sorted(
            scored
            for values in measures[ranking_score(contrast)].values.values()
            for scored in sorted((value, subject) for subject, value in values.items())[:count]
        )
        groups = [
            [case for case in study.cases if (case.pair.contrast, case.pair.subject) == (contrast, subject)]
            for subject in dict.fromkeys(subject for _, subject in ranked)
        ]
        strips[contrast] = in_threads(lambda cases: _strip(cases, study.numbering), groups, threads)
    return strips


def _strip(cases: list[Case], numbering: Numbering) -> Strip:
    return _label_strip(cases, numbering) if cases[0].pair.contrast == LABELS else _scan_strip(cases)


def _scan_strip(cases: list[Case]) -> Strip:
    """The slice with the most tumour, or without one the most brain, all in the real scan's window."""
    panels: list[Panel] = []
    reference, drawn = Reference(cases[0].pair), None
    for case in cases:
        truth, voxels, _ = reference.meet(case.pair.synthetic)
        comparison, volume = truth.compare(voxels), truth.real
        has_tumour = comparison.tumour.any()
        z = comparison.tumour_slice if has_tumour else int(comparison.brain.sum(axis=(1, 2)).argmax())
        box = bounding_box(comparison.brain.max(axis=0), MARGIN)
        synthetic, real = (image[box] for image in comparison.scaled(z, comparison.white))
        if truth is not drawn:  # methods may answer on different grids
            drawn = truth
            panels.append(Panel("Real", {}, _uri(real, volume)))
        error = np.clip((synthetic - real) / FULL_ERROR, -1, 1)[..., None]
        shown = _picked(case, "brain_ssim", *(["tumour_ssim"] if has_tumour else []))
        panels.append(Panel(case.pair.method, shown, _uri(synthetic, volume)))
        difference = np.where(error > 0, error * TOO_BRIGHT, -error * TOO_DARK)
        panels.append(Panel(f"{case.pair.method} − real", {}, _uri(difference, volume)))
    return Strip(cases[0].pair.subject, z + comparison.box[0].start, panels)


def _label_strip(cases: list[Case], numbering: Numbering) -> Strip:
    """The slice where the worst method disagrees most with the real labels."""
    worst = min(cases, key=lambda case: case.scores[ranking_score(LABELS)])
    predicted, real, volume = read_labels(worst.pair, numbering)
    wrong = predicted != real
    z = int(np.count_nonzero(wrong if wrong.any() else real, axis=(0, 1)).argmax())
    maps = [real[..., z].T, *(read_labels(case.pair, numbering)[0][..., z].T.copy() for case in cases)]
    behind = _backdrop(worst, volume, z)
    filled = np.any([behind, *maps], axis=0)
    box: Box = bounding_box(filled, MARGIN) if behind.any() else ()
    grey = behind[box][..., None]
    uris = [
        _uri(np.where(labels[box][..., None], 0.3 * grey + 0.7 * TISSUE_COLOURS[labels[box]], grey), volume)
        for labels in maps
    ]
    panels = [
        Panel(case.pair.method, _picked(case, "mean_dice", "mean_hd95"), uri)
        for case, uri in zip(cases, uris[1:], strict=True)
    ]
    return Strip(worst.pair.subject, z, [Panel("Real", {}, uris[0]), *panels])


def _backdrop(case: Case, labels: Scan, z: int) -> np.ndarray:
    """A real slice to draw labels on, FLAIR for choice. It is only decoration, so black will do."""
    for entry in sorted(case.pair.companions, key=lambda entry: entry.kind != "flair"):
        try:
            image = windowed(read_volume(entry.path, like=labels).voxels[..., z].T)
        except InputError:
            continue
        if image.any():
            return image
    return np.zeros(labels.voxels.shape[1::-1])


def _picked(case: Case, *scores: str) -> dict[str, float]:
    return {score: case.scores[score] for score in scores}


def _uri(plane: np.ndarray, scan: Scan) -> str:
    """At the scan's own resolution, unless that would be large."""
    spacing = axial_spacing(scan.affine)[1:]
    zoom = min(1 / spacing.min(), LONGEST_SIDE / (spacing * plane.shape[:2]).max())
    return "data:image/png;base64," + base64.b64encode(png_bytes(draw_slice(plane, spacing.tolist(), zoom))).decode()
