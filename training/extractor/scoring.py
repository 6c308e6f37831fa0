"""How well the shipped extractor does on labelled heads, through the door that every scan takes."""

from collections import Counter
from collections.abc import Iterable, Iterator

import nibabel as nib
import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.geometry import axial_view, span
from ptrt.training.extractor.anatomies import Head

SLAB_MM = (15, 40, 70)
SLAB_PLACES = (0.15, 0.4, 0.6, 0.85)  # of the way through the brain


def dice(image: nib.Nifti1Image, mask: np.ndarray) -> float | None:
    """None if the scan passes for a brain that needs no stripping."""
    brain, truth = find_brain(read_scan(image)), axial_view(mask, image.affine)
    return 2 * (truth[brain.box] & brain.mask).sum() / (truth.sum() + brain.mask.sum()) if brain.stripped else None


def slabs(image: nib.Nifti1Image, mask: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Thin and thick ones, in each plane."""
    for axis, mm in enumerate(image.header.get_zooms()):
        brain = span(mask.any(axis=tuple(other for other in range(3) if other != axis)))
        for place in SLAB_PLACES:
            for slices in (round(thickness / mm) for thickness in SLAB_MM):
                first = max(0, round(brain.start + place * (brain.stop - brain.start) - slices / 2))
                yield (*[slice(None)] * axis, slice(first, first + slices))


def print_scores(heads: Iterable[Head]) -> None:
    outcomes, scores = Counter[str](), []
    for _, image, mask in heads:
        print(f"{image.get_filename()}: Dice {dice(image, mask) or 0:.3f}")
        loaded = nib.Nifti1Image(np.asarray(image.dataobj), image.affine)
        for slab in slabs(image, mask):
            try:
                score = dice(loaded.slicer[slab], mask[slab])
            except InputError as error:
                outcomes["refused as too narrow" if "too small" in str(error) else "refused otherwise"] += 1
            else:
                outcomes["passed for a brain" if score is None else "stripped"] += 1
                scores.append(score or 0)
    print("Slabs:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    print("Their Dice: least {:.3f}, 5th percentile {:.3f}, median {:.3f}".format(*np.percentile(scores, [0, 5, 50])))
