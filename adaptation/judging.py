"""Whether a task's new rows are better: nearer the real scans, with no fewer lesions kept and no more invented."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ptrt.adaptation.learning import Rows
from ptrt.adaptation.site import Site
from ptrt.calibration.examples import Example
from ptrt.calibration.gate import slice_scores
from ptrt.evaluation.lesions import Lesions
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.bundle.graphs import FP32
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.overlay import Overlay, OwnTask
from ptrt.runtime.bundle.probe import probe_slices
from ptrt.runtime.core.tasks import Task, without_agent
from ptrt.training.batches import Batch, Sampler
from ptrt.training.regions import TUMOUR
from ptrt.training.subjects import SLICE_MM

SCORED_SLICES, PLANTED_SLICES, LESION_SLICES = 9, 6, 6
PLANTINGS = 4
PLANTED_CORE = 0.35
LEAST_GAIN = 0.1  # points of SSIM
NO_NEARER = "no nearer the real scans"
VOXEL = np.diag([1, 1, SLICE_MM, 1])


class Scores(NamedTuple):
    ssim: float
    psnr: float
    planted_kept: int
    real_kept: int
    invented: int

    def shortfall(self, before: "Scores") -> str | None:
        """Why these are no improvement."""
        if self.ssim < before.ssim + LEAST_GAIN or self.psnr < before.psnr:
            return NO_NEARER
        if self.planted_kept < before.planted_kept or self.real_kept < before.real_kept:
            return "loses lesions"
        # One faint spot more or less is chance.
        return "invents lesions" if self.invented > 1.1 * before.invented + 1 else None


def spread(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The slots and depths of up to `count` of the chosen slices, evenly among them."""
    places = chosen.nonzero()
    slots, depths = places[((torch.arange(count) + 0.5) * len(places) / count).long().unique()].T
    return slots, depths


def as_example(batch: Batch, task: Task) -> Example:
    return Example(probe_slices(np.split(batch.stack.numpy(), len(task.sources), axis=1)), batch.target[:, 0].numpy())


class Judge:
    """Holds one task's held-out slices, the same with planted lesions, and the site's slices with most real ones."""

    def __init__(self, site: Site, sampler: Sampler, task: Task) -> None:
        self.task, index, held_out = task, site.tasks.index(task), site.held_out[task]
        self.scored = as_example(sampler.plain(*spread(held_out, SCORED_SLICES), index), task)
        planted = sampler.plain(*spread(held_out, PLANTED_SLICES), index, PLANTINGS)
        marked = site.pool.planes[:, :, -1] >= TUMOUR
        # Outlines count many small lesions for more than one large one.
        outlines = (marked[..., 1:] != marked[..., :-1]).sum((2, 3)) * sampler.subject_odds()[index, :, None]
        slots, depths = torch.unravel_index(outlines.flatten().topk(LESION_SLICES).indices, outlines.shape)
        self._planted = as_example(planted, task)
        self._with_lesions = as_example(sampler.plain(slots, depths, index), task)
        self._planted_lesions = self._lesions(self._planted, planted.emphasis[:, 0].numpy() > PLANTED_CORE)
        self._real_lesions = self._lesions(self._with_lesions, marked[slots, depths].numpy())
        self.planted, self.real = (sum(map(len, found)) for found in (self._planted_lesions, self._real_lesions))

    def _bright(self, image: np.ndarray) -> np.ndarray:
        """As a volume of one slice, in which lesions are bright. In a T1 they are dark."""
        image = np.where(image > 0, 1 / image.clip(min=0.25), 0) if without_agent(self.task.target) == "t1" else image
        return image.T[..., None]

    def _lesions(self, example: Example, marks: np.ndarray) -> list[Lesions]:
        pairs = zip(example.real, marks, strict=True)
        return [Lesions(self._bright(real), marked.T[..., None], VOXEL) for real, marked in pairs if real.any()]

    def scores(self, bundle: Bundle, rows: Rows) -> tuple[Scores, np.ndarray]:
        """Also the images of the held-out slices."""
        view = bundle.under(Overlay({self.task: OwnTask(weights=rows)}))
        with open_backend("torch", view, Settings(FP32)) as backend:

            def made(example: Example) -> np.ndarray:
                return backend.run_unproven(example.slices, self.task).clip(min=1e-3) * (example.real > 0)

            def counts(example: Example, lesions: list[Lesions]) -> list[int]:
                images = (image for image, real in zip(made(example), example.real, strict=True) if real.any())
                found = [one.scores(self._bright(image)) for one, image in zip(lesions, images, strict=True)]
                return [int(sum(scores[name] for scores in found)) for name in ("lesions_kept", "lesions_invented")]

            images = made(self.scored)
            planted, real = counts(self._planted, self._planted_lesions), counts(self._with_lesions, self._real_lesions)
        ssim, psnr = slice_scores([self.scored], [images])
        return Scores(round(ssim, 2), round(psnr, 2), planted[0], real[0], planted[1] + real[1]), images
