"""The image scores, as functions of RAS-ordered (x, y, z) arrays. `Comparison` says how they are measured."""

import numpy as np

from ptrt.runtime.imaging.comparison import Comparison, Scores

__all__ = ["Comparison", "image_scores", "mid_slice_scores"]


def mid_slice_scores(synthetic: np.ndarray, real: np.ndarray) -> Scores:
    """The paper's view alone, `mid_ssim` and `mid_psnr`: cheap enough for a training loop."""
    return Comparison(synthetic, real).mid_slice()


def image_scores(synthetic: np.ndarray, real: np.ndarray) -> Scores:
    """SSIM and PSNR as `mid_*`, `brain_*` and `z_gap_*`, and `detail`."""
    comparison = Comparison(synthetic, real)
    volume = comparison.volume()
    brain = {key: volume[key] for key in ("brain_ssim", "brain_psnr")}
    return comparison.mid_slice() | brain | comparison.z_gap() | comparison.detail()
