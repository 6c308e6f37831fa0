"""The worst cases, drawn side by side as PNGs for the report."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ptrt.evaluation.loading import Numbering, Volume, read_labels, read_scans, read_volume
from ptrt.evaluation.study import Case, Study, in_threads
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.imaging.geometry import Box, bounding_box

FULL_ERROR = 0.4  # of the real scan's white, where the difference's colours saturate
TISSUE_COLOURS = np.array([(0, 0, 0), (230, 60, 50), (60, 190, 110), (70, 140, 255)])
TOO_DARK, TOO_BRIGHT = np.array((60, 160, 255)), np.array((255, 140, 30))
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
    for case in cases:
        comparison, volume, _ = read_scans(case.pair)
        has_tumour = comparison.tumour.any()
        z = comparison.tumour_slice if has_tumour else int(comparison.brain.sum(axis=(1, 2)).argmax())
        box = bounding_box(comparison.brain.max(axis=0), MARGIN)
        synthetic, real = (image[box] for image in comparison.scaled(z, comparison.white))
        if not panels:
            panels.append(Panel("Real", {}, _uri(_grey(real), volume)))
        error = np.clip((synthetic - real) / FULL_ERROR, -1, 1)[..., None]
        shown = _picked(case, "brain_ssim", *(["tumour_ssim"] if has_tumour else []))
        panels.append(Panel(case.pair.method, shown, _uri(_grey(synthetic), volume)))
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
    grey = _grey(behind[box])
    uris = [
        _uri(np.where(labels[box][..., None], 0.3 * grey + 0.7 * TISSUE_COLOURS[labels[box]], grey), volume)
        for labels in maps
    ]
    panels = [
        Panel(case.pair.method, _picked(case, "mean_dice", "mean_hd95"), uri)
        for case, uri in zip(cases, uris[1:], strict=True)
    ]
    return Strip(worst.pair.subject, z, [Panel("Real", {}, uris[0]), *panels])


def _backdrop(case: Case, labels: Volume, z: int) -> np.ndarray:
    """A real slice to draw labels on, FLAIR for choice. It is only decoration, so black will do."""
    for entry in sorted(case.pair.companions, key=lambda entry: entry.kind != "flair"):
        try:
            image = np.nan_to_num(read_volume(entry.path, like=labels).voxels[..., z].T.astype(np.float32))
        except InputError:
            continue
        if image.max() > 0:
            return np.clip(image / np.percentile(image[image > 0], 99.9), 0, 1)
    return np.zeros(labels.voxels.shape[1::-1])


def _picked(case: Case, *scores: str) -> dict[str, float]:
    return {score: case.scores[score] for score in scores}


def _grey(image: np.ndarray) -> np.ndarray:
    return 255 * image[..., None]


def _uri(pixels: np.ndarray, volume: Volume) -> str:
    """From (y, x, channel) in RAS to a PNG with square pixels, the front at the top and the patient's right at left."""
    turned = np.rint(pixels[::-1, ::-1]).astype(np.uint8)
    image = Image.fromarray(turned[..., 0] if turned.shape[2] == 1 else turned)
    millimetres = np.multiply(image.size, volume.spacing[:2])
    pixel = max(min(volume.spacing[:2]), millimetres.max() / LONGEST_SIDE)
    width, height = (max(round(side / pixel), 1) for side in millimetres)
    png = io.BytesIO()
    image.resize((width, height), Image.Resampling.BILINEAR).save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
