"""How closely one answer follows another."""

import math
from typing import NamedTuple

import numpy as np

IDENTICAL_DB = 150.0
REQUIRED_DB = {"fp32": 70.0, "fp16": 50.0, "int8": 40.0}


class Agreement(NamedTuple):
    decibels: float
    """PSNR inside the brain, with the reference's 99.9th percentile as the peak. 0 if anything is not finite."""
    max_error: float
    """As a share of that peak."""


def compare(reference: np.ndarray, candidate: np.ndarray, brain: np.ndarray) -> Agreement:
    expected, found = reference[brain].astype(float), candidate[brain].astype(float)
    if not (np.isfinite(expected).all() and np.isfinite(found).all()):
        return Agreement(0.0, math.inf)
    error = np.abs(found - expected) / max(np.percentile(np.abs(expected), 99.9), 1e-12)
    return Agreement(-10 * math.log10(max(np.mean(error**2), 10 ** (-IDENTICAL_DB / 10))), float(error.max()))
