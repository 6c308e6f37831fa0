"""The accuracy gate that an INT8 graph must pass."""

from typing import NamedTuple

import numpy as np

from ptrt.calibration.examples import Example
from ptrt.evaluation.metrics import mid_slice_scores
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare

MAX_SSIM_LOST = 0.3


class Verdict(NamedTuple):
    agreement_db: float
    """With PyTorch, on the worst scan."""
    ssim_lost: float
    """Against the real scan, in points, averaged over scans."""

    @property
    def passes(self) -> bool:
        return self.agreement_db >= REQUIRED_DB["int8"] and self.ssim_lost <= MAX_SSIM_LOST


class Gate:
    def __init__(self, examples: list[Example], references: list[np.ndarray]) -> None:
        self._examples, self._references = examples, references
        self._reference_ssim = self._ssim(references)

    def judge(self, answers: list[np.ndarray]) -> Verdict:
        triples = zip(self._references, answers, self._examples, strict=True)
        worst = min(compare(expected, found, example.slices.mask).decibels for expected, found, example in triples)
        return Verdict(worst, self._reference_ssim - self._ssim(answers))

    def _ssim(self, answers: list[np.ndarray]) -> float:
        scores = [
            mid_slice_scores(_as_volume(made), _as_volume(real))["mid_ssim"]
            for answer, example in zip(answers, self._examples, strict=True)
            for made, real in zip(answer.clip(min=1e-3) * example.slices.mask, example.real, strict=True)
            if real.max() > 0
        ]
        return float(np.mean(scores))


def _as_volume(plane: np.ndarray) -> np.ndarray:
    """The thinnest volume that can be scored, with this plane as its middle slice."""
    return np.pad(plane.T[..., None], [(0, 0), (0, 0), (3, 3)])
