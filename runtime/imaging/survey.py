"""A first look at a scan, in 6 mm cells: how much of it is brain, where, and which way up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptrt.runtime.imaging.cells import brightness, cell_counts, halved, neighbours, picked, tissue_range
from ptrt.runtime.imaging.extractor import networks
from ptrt.runtime.imaging.extractor.inputs import SURVEY_MM, compass_input, survey_input
from ptrt.runtime.imaging.foreground import fill_holes

MOST_OTHER_TISSUE = 0.12  # of the foreground: published masks differ by up to 2 mm all round
MOST_SPECKS = 0.003


@dataclass(frozen=True)
class Survey:
    coverage: np.ndarray
    """The foreground's share of each cell."""
    brain: np.ndarray
    """The brain's share of each cell."""
    shown: np.ndarray
    """What the network was shown."""

    @cached_property
    def other_tissue(self) -> float:
        """The share of the foreground that is probably not brain: skull, scalp or noise."""
        return float(self.coverage[2 * self.brain < self.coverage].sum() / max(self.coverage.sum(), 1e-6))

    @cached_property
    def specks(self) -> float:
        """The share of the foreground that lies away from any solid tissue, as the peaks of noise do."""
        away = neighbours(self.coverage < 0.5) == 6
        return float(self.coverage[away].sum() / max(self.coverage.sum(), 1e-6))

    @property
    def is_mostly_brain(self) -> bool:
        return self.other_tissue <= MOST_OTHER_TISSUE and self.specks <= MOST_SPECKS

    def poses(self) -> np.ndarray:
        """The probability of each of `POSES`."""
        scores = networks.run("compass", compass_input(self.shown, self.brain))
        odds = np.exp(scores - scores.max())
        return odds / odds.sum()

    def misfit(self, mask: np.ndarray, tolerance: float) -> tuple[float, float]:
        """The shares of the brain that a mask leaves out and adds, in cells where it is off by more than this share."""
        difference = self.brain - halved(picked(mask, 2 * np.array(self.brain.shape)))
        size = self.brain.sum()
        return float(np.sum(difference > tolerance) / size), float(np.sum(difference < -tolerance) / size)


def survey(volume: np.ndarray, foreground: np.ndarray, spacing: np.ndarray) -> Survey:
    """Takes the foreground's bounding box, as axial slices."""
    counts = cell_counts(volume.shape, spacing, SURVEY_MM)
    values, tissue = picked(volume, 2 * counts), picked(foreground, 2 * counts)
    tissue &= np.isfinite(values)
    coverage = halved(fill_holes(tissue))
    shown = survey_input(halved(brightness(values, tissue, *tissue_range(values, tissue))), coverage)
    return Survey(coverage, coverage * (1 + np.tanh(networks.cell_odds("surveyor", shown) / 2)) / 2, shown)
