"""Images that are none of the four contrasts, made from a subject's own. Each input is over its median."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.training.anatomy import box_mean
from ptrt.training.dice import Dice


class Slice(NamedTuple):
    """Each is [N, 1, H, W], and 1 outside the brain."""

    t1: Tensor
    t2: Tensor
    flair: Tensor


def texture(like: Tensor, grain: int, dice: Dice) -> Tensor:
    """Noise of about unit spread, whose specks are `grain` pixels wide."""
    knots = dice.normal(1, *(side // grain + 1 for side in like.shape[2:]))
    return functional.interpolate(knots, like.shape[2:], mode="bicubic")


def echo_planar(image: Tensor, noise: float, dice: Dice) -> Tensor:
    """Voxels of about 2 mm, and noise of that grain."""
    coarse = functional.interpolate(functional.avg_pool2d(image, 2), image.shape[2:], mode="bicubic")
    return image.lerp(coarse, dice.uniform(low=0.6)) + noise * dice.uniform(low=0.1) * texture(image, 2, dice)


def proton_density(real: Slice, dice: Dice) -> Tensor:
    """Grey matter above white, and fluid about as bright as grey matter."""
    share = dice.uniform(low=0.42, high=0.6)
    return (real.flair.lerp(real.t1, dice.uniform(high=0.5)) * share + real.t2**0.8 * (1 - share)) * real.flair**0.15


def diffusivity(real: Slice, dice: Dice) -> Tensor:
    """An ADC map: grey and white matter alike, and fluid far above both."""
    fluid = (real.t2 - dice.uniform(low=1.05, high=1.3)).relu() + dice.uniform() * (0.8 - real.flair).relu()
    return echo_planar(1 + dice.uniform(low=1.2, high=2.5) * fluid + 0.2 * dice.uniform() * real.t2, 0.16, dice)


def diffusion_weighted(real: Slice, dice: Dice) -> Tensor:
    fluid = (real.t2 - 1.3).relu() + (0.8 - real.flair).relu()
    image = real.t2 ** dice.uniform(low=0.3, high=0.9) * (-dice.uniform(low=1.2, high=2.2) * fluid).exp()
    image = image.lerp(real.flair, dice.uniform(high=0.3)) + dice.uniform(high=0.3)
    return echo_planar(image * (1 + 0.07 * texture(image, 7, dice)), 0.1, dice)


def perfusion_or_anisotropy(real: Slice, dice: Dice) -> Tensor:
    """A coarse map that is high in one tissue alone."""
    white = (dice.uniform(low=6, high=14) * (real.t1 - real.t2 - 0.2)).sigmoid()
    tissue = white.lerp((1 - white) * real.flair.clamp(max=1), dice.chance(0.5))
    return echo_planar(0.2 + tissue * (0.3 * texture(tissue, 6, dice)).exp(), 0.08, dice)


def nearly_flat(real: Slice, dice: Dice) -> Tensor:
    """CT or a susceptibility-weighted image: little contrast between tissues, and noise or dark veins."""
    veins = (1 - 7 * texture(real.t1, 12, dice).abs()).relu() * (texture(real.t1, 16, dice) > 0.3)
    flat = 1 + 0.1 * dice.normal() * (real.t2 - 1).clamp(max=0.5) + 0.06 * dice.uniform() * texture(veins, 1, dice)
    return flat * (1 - veins * dice.uniform(low=-0.3, high=0.7).relu())


def scrambled(real: Slice, dice: Dice) -> Tensor:
    """Phase, subtractions and colour scales turned grey: no order among the tissues."""
    mixed = dice.normal() * real.t1 + dice.normal() * real.t2 + dice.normal() * real.flair
    mixed = mixed / mixed.std((2, 3), keepdim=True).clamp(min=1e-3)
    return 1 + 0.4 * torch.sin(dice.uniform(low=2, high=6) * mixed + dice.uniform(high=7))


def relaxation_map(real: Slice, dice: Dice) -> Tensor:
    """A map of T1 or of 1 / T2. It orders the tissues as a T2 or a T1 does, but with the other's texture and edges."""
    weighted = real.t1.lerp(real.t2, dice.chance(0.5))
    return (weighted + dice.uniform(low=0.05, high=0.5)) ** -dice.uniform(low=0.8, high=1.6)


def tissue_share(real: Slice, dice: Dice) -> Tensor:
    """A segmenter's probability of white matter, or of grey, which saturates as no scan does."""
    smooth = real.t1.lerp(box_mean(real.t1, 5), dice.uniform())
    white, solid = ((dice.uniform(low=12, high=35) * (smooth - level)).sigmoid() for level in (1.04, 0.7))
    return white.lerp(solid - white, dice.chance(0.4)).clamp(min=0.01)


def calibration_object(real: Slice, dice: Dice) -> Tensor:
    """A few even ellipses or blobs, sometimes in a round container with a wall."""
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, n, device=dice.device) for n in real.t1.shape[2:]), indexing="ij")
    centres, radii = dice.uniform(2, 6, 1, 1, low=-0.7, high=0.7), dice.uniform(2, 6, 1, 1, low=0.05, high=0.6)
    inside = ((y - centres[:, 0]) / radii[:, 0]) ** 2 + ((x - centres[:, 1]) / radii[:, 1]) ** 2 < 1
    image = (inside * 0.5 * dice.normal(6, 1, 1) * (dice.uniform(6, 1, 1) < 0.7)).sum(1, keepdim=True)
    blobs = dice.chance(0.3) * 0.3 * texture(image, 5, dice).lerp(texture(image, 20, dice), dice.uniform())
    reach = ((y - 0.3 * dice.normal()) / dice.uniform(low=1, high=1.7)).hypot((x - 0.3 * dice.normal()) / 1.1)
    contained, wall = dice.chance(0.6), (reach > dice.uniform(low=0.88, high=0.98)) * dice.normal()
    made = (box_mean(image + contained * wall, 3) + blobs).exp() + 0.1 * dice.uniform() ** 2 * texture(image, 1, dice)
    return made.clamp(min=0.05) * (1 - contained * (reach > 1))


OTHER_SEQUENCES: tuple[Callable[[Slice, Dice], Tensor], ...] = (
    proton_density,
    diffusivity,
    diffusion_weighted,
    perfusion_or_anisotropy,
    nearly_flat,
    scrambled,
    relaxation_map,
    tissue_share,
    calibration_object,
)
