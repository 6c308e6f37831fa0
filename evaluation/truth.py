"""A real scan as ground truth: checked to be a brain alone, and measured once for all that are scored against it."""

from functools import cached_property

import numpy as np

from ptrt.evaluation.lesions import Lesions
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.alignment import PATCH, alignment
from ptrt.runtime.imaging.comparison import Comparison, Scores
from ptrt.runtime.imaging.exam import FULL_COVERAGE
from ptrt.runtime.imaging.filters import eroded
from ptrt.runtime.imaging.foreground import fill_holes
from ptrt.runtime.imaging.geometry import axial_spacing, axial_view, bounding_box
from ptrt.runtime.imaging.plausibility import check_magnitude, has_skull
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.imaging.slices import with_context

MOST_FILLED_SHARE = 0.9  # of the array; even a tightly cropped brain fills little more than half
RIM_SHARE = 0.05  # of the real scan's voxels: about a millimetre all round
RIM_SURFACE_SHARE = 0.8
TISSUE_LEVEL = 0.5  # of the brain's mean; a method's blur or faint background stays below it


class Truth:
    def __init__(self, real: Scan, labels: np.ndarray | None = None) -> None:
        """All arrays, here and later, are RAS-ordered and on the real scan's grid."""
        check_brain_alone(real)
        check_magnitude(real)
        self.real, self._labels = real, labels
        self._known: dict = {}

    @cached_property
    def _lesions(self) -> Lesions:
        return Lesions(self.real.voxels, self._labels, self.real.affine)

    def compare(self, synthetic: np.ndarray) -> Comparison:
        comparison = Comparison(synthetic, self.real.voxels, self._labels, known=self._known)
        # A method that loses a part of the brain earns its low score. A shell all round it is another mask.
        lacking = comparison.brain & (comparison.synthetic == 0)
        if (share := np.count_nonzero(lacking) / np.count_nonzero(comparison.brain)) > RIM_SHARE:
            solid = fill_holes(comparison.brain)
            if lacking[comparison.brain & ~eroded(solid)].mean() > RIM_SURFACE_SHARE:
                raise InputError(
                    f"{self.real.name}: {share:.0%} of it is a rim, such as skull, that the synthetic scan lacks; "
                    "apply one brain mask to both"
                )
        return comparison

    def misfits(self, comparison: Comparison) -> list[str]:
        """Notes on what lowers the scores and may be no fault of the method's."""
        notes, made = [], comparison.synthetic > TISSUE_LEVEL * comparison.real.mean(where=comparison.brain)
        if (share := np.count_nonzero(made > comparison.brain) / (np.count_nonzero(made) or 1)) > 1 - FULL_COVERAGE:
            notes.append(
                f"the real scan is empty in {share:.0%} of it, which the `mid` and `volume` scores count as error"
            )
        if not self._lines_up(comparison):
            notes.append(
                "seems not to line up with the real scan, and is scored as it lies; if its source is out of line too, "
                "synthesise from the output of `ptrt prepare`, and score against that"
            )
        return notes

    def _lines_up(self, comparison: Comparison) -> bool:
        margins = [(0, 0), *((0, -side % PATCH) for side in comparison.brain.shape[1:])]
        mask, spacing = np.pad(comparison.brain, margins), axial_spacing(self.real.affine)
        made, real = (with_context(np.pad(v, margins), mask, 1, 1) for v in (comparison.synthetic, comparison.real))
        return alignment(real, made, spacing[0]).centred

    def lesion_scores(self, synthetic: np.ndarray) -> Scores:
        return self._lesions.scores(synthetic)


def check_brain_alone(real: Scan) -> None:
    """Every non-zero voxel is scored as brain, so nothing else may be non-zero."""
    volume = axial_view(real.voxels, real.affine)
    tissue = axial_view((real.voxels != 0) & np.isfinite(real.voxels), real.affine)
    if not tissue.any():
        raise InputError(f"{real.name}: the real scan is all zero")
    box = bounding_box(tissue)
    if np.count_nonzero(tissue) > MOST_FILLED_SHARE * tissue.size:
        found = "its background is not zero"
    elif has_skull(volume[box], fill_holes(np.ascontiguousarray(tissue[box])), axial_spacing(real.affine)):
        found = "shows a skull or more than a brain"
    else:
        return
    raise InputError(f"{real.name}: {found}, which would be scored as brain; set all outside the brain to 0")
