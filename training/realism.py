"""The losses that make a draw look like a scan. Images here are scaled so that the target's range is 1."""

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.model.layers import fold
from ptrt.training.losses import detail, gradient_magnitude, ssim_map

REGION = 22  # pixels, over which texture is compared
GRID_BLOCKS = 7
# For each band, finest first. Coarser noise would flicker from slice to slice, so it gets none.
REWARD_FOR_DIFFERING = (1.0, 1.0, 0.8)
TEXTURE_WEIGHT, SSIM_WEIGHT, DETAIL_WEIGHT = 0.25, 0.04, 0.1
WANTED_DETAIL = 1.08  # turning and zooming smooths the slices that it learns from


def unlikeness(first: Tensor, second: Tensor, target: Tensor) -> Tensor:
    """Of two draws that differ only in their white noise. Terms that need one draw take either."""
    faithful = energy_score(first, second, target) + SSIM_WEIGHT * (1 - ssim_map(first, target, stride=2).mean())
    blur = (detail(second, target).mean() - WANTED_DETAIL).abs()
    return faithful + TEXTURE_WEIGHT * texture_gap(first, target) + DETAIL_WEIGHT * blur + grid_pattern(second, target)


def _blurred(images: Tensor) -> Tensor:
    padded = functional.pad(images, [1] * 4)
    rows = padded[..., :-2, :] + padded[..., 2:, :] + 2 * padded[..., 1:-1, :]
    return (rows[..., :-2] + rows[..., 2:] + 2 * rows[..., 1:-1]) / 16


def energy_score(first: Tensor, second: Tensor, target: Tensor) -> Tensor:
    """Of two draws, band by band (Gritsenko et al., NeurIPS 2020). It keeps noise where the target is uncertain."""
    errors, score = torch.cat([first - target, second - target], dim=1), target.new_zeros(())
    for reward in REWARD_FOR_DIFFERING:
        coarse = _blurred(errors)
        band, errors = errors - coarse, coarse[..., ::2, ::2]
        score = score + band.abs().mean() - reward / 2 * (band[:, 0] - band[:, 1]).abs().mean()
    return score + errors.abs().mean()


def grid_pattern(image: Tensor, target: Tensor) -> Tensor:
    """Errors that repeat every second pixel, which a folded network finds easier to draw than a real texture."""
    errors = image - target
    return functional.avg_pool2d(fold(errors - _blurred(errors)), GRID_BLOCKS, ceil_mode=True).abs().mean()


def _textures(image: Tensor) -> Tensor:
    """Curvatures show noise and thin lines, and gradients show sharpness."""
    along_y = image[..., :-2, :] + image[..., 2:, :] - 2 * image[..., 1:-1, :]
    along_x = image[..., :-2] + image[..., 2:] - 2 * image[..., 1:-1]
    both = along_y[..., :-2] + along_y[..., 2:] - 2 * along_y[..., 1:-1]
    gradients = (gradient_magnitude(image), gradient_magnitude(_blurred(_blurred(image))))
    return torch.cat([along_y[..., 1:-1], along_x[..., 1:-1, :], both, *gradients], dim=1)


def texture_gap(image: Tensor, target: Tensor) -> Tensor:
    """How far each texture's histogram is from the target's (Heeger and Bergen, 1995), as a share of its size.

    Regions are compared apart, away from the brain's edge. Unlike an error of pixels, this asks for no detail in
    any one place.
    """
    inside = functional.avg_pool2d((target > 0).float(), 7, 1, 2) > 0.99
    made, real = (
        functional.unfold(_textures(one) * inside, REGION, stride=REGION).unflatten(1, (-1, REGION**2)).mT.sort().values
        for one in (image, target)
    )
    return ((made - real).abs().sum((2, 3)) / (real.abs().sum((2, 3)) + 0.1)).mean()
