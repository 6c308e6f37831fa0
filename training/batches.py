"""Drawing augmented training examples from a pool, on its device and with no host round trip."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED, PAPER_TASKS, Task
from ptrt.runtime.imaging.intensity import standardise
from ptrt.training import scanners
from ptrt.training.anatomy import Planes, loosen_mask, plant_lesions
from ptrt.training.dice import Dice
from ptrt.training.pool import Pool
from ptrt.training.presets import Recipe
from ptrt.training.regions import BRIGHT_SPOT, TUMOUR
from ptrt.training.subjects import CANVAS, SLICE_MM, TISSUE_FLOOR

SOURCES_OF_PARTS = (3, 2, 1, 1)
SIDE_SHARE = 36  # one slice in this many also trains the draws and the indifference to cropping
EDGE_MARGIN = 6
HEALTHY_ODDS = 2.0
MISALIGNED_CHANCE = 0.2
MISALIGNMENT_MM = 0.7
TUMOUR_EMPHASIS = 1.0
LESION_EMPHASIS = 8.0
T1, FLAIR = CONTRASTS.index("t1"), CONTRASTS.index("flair")
HEALTHY_TASK = Task(("t1",), "flair")


class Batch(NamedTuple):
    """Slices of one task."""

    stack: Tensor
    """[N, sources × context, H, W], standardised."""
    target: Tensor
    """[N, 1, H, W], over its brain's median."""
    mask: Tensor
    """Where the first source and the target have tissue."""
    peak: Tensor
    """[N, 1, 1, 1]: the target's 99.9th percentile, the range that errors are measured against."""
    emphasis: Tensor
    """[N, 1, H, W]: how many times over an error counts again, around lesions and tumours."""
    is_ceiling: Tensor
    """[N, 1, 1, 1]: whether the target only says how bright a healthy FLAIR can be."""
    task: Tensor

    def first(self, count: int) -> "Batch":
        return Batch._make([*(tensor[:count] for tensor in self[:-1]), self.task])


class Part(NamedTuple):
    batch: Batch
    dice: Dice
    side_slices: int = 0


def task_odds(task: Task) -> float:
    """Most subjects who lack a contrast lack T1c as well."""
    if task in PAPER_TASKS:
        return 5.0
    return 1.0 if ENHANCED in task.contrasts else 3.0


