"""How far an image is from its target. Images here are scaled so that the target's range is 1."""

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.training.anatomy import box_mean
from ptrt.training.batches import LESION_EMPHASIS

SSIM_WINDOW = 7
ENOUGH_DETAIL = 0.65  # the rest of a real scan's gradient is mostly noise
LESION_SURROUNDINGS, VISIBLE_CONTRAST, ENOUGH_LESION_CONTRAST, LEAST_LESION_PIXELS = 13, 0.1, 0.8, 30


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


def detail(image: Tensor, target: Tensor) -> Tensor:
    """For each slice, its gradient over the target's, away from the brain's edge. Low is blur."""
    inside = _local_mean((target > 0).to(target.dtype), 3, 1) > 0.99
    made, real = ((gradient_magnitude(part) * inside).sum((1, 2, 3)) + 1e-3 for part in (image, target))
    return made / real


def reconstruction(image: Tensor, target: Tensor, detail_weight: float) -> Tensor:
    error = image - target
    # The root of each slice's squared error weighs slices as PSNR does.
    pixels = error.abs().mean() + (error.square().mean((1, 2, 3)) + 1e-6).sqrt().mean()
    blur = (ENOUGH_DETAIL - detail(image, target)).relu().mean()
    return pixels + (1 - ssim_map(image, target, stride=2).mean()) + detail_weight * blur


def laplace_surprise(error: Tensor, log_deviation: Tensor) -> Tensor:
    """The negative log-likelihood, less a constant. It is least where the standard deviation matches the error."""
    return log_deviation + 2**0.5 * error.abs() * (-log_deviation).exp()


def lesion_faintness(image: Tensor, target: Tensor, emphasis: Tensor) -> Tensor:
    """How far the emphasised spots that stand out in the target fall short of that in the image."""

    def standing_out(values: Tensor) -> Tensor:
        return values - box_mean(values, LESION_SURROUNDINGS)

    real = standing_out(target)
    weights = (
        emphasis
        * (real.abs() > VISIBLE_CONTRAST * target)
        * (box_mean((target > 0).float(), LESION_SURROUNDINGS) > 0.99)
    )
    shortfall = (ENOUGH_LESION_CONTRAST * real.abs() - real.sign() * standing_out(image)).relu()
    return (weights * shortfall).sum() / (LESION_EMPHASIS * (weights > 0).sum().clamp(min=LEAST_LESION_PIXELS))
