"""How far an image is from its target. Images here are scaled so that the target's range is 1."""

import torch
from torch import Tensor
from torch.nn import functional

SSIM_WINDOW = 7


def _local_mean(images: Tensor, window: int, stride: int) -> Tensor:
    return functional.avg_pool2d(images, window, stride)


def ssim_map(a: Tensor, b: Tensor, stride: int = 1) -> Tensor:
    """Wang et al. 2004 with scikit-image's defaults: a uniform 7 x 7 window and sample covariance."""
    moments = _local_mean(torch.cat([a, b, a * a + b * b, a * b], dim=1).contiguous(), SSIM_WINDOW, stride)
    mean_a, mean_b, squares, product = moments.split(1, dim=1)
    mean_product, mean_squares = mean_a * mean_b, mean_a**2 + mean_b**2
    unbias = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    return luminance * (2 * unbias * (product - mean_product) + 0.03**2) / (unbias * (squares - mean_squares) + 0.03**2)


def gradient_magnitude(image: Tensor) -> Tensor:
    along_y, along_x = image[..., 2:, 1:-1] - image[..., :-2, 1:-1], image[..., 1:-1, 2:] - image[..., 1:-1, :-2]
    return (along_y**2 + along_x**2 + 1e-6).sqrt() / 2


def texture_gap(image: Tensor, target: Tensor) -> Tensor:
    """Compares how much gradient each neighbourhood has, not where, so blur cannot lower it."""
    return _local_mean(gradient_magnitude(image) - gradient_magnitude(target), 8, 4).abs().mean()


def reconstruction(image: Tensor, target: Tensor, detail_weight: float) -> Tensor:
    error = image - target
    # The root of each slice's squared error weighs slices as PSNR does.
    pixels = error.abs().mean() + (error.square().mean((1, 2, 3)) + 1e-6).sqrt().mean()
    return (
        pixels + 0.6 * (1 - ssim_map(image, target, stride=2).mean()) + 10 * detail_weight * texture_gap(image, target)
    )


def ranked_probability_score(first: Tensor, second: Tensor, target: Tensor) -> Tensor:
    """CRPS from two samples. It is least when each voxel's spread matches its real uncertainty."""
    return ((first - target).abs() + (second - target).abs() - (first - second).abs()).mean() / 2
