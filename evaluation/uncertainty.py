"""Whether a standard deviation map says where a synthetic volume is wrong: a pure function of arrays on one grid."""

import math

import numpy as np
from scipy import stats

from ptrt.evaluation.metrics import Scores
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.geometry import bounding_box


def error_ranking(synthetic: np.ndarray, deviation: np.ndarray, real: np.ndarray, source: np.ndarray) -> Scores:
    """Spearman correlations with the absolute error inside the brain, after the usual least-squares gain.

    `sd_spearman` is that of `deviation`. `gradient_spearman` is that of the source's 3D gradient magnitude, which
    needs no model and so is the score to beat. A constant map ranks nothing, and scores NaN.
    """
    if not synthetic.shape == deviation.shape == real.shape == source.shape:
        raise InputError("the volumes differ in shape; resample them to one grid")
    brain = real != 0
    if not synthetic[brain].any():
        raise InputError("the synthetic scan is all zero inside the real brain")
    box = bounding_box(brain, margin=1)
    brain = brain[box]
    made, truth = (volume[box][brain].astype(np.float64) for volume in (synthetic, real))
    error = _centred_ranks(np.abs(made * (made * truth).sum() / np.square(made).sum() - truth))
    squared_gradient = np.square(np.gradient(source[box].astype(np.float32))).sum(axis=0)

    def spearman(guess: np.ndarray) -> float:
        ranks = _centred_ranks(guess[brain])
        scale = math.sqrt(np.square(ranks).sum() * np.square(error).sum())
        return float((ranks * error).sum() / scale) if scale else math.nan

    return {"sd_spearman": spearman(deviation[box]), "gradient_spearman": spearman(squared_gradient)}


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    return stats.rankdata(values).astype(np.float64) - (values.size + 1) / 2
