"""Scores and a picture on held-out subjects, while training runs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ptrt.training import losses
from ptrt.training.batches import Batch, Sampler

MAX_SUBJECTS = 200
SLICES = 224
MOST_SLICES_PER_TASK = 24
CHUNK = 8


@dataclass(frozen=True)
class Validation:
    scores: dict[str, dict[str, float]]
    """By task: SSIM in %, PSNR in dB, and the ratio of synthetic to real gradient."""
    picture: list[list[np.ndarray]]
    """A row per task: first source, synthetic, real."""

    @property
    def mean_ssim(self) -> float:
        return float(np.mean([scores["ssim"] for scores in self.scores.values()]))


def validation_batches(sampler: Sampler, task: int) -> list[Batch]:
    """Slices near the middle of every subject in the sampler's pool who has the task's contrasts."""
    slots, depth = sampler.subject_odds()[task].nonzero()[:, 0], sampler.pool.odds.shape[1]
    wanted = min(MOST_SLICES_PER_TASK, SLICES // len(sampler.tasks))
    per_subject = min(depth, -(-wanted // max(1, len(slots))), 5)
    depths = depth // 2 + (torch.arange(per_subject, device=sampler.device) - per_subject // 2) * 6
    pairs = torch.cartesian_prod(depths, slots)
    pairs = pairs[sampler.pool.odds[pairs[:, 1], pairs[:, 0]] > 0]
    return [sampler.plain(part[:, 1], part[:, 0], task) for part in pairs.split(CHUNK) if len(part)]


@torch.no_grad()
def validate(model: Callable[[Tensor, Tensor], Tensor], sampler: Sampler) -> Validation:
    scores, picture = {}, []
    for index, task in enumerate(sampler.recipe.architecture.tasks):
        if not (batches := validation_batches(sampler, index)):
            continue
        results = [model(batch.stack, batch.task) * batch.mask for batch in batches]
        rows = torch.cat([_scores(result, batch) for result, batch in zip(results, batches, strict=True)])
        scores[task] = dict(zip(("ssim", "psnr", "detail"), rows.mean(0).tolist(), strict=True))
        shown = batches[0]
        images = (shown.stack[0, sampler.recipe.architecture.context_slices // 2], results[0][0, 0], shown.target[0, 0])
        picture.append([image.cpu().numpy() for image in images])
    return Validation(scores, picture)


def _scores(result: Tensor, batch: Batch) -> Tensor:
    """[N, 3], after fitting one gain, since MRI units are arbitrary."""
    within = (1, 2, 3)
    gain = (result * batch.target).sum(within, True) / result.square().sum(within, True).clamp(min=1e-9)
    peak = batch.target.amax(within, True)
    result, target = (result * gain / peak).clamp(0, 1), batch.target / peak
    psnr = -10 * (result - target).square().mean(within).clamp(min=1e-12).log10()
    return torch.stack([100 * losses.ssim_map(result, target).mean(within), psnr, losses.detail(result, target)], dim=1)
