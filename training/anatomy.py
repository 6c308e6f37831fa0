"""Changes to the subject that show in every contrast: planted lesions, and a looser brain mask."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.training.dice import Dice
from ptrt.training.regions import WHITE_MATTER
from ptrt.training.subjects import SLICE_MM

MOST_LESIONS = 6
LESION_RADIUS_MM = (1.1, 4.5)
LOOSE_MASK_CHANCE = 0.12


class Planes(NamedTuple):
    """The slices of every source, and then the target's one."""

    values: Tensor
    """[N, P, H, W]."""
    contrast: Tensor
    """[P]: indices into CONTRASTS."""
    level: Tensor
    """[P]: which slice of the context each is."""

    def per_plane(self, by_contrast: dict[str, Tensor]) -> Tensor:
        """Each contrast's [N, 1, ...], spread over the planes."""
        return torch.cat([by_contrast[name] for name in CONTRASTS], dim=1).index_select(1, self.contrast)


def box_mean(images: Tensor, side: int) -> Tensor:
    rows = functional.avg_pool2d(images, (side, 1), 1, (side // 2, 0), count_include_pad=False)
    return functional.avg_pool2d(rows, (1, side), 1, (0, side // 2), count_include_pad=False)


def plant_lesions(planes: Planes, regions: Tensor, deviations: Tensor, dice: Dice, share: float) -> Tensor:
    """Add soft ellipsoids to the white matter, in place, and return how much of each pixel of the slice is lesion.

    `regions` is [N, context, H, W]. `deviations` is [N, contrast]: a lesion is as plain as the scan has contrast.
    """
    _, context, height, width = regions.shape
    white = (regions[:, context // 2] == WHITE_MATTER).flatten(1).float()
    chosen = dice.chance(share) * (white.sum(1) > 50).view(-1, 1, 1, 1)
    if not dice.worth_computing(chosen):
        return torch.zeros_like(regions[:, :1])

    def each(low: float, high: float) -> Tensor:
        return dice.uniform(MOST_LESIONS, 1, 1, low=low, high=high)

    centre = dice.choose(white, MOST_LESIONS)[..., None, None]
    y = torch.arange(height, device=dice.device)[:, None] - centre // width + each(-0.5, 0.5)
    x = torch.arange(width, device=dice.device) - centre % width + each(-0.5, 0.5)
    smallest, largest = LESION_RADIUS_MM
    radius, stretch, angle = smallest * (largest / smallest) ** each(0, 1), each(1, 1.4), each(0, torch.pi)
    along, across = (y * angle.cos() + x * angle.sin()) / stretch, (x * angle.cos() - y * angle.sin()) * stretch
    z = (torch.arange(context, device=dice.device) - context // 2) * SLICE_MM + each(-0.8, 0.8) * radius
    distance = ((along**2 + across**2)[:, :, None] + z.transpose(2, 3)[..., None] ** 2).sqrt()
    strength = each(0.5, 1) * (each(0, 1) < dice.uniform(low=0.3)) * chosen
    edge = each(1.3, 3.5)[..., None] * (radius[..., None] - distance)
    field = (strength[..., None] * edge.sigmoid()).amax(1) * (1 - regions.clamp(0, 1))

    spread = dict(zip(CONTRASTS, deviations[..., None, None].split(1, dim=1), strict=True))
    darkening = -dice.uniform(low=0.6, high=2.2)
    change = {
        "t1": darkening * spread["t1"].clamp(max=0.28),
        "t1c": darkening * spread["t1c"].clamp(max=0.22),
        "t2": dice.uniform(low=1.2, high=2.6) * spread["t2"].clamp(max=0.45),
        "flair": dice.uniform(low=0.55, high=1.0),
    }
    planes.values.mul_(1 + planes.per_plane(change) * field.index_select(1, planes.level))
    return field[:, context // 2, None]


def loosen_mask(planes: Planes, context: int, dice: Dice) -> None:
    """Fill the mask's hollows and a rim around it with fluid and bone, as a mask that takes in the cisterns does."""
    chosen = dice.chance(LOOSE_MASK_CHANCE)
    if not dice.worth_computing(chosen):
        return
    nearness = box_mean((planes.values[:, :context] > 0).float(), 21)
    rim = (nearness > dice.uniform(low=0.2, high=0.45)).index_select(1, planes.level) * chosen * (planes.values == 0)
    knots = dice.uniform(1, 12, 12, low=0.1, high=1.6)
    fluid = functional.interpolate(knots, rim.shape[2:], mode="bilinear").clamp(max=1)
    t1 = dice.uniform(low=0.15, high=0.5) * (0.7 + 0.3 * fluid)
    filling = {"t1": t1, "t1c": t1, "t2": 0.4 + 1.8 * fluid, "flair": 0.45 - 0.2 * fluid}
    planes.values.add_(rim * planes.per_plane(filling) * (1 + 0.12 * dice.normal(*rim.shape[1:]).clamp(-3, 3)))
