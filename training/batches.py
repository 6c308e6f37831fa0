"""Drawing augmented training pairs from a pool, on its device and with no host round trip."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.runtime.contrasts import CONTRASTS, PAPER_TASKS, Task
from ptrt.runtime.intensity import standardise
from ptrt.training.pool import Pool
from ptrt.training.presets import Recipe
from ptrt.training.subjects import CANVAS, SLICE_MM, TISSUE_FLOOR

PAPER_TASK_ODDS = 2.0
EDGE_MARGIN = 6


class Batch(NamedTuple):
    stack: Tensor
    """[N, context, H, W], standardised."""
    target: Tensor
    """[N, 1, H, W], over its brain's median."""
    mask: Tensor
    """Where both have tissue."""
    peak: Tensor
    """[N, 1, 1, 1]: the target's 99.9th percentile, the range that errors are measured against."""
    task: Tensor
    source_contrast: Tensor

    def first(self, count: int) -> "Batch":
        return Batch(*(part[:count] for part in self))


class Sampler:
    def __init__(self, pool: Pool, recipe: Recipe) -> None:
        self.pool, self.recipe, self.device = pool, recipe, pool.planes.device
        shape = recipe.architecture
        tasks = [Task.from_key(key) for key in shape.tasks]
        self.contrasts = torch.tensor([[CONTRASTS.index(name) for name in task] for task in tasks], device=self.device)
        odds = [PAPER_TASK_ODDS if task in PAPER_TASKS else 1.0 for task in tasks]
        self.task_odds = torch.tensor(odds, device=self.device)
        reach = torch.arange(shape.context_slices, device=self.device) - shape.context_slices // 2
        self.context = reach * round(shape.context_mm / SLICE_MM)
        self.canvas = torch.tensor(CANVAS, device=self.device)

    def plain(self, slot: Tensor, depth: Tensor, task: Tensor) -> Batch:
        """Whole slices with no augmentation."""
        source, target = self._planes(slot, depth, task)
        return self._batch(source, target, source > 0, slot, task)

    def draw(self, size: int) -> Batch:
        chosen, task = self._choose(self.pool.odds.flatten(), size), self._choose(self.task_odds, size)
        slot, depth = chosen // self.pool.odds.shape[1], chosen % self.pool.odds.shape[1]
        planes = torch.cat(self._planes(slot, depth, task), dim=1)
        grid = self._grid(self.pool.bounds[slot, depth])
        tissue = functional.grid_sample(planes, grid, "nearest", align_corners=False) > 0
        planes = functional.grid_sample(planes, grid, "bicubic", align_corners=False).clamp(min=TISSUE_FLOOR) * tissue
        source, target, tissue = planes[:, :-1], planes[:, -1:], tissue[:, :-1]
        if self.recipe.full_augmentation:
            share = math.ceil(self.recipe.degraded_share * size)
            source[-share:], target[-share:] = self._degrade(source[-share:], target[-share:], tissue[-share:])
        return self._batch(source, target, tissue, slot, task, jitter=1.0)

    def _planes(self, slot: Tensor, depth: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        source, target = self.contrasts[task].unbind(1)
        depths = (depth[:, None] + self.context).clamp(0, self.pool.planes.shape[1] - 1)
        planes = self.pool.planes
        return planes[slot[:, None], depths, source[:, None]].float(), planes[slot, depth, target][:, None].float()

    def _batch(
        self, source: Tensor, target: Tensor, tissue: Tensor, slot: Tensor, task: Tensor, jitter: float = 0.0
    ) -> Batch:
        source_contrast, target_contrast = self.contrasts[task].unbind(1)
        mean, deviation, _ = self.pool.levels[slot, source_contrast][..., None, None, None].unbind(1)
        if jitter:  # a scan's statistics move with its coverage and its lesions
            mean = mean + 0.1 * deviation * self._normal(len(slot))
            deviation = deviation * (0.08 * self._normal(len(slot))).exp()
        stack = standardise(source.clone(), mean, deviation) * tissue
        centre = tissue.shape[1] // 2
        mask = tissue[:, centre : centre + 1] & (target > 0)
        peak = self.pool.levels[slot, target_contrast, 2].view(-1, 1, 1, 1)
        return Batch(stack, target * mask, mask, peak, task, source_contrast)

    def _choose(self, odds: Tensor, size: int) -> Tensor:
        ladder = odds.cumsum(0)
        draws = torch.rand(size, device=self.device) * ladder[-1]
        return torch.searchsorted(ladder, draws, right=True).clamp(max=len(odds) - 1)

    def _normal(self, size: int) -> Tensor:
        return torch.randn(size, 1, 1, 1, device=self.device)

    def _uniform(self, size: int) -> Tensor:
        return torch.rand(size, 1, 1, 1, device=self.device)

    def _sometimes(self, size: int, probability: float) -> Tensor:
        return (self._uniform(size) < probability).float()

    def _grid(self, bounds: Tensor) -> Tensor:
        """Flipped patches that often end near the brain's edge, as the runtime's crops do. Half turn and zoom."""
        size, side, full = len(bounds), self.recipe.patch, self.recipe.full_augmentation
        slack = ((bounds[..., 1] - bounds[..., 0] - side).abs() / 2 + EDGE_MARGIN) * full
        centre = (bounds.mean(-1) + slack * (2 * torch.rand_like(slack) - 1)).floor() + 0.5
        warped = self._sometimes(size, 0.5 * full)
        angle = math.radians(10) * self._normal(size) * warped
        zoom = 1 + 0.14 * (2 * self._uniform(size) - 1) * warped
        offsets = torch.arange(side, device=self.device) - (side - 1) / 2
        y, x = offsets.view(1, -1, 1, 1) * zoom, offsets.view(1, 1, -1, 1) * zoom * (1 - 2 * self._sometimes(size, 0.5))
        points = torch.cat([y * angle.cos() + x * angle.sin(), x * angle.cos() - y * angle.sin()], dim=-1)
        return ((2 * (points + centre[:, None, None]) + 1) / self.canvas - 1).flip(-1)

    def _degrade(self, source: Tensor, target: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
        """Other scanners: a bias field, gamma, thick slices along any axis, and noise."""
        size = len(source)

        def bias_field(strength: float, probability: float) -> Tensor:
            knots = strength * self._sometimes(size, probability) * torch.randn(size, 1, 3, 3, device=self.device)
            return functional.interpolate(knots, source.shape[2:], mode="bicubic", align_corners=True).exp()

        shared = bias_field(0.04, 0.5)
        gamma = (0.25 * self._normal(size) * self._sometimes(size, 0.5)).exp()
        source = source * shared * bias_field(0.04, 0.3)
        source = 1 + (source.clamp(min=TISSUE_FLOOR) ** gamma - 1) / gamma
        source = (source - 1) * tissue  # so that smoothing fades to typical tissue, not to black
        for axis, window in ((1, (3, 1, 1)), (2, (1, 5, 1)), (3, (1, 1, 5))):
            if source.shape[axis] >= max(window):
                padding = tuple(side // 2 for side in window)
                smooth = functional.avg_pool3d(source[:, None], window, 1, padding, count_include_pad=False)[:, 0]
                source = source.lerp(smooth, self._sometimes(size, 0.06) * self._uniform(size).sqrt())
        noise = 0.04 * self._uniform(size) * self._sometimes(size, 0.3) * torch.randn_like(source)
        return source + 1 + noise, target * shared
