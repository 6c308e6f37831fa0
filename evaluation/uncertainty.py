"""Whether a standard deviation map says where a synthetic volume is wrong: a pure function of arrays on one grid."""

import math

import numpy as np

from ptrt.runtime.imaging.comparison import Scores, check_shapes, fitted_gain
from ptrt.runtime.imaging.geometry import bounding_box


def error_ranking(synthetic: np.ndarray, deviation: np.ndarray, real: np.ndarray, source: np.ndarray) -> Scores:
    """Spearman correlations with the absolute error inside the brain, after the usual least-squares gain.

    `sd_spearman` is that of `deviation`. `gradient_spearman` is that of the source's 3D gradient magnitude, which
    needs no model and so is the score to beat. A constant map ranks nothing, and scores NaN.
    """
    check_shapes(synthetic, deviation, real, source)
    box = bounding_box(real.T != 0, margin=1)  # transposed, a NIfTI's voxels are visited in memory order
    brain = real.T[box] != 0
    made, truth = (volume.T[box][brain].astype(float) for volume in (synthetic, real))
    error = _centred_ranks(np.abs(made * fitted_gain(made, truth) - truth))
    shown = source.T[box].astype(np.float32)
    slopes = [np.asarray(np.gradient(shown, axis=axis))[brain] for axis in range(3)]

    def spearman(guess: np.ndarray) -> float:
        ranks = _centred_ranks(guess)
        scale = math.sqrt(np.square(ranks).sum() * np.square(error).sum())
        return float((ranks * error).sum() / scale) if scale and not np.isnan(guess).any() else math.nan

    return {
        "sd_spearman": spearman(deviation.T[box][brain]),
        "gradient_spearman": spearman(np.square(slopes).sum(axis=0)),
    }


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank, so the sort need not be stable, which makes it far faster than SciPy's."""
    order = np.argsort(values)
    ordered = values[order]
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    ranks = np.empty(values.size)
    ranks[order] = np.repeat((edges[:-1] + edges[1:] - values.size) / 2, np.diff(edges))
    return ranks
