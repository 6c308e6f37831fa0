"""What another scanner does to one source. Sources here are [N, context, H, W], over their median."""

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.training.anatomy import box_mean
from ptrt.training.dice import Dice
from ptrt.training.subjects import TISSUE_FLOOR

DARK_FLUID_CHANCE = 0.25
PARTIAL_COVERAGE_CHANCE = 0.06
# Thick slices along each axis, and voxels of 2 mm.
BLURS = (((3, 1, 1), 0.2), ((1, 5, 1), 0.06), ((1, 1, 5), 0.06), ((1, 3, 3), 0.15))


def bias_field(dice: Dice, size: torch.Size, probability: float) -> Tensor:
    knots = 0.04 * dice.chance(probability) * dice.normal(1, 3, 3)
    return functional.interpolate(knots, size, mode="bicubic", align_corners=True).exp()


def darken_fluid(source: Tensor, regions: Tensor, is_t1: Tensor, dice: Dice) -> Tensor:
    """MP-RAGE's inversion leaves fluid nearly black. A model that has not seen this takes it for a tumour."""
    fluid = regions.clamp(min=0) * (regions <= 1)
    return source * (1 - fluid * is_t1 * dice.chance(DARK_FLUID_CHANCE) * dice.uniform(low=0.2, high=0.7))


def degrade(source: Tensor, dice: Dice, share: float) -> Tensor:
    """A bias field, gamma, blur and noise, for `share` of the slices."""
    chosen = dice.chance(share)
    if not dice.worth_computing(chosen):
        return source
    tissue, gamma = source > 0, (0.25 * dice.normal() * dice.chance(0.5)).exp()
    faulty = (source * bias_field(dice, source.shape[2:], 0.4)).clamp(min=TISSUE_FLOOR)
    faulty = (faulty**gamma - 1) / gamma * tissue  # about zero, so that blur fades to typical tissue, not to black
    for window, probability in BLURS:
        blurred = dice.chance(probability) * chosen
        if source.shape[1] >= window[0] and dice.worth_computing(blurred):
            padding = tuple(side // 2 for side in window)
            smooth = functional.avg_pool3d(faulty[:, None], window, 1, padding, count_include_pad=False)[:, 0]
            faulty = faulty.lerp(smooth, blurred * dice.uniform().sqrt())
    noise = 0.04 * dice.uniform() * dice.chance(0.3) * dice.normal(*source.shape[1:])
    return source.lerp((faulty + 1 + noise).clamp(min=TISSUE_FLOOR) * tissue, chosen)


def smooth_like_a_template(source: Tensor, dice: Dice) -> Tensor:
    tissue = source > 0
    smooth = box_mean(source, 5) / box_mean(tissue.float(), 5).clamp(min=0.01)
    return source.lerp(smooth * tissue, dice.chance(0.15) * dice.uniform(low=0.5))


def cut_short(source: Tensor, dice: Dice) -> Tensor:
    """Blank what lies beyond a plane, which is often nearly axial, as the end of a slab is."""
    chosen = dice.chance(PARTIAL_COVERAGE_CHANCE)
    if not dice.worth_computing(chosen):
        return source
    z, y, x = torch.meshgrid(*(torch.linspace(-1, 1, n, device=dice.device) for n in source.shape[1:]), indexing="ij")
    beyond = z * dice.normal() + y * dice.normal() + 0.5 * x * dice.normal() > dice.normal()
    return source * (1 - beyond * chosen)
