"""Dice, in per cent, and HD95, in millimetres, of masks and of BraTS label maps."""

import math
from collections.abc import Sequence

import numpy as np
import surface_distance

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.comparison import Scores
from ptrt.runtime.imaging.geometry import bounding_box

NECROSIS, OEDEMA, ENHANCING = 1, 2, 3
REGIONS = {"whole": (NECROSIS, OEDEMA, ENHANCING), "core": (NECROSIS, ENHANCING), "enhancing": (ENHANCING,)}
# What the stored labels 0 to 4 mean. nnU-Net's conversion of BraTS swaps 1 and 2.
NUMBERINGS = {
    "brats": (0, NECROSIS, OEDEMA, ENHANCING, ENHANCING),
    "nnunet": (0, OEDEMA, NECROSIS, ENHANCING, ENHANCING),
}


def dice(predicted: np.ndarray, real: np.ndarray) -> float:
    """Two empty masks agree, and score 100."""
    total = int(np.count_nonzero(predicted) + np.count_nonzero(real))
    return 200 * int(np.count_nonzero(np.logical_and(predicted, real))) / total if total else 100.0


def hd95(predicted: np.ndarray, real: np.ndarray, spacing: Sequence[float]) -> float:
    """The larger of the two directed 95th percentiles, by surface area.

    Two empty masks are 0 mm apart. If only one is empty, the distance is the volume's diagonal, the worst possible.
    """
    predicted, real = predicted != 0, real != 0
    if not predicted.any() and not real.any():
        return 0.0
    if not predicted.any() or not real.any():
        return math.hypot(*np.multiply(real.shape, spacing))
    box = bounding_box(predicted | real)
    distances = surface_distance.compute_surface_distances(real[box], predicted[box], spacing)
    return float(surface_distance.compute_robust_hausdorff(distances, 95))


def label_scores(predicted: np.ndarray, real: np.ndarray, spacing: Sequence[float]) -> Scores:
    """`<region>_dice` and `<region>_hd95` for each region and their mean, from maps numbered as in BraTS."""
    if predicted.shape != real.shape:
        raise InputError("the label maps differ in shape; resample them to one grid")
    predicted, real = tissues(predicted), tissues(real)
    scores: Scores = {}
    for region, members in REGIONS.items():
        masks = [_any_of(labels, members) for labels in (predicted, real)]
        scores |= {f"{region}_dice": dice(*masks), f"{region}_hd95": hd95(masks[0], masks[1], spacing)}
    for metric in "dice", "hd95":
        scores[f"mean_{metric}"] = sum(scores[f"{region}_{metric}"] for region in REGIONS) / len(REGIONS)
    return scores


def is_label_map(voxels: np.ndarray) -> bool:
    """Does it hold only the whole numbers 0 to 4?"""
    if not (voxels.min() >= 0 and voxels.max() <= 4):
        return False
    return voxels.dtype.kind != "f" or bool((voxels == np.rint(voxels)).all())


def tissues(labels: np.ndarray, numbering: str = "brats", name: str = "a label map") -> np.ndarray:
    """Renumber to NECROSIS, OEDEMA and ENHANCING. The last is 4 up to BraTS 2021 and 3 since."""
    if not is_label_map(labels):
        raise InputError(f"{name}: holds values other than the labels 0 to 4; give a BraTS label map")
    if (labels == 3).any() and (labels == 4).any():
        raise InputError(f"{name}: holds both label 3 and label 4, so which is enhancing is unknown; keep one")
    renumbered = labels.astype(np.uint8)
    for stored, tissue in enumerate(NUMBERINGS[numbering]):
        if stored != tissue:
            np.copyto(renumbered, tissue, where=labels == stored)
    return renumbered


def _any_of(labels: np.ndarray, members: tuple[int, ...]) -> np.ndarray:
    """`np.isin`, without the cost of reordering a NIfTI's axes."""
    mask = np.zeros_like(labels, bool)
    for member in members:
        mask |= labels == member
    return mask