class Sampler:
    def __init__(self, pool: Pool, recipe: Recipe) -> None:
        self.pool, self.recipe, self.device = pool, recipe, pool.planes.device
        shape, on_device = recipe.architecture, partial(torch.tensor, device=self.device)
        self.tasks = [Task.from_key(key) for key in shape.tasks]
        rows = [[*task.sources, *[task.target] * (len(CONTRASTS) - len(task.sources))] for task in self.tasks]
        self._contrasts = on_device([[CONTRASTS.index(name) for name in row] for row in rows])
        """[task, 4]: its sources, and then its target to the end of the row."""
        self._task_odds = {
            count: on_device([task_odds(task) * (len(task.sources) == count) for task in self.tasks])
            for count in {len(task.sources) for task in self.tasks}
        }
        self._takes_healthy = on_device([task == HEALTHY_TASK for task in self.tasks])
        self._levels = torch.arange(shape.context_slices, device=self.device)
        self._centre = shape.context_slices // 2
        self._reach = (self._levels - self._centre) * round(shape.context_mm / SLICE_MM)
        self.canvas, self._draws = on_device(CANVAS), 0

    def subject_odds(self, healthy_odds: float = 0.0) -> Tensor:
        """[task, slot]: 1 for the subjects who have all of a task's contrasts."""
        complete = self.pool.present[:, self._contrasts].all(-1).T
        healthy = self._takes_healthy[:, None] & self.pool.healthy & self.pool.present[:, T1]
        return torch.where(complete, 1.0, healthy * healthy_odds)

    def plain(self, slot: Tensor, depth: Tensor, task: int, plantings: int = 0) -> Batch:
        """Whole slices with no augmentation. Lesions are planted so many times over, and `emphasis` shows them."""
        index, levels = torch.tensor(task, device=self.device), self.pool.levels[slot]
        planes, regions = self._planes(slot, depth, index, len(self.tasks[task].sources))
        lesions = torch.zeros_like(regions[:, :1])
        for _ in range(plantings):
            lesions = lesions.maximum(plant_lesions(planes, regions, levels[..., 1], Dice(len(slot), self.device), 1))
        return self._batch(planes, levels, slot, index, lesions)

    def parts(self, size: int) -> list[Callable[[], Part]]:
        """One step's slices, in parts of one task each. The calls may run on different threads."""
        wanted = [count if count in self._task_odds else min(self._task_odds) for count in SOURCES_OF_PARTS]
        counts = wanted[: min(size, len(self.tasks))] if len(self.tasks) < len(wanted) else wanted[:size]
        counts[: len(self._task_odds)] = sorted(self._task_odds, reverse=True)[: len(counts)]
        each, self._draws = size // len(counts), self._draws + 1

        def side_slices(part: int) -> int:
            if self.device.type == "cuda":  # a captured step is the same every time
                return max(1, each // SIDE_SHARE)
            return ((self._draws + 3 * part) * each % SIDE_SHARE + each) // SIDE_SHARE

        return [
            partial(self._draw, count, Dice(each, self.device), side_slices(part)) for part, count in enumerate(counts)
        ]

    def losses(self, size: int, loss: Callable[[Any, Part, Recipe], Tensor], model: Any) -> list[Callable[[], Tensor]]:
        """For `Optimiser.step`: each draws one part, and gives the model's loss on it."""

        def loss_of(draw: Callable[[], Part]) -> Tensor:
            with torch.autocast(self.device.type, enabled=False):
                part = draw()
            return loss(model, part, self.recipe)

        return [partial(loss_of, draw) for draw in self.parts(size)]

    def _draw(self, sources: int, dice: Dice, side_slices: int) -> Part:
        odds = self.subject_odds(HEALTHY_ODDS)
        task = dice.choose(self._task_odds[sources] * (odds.sum(1) > 0))[0, 0]
        chosen = dice.choose((self.pool.odds * odds[task.view(1)].T).flatten())[:, 0]
        slot, depth = chosen // self.pool.odds.shape[1], chosen % self.pool.odds.shape[1]
        planes, regions = self._planes(slot, depth, task, sources)
        grid = self.grid(self.pool.bounds[slot, depth], dice)
        regions = functional.grid_sample(regions, grid, "nearest", align_corners=False)
        planes, levels = self._warp(planes, grid, dice), self.pool.levels[slot]
        emphasis = torch.zeros_like(regions[:, :1])
        if self.recipe.full_augmentation:
            lesions = plant_lesions(planes, regions, levels[..., 1], dice, self.recipe.lesion_share)
            emphasis = self._emphasis(planes, regions[:, self._centre, None], lesions)
            self._change_scanner(planes, regions, levels, dice)
        # A scan's statistics move with its coverage and its lesions.
        levels[..., 0] += 0.1 * levels[..., 1] * dice.normal(len(CONTRASTS))
        levels[..., 1] *= (0.08 * dice.normal(len(CONTRASTS))).exp()
        return Part(self._batch(planes, levels, slot, task, emphasis), dice, side_slices)

    def _planes(self, slot: Tensor, depth: Tensor, task: Tensor, sources: int) -> tuple[Planes, Tensor]:
        contrasts, context = self._contrasts[task.view(1)][0], len(self._levels)
        contrast = torch.cat([contrasts[:sources, None].expand(-1, context).flatten(), contrasts[-1:]])
        level = torch.cat([self._levels.repeat(sources), self._levels[self._centre, None]])
        depths = (depth[:, None] + self._reach).clamp(0, self.pool.planes.shape[1] - 1)
        values = self.pool.planes[slot[:, None], depths[:, level], contrast].float()
        return Planes(values, contrast, level), self.pool.planes[:, :, -1][slot[:, None], depths].float()

    def _sources(self, planes: Planes) -> list[tuple[Tensor, Tensor]]:
        """Each source's slices as a view, and its contrast as [1]."""
        context = len(self._levels)
        return list(zip(planes.values[:, :-1].split(context, 1), planes.contrast[:-1:context, None], strict=True))

    def _batch(self, planes: Planes, levels: Tensor, slot: Tensor, task: Tensor, emphasis: Tensor) -> Batch:
        stacks: list[Tensor] = []
        tissue = planes.values[:, : len(self._levels)] > 0
        for source, contrast in self._sources(planes):
            mean, deviation, _ = levels[:, contrast, :, None, None].unbind(2)
            stack = standardise(source.clone(), mean, deviation) * tissue
            stacks.append(torch.where(source > 0, stack, stacks[0]) if stacks else stack)
        first, contrast = planes.values[:, self._centre, None], planes.contrast[-1:]
        is_ceiling = ~self.pool.present[slot][:, contrast, None, None] & (contrast == FLAIR)
        # A healthy FLAIR is dark where the T1 shows fluid, and nowhere much above its median.
        target = torch.where(is_ceiling, (2 * first).clamp(0.6, 1.3), planes.values[:, -1:])
        mask = (first > 0) & (target > 0)
        peak = torch.where(is_ceiling, 2.0, levels[:, contrast, 2, None, None])
        return Batch(torch.cat(stacks, 1), target * mask, mask, peak, emphasis, is_ceiling, task)

    def grid(self, bounds: Tensor, dice: Dice, slack: float | None = None) -> Tensor:
        """Flipped patches that often end near the brain's edge, as the runtime's crops do. Some turn and zoom."""
        side, full = self.recipe.patch, self.recipe.full_augmentation
        reach = slack or ((bounds[..., 1] - bounds[..., 0] - side).abs() / 2 + EDGE_MARGIN) * full
        centre = (bounds.mean(-1) + reach * dice.uniform(2, low=-1)).floor() + 0.5
        warped = dice.chance(0.4 * full)
        angle, zoom = math.radians(10) * dice.normal() * warped, 1 + 0.14 * dice.uniform(low=-1) * warped
        offsets = torch.arange(side, device=self.device) - (side - 1) / 2
        y, x = offsets.view(1, -1, 1, 1) * zoom, offsets.view(1, 1, -1, 1) * zoom * (1 - 2 * dice.chance(0.5))
        points = torch.cat([y * angle.cos() + x * angle.sin(), x * angle.cos() - y * angle.sin()], dim=-1)
        return ((2 * (points + centre[:, None, None]) + 1) / self.canvas - 1).flip(-1)

    def _warp(self, planes: Planes, grid: Tensor, dice: Dice) -> Planes:
        """Sample the patch. Further sources are sometimes a little off."""

        def misaligned() -> Tensor:
            chosen = dice.chance(MISALIGNED_CHANCE * self.recipe.full_augmentation)
            return grid + chosen * MISALIGNMENT_MM * dice.normal(1, 1, 2) * 2 / self.canvas.flip(0)

        first, *further = (source for source, _ in self._sources(planes))
        patches = [sample_patch(first, grid), *(sample_patch(source, misaligned()) for source in further)]
        return planes._replace(values=torch.cat([*patches, sample_patch(planes.values[:, -1:], grid)], dim=1))

    def _emphasis(self, planes: Planes, regions: Tensor, lesions: Tensor) -> Tensor:
        def widened(where: Tensor) -> Tensor:
            return functional.max_pool2d(where.float(), 5, 1, 2)

        # Pressed to draw lesions that a T1 barely shows, a model would draw them on every dark speck.
        shown = torch.where((planes.contrast[:-1] >= CONTRASTS.index("t2")).any(), 1.0, 0.25)
        small = widened((lesions > 0.15) | (regions == BRIGHT_SPOT))
        return TUMOUR_EMPHASIS * widened(regions == TUMOUR) + LESION_EMPHASIS * shown * small

    def _change_scanner(self, planes: Planes, regions: Tensor, levels: Tensor, dice: Dice) -> None:
        """In place. The levels follow each source's change, as they would if it had been scanned that way."""
        sources, share = self._sources(planes), self.recipe.degraded_share
        before = [moments(source) for source, _ in sources]
        loosen_mask(planes, len(self._levels), dice)
        planes.values.mul_(scanners.bias_field(dice, planes.values.shape[2:], 0.5 * share))
        for position, ((source, contrast), (mean, variance)) in enumerate(zip(sources, before, strict=True)):
            is_t1 = contrast <= CONTRASTS.index(ENHANCED)
            source.copy_(scanners.degrade(scanners.darken_fluid(source, regions, is_t1, dice), dice, share))
            new_mean, new_variance = moments(source)
            levels[:, contrast, 0] += (new_mean - mean).clamp(-0.1, 0.1)
            levels[:, contrast, 1] *= ((new_variance + 0.01) / (variance + 0.01)).sqrt().clamp(0.7, 1.4)
            if position:
                source.copy_(scanners.cut_short(source, dice))


def sample_patch(images: Tensor, grid: Tensor) -> Tensor:
    tissue = functional.grid_sample(images, grid, "nearest", align_corners=False) > 0
    return functional.grid_sample(images, grid, "bicubic", align_corners=False).clamp(min=TISSUE_FLOOR) * tissue


def moments(source: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each slice's tissue, as [N, 1]."""
    values = source.flatten(1)
    count = values.sign().sum(1, keepdim=True).clamp(min=1)
    mean = values.sum(1, keepdim=True) / count
    return mean, values.square().sum(1, keepdim=True) / count - mean**2
