"""Running a PyTorch model on whole held-out volumes, prepared as the runtime prepares them, and scoring it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ptrt.evaluation.metrics import FRAME, Scores, image_scores
from ptrt.evaluation.uncertainty import error_ranking
from ptrt.model.architecture import Architecture
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS, PAPER_TASKS, Task
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.geometry import axial_view
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.intensity import OUTPUT_FLOOR
from ptrt.runtime.imaging.scan import Scan
from ptrt.training.optimiser import uses_bfloat16

SAMPLES = 8
CHUNK = {"cuda": 48, "cpu": 4}


@dataclass(frozen=True)
class Case:
    task: Task
    source: Scan
    real: Scan
    prepared: Grid


def load_cases(subject: Subject, shape: Architecture) -> list[Case]:
    """One for each of the paper's tasks."""
    scans = {contrast: read_scan(subject.scans[contrast]) for contrast in CONTRASTS}
    network = Network(PAPER_TASKS, shape.steps, shape.stride, shape.context_slices, shape.context_mm, croppable=True)
    pairs = [(task, scans[task.source], scans[task.target]) for task in PAPER_TASKS]
    return [Case(*pair, Grid(pair[1], find_brain(pair[1]), network, FRAME)) for pair in pairs]


@torch.no_grad()
def predict(model: nn.Module, shape: Architecture, case: Case, samples: int = 0) -> np.ndarray:
    """[1, N, H, W]: the default answer. With samples, their mean and standard deviation follow it."""
    device, slices = next(model.parameters()).device, case.prepared.slices
    planes, mask = (torch.from_numpy(array).to(device) for array in (slices.planes, slices.mask))
    task = torch.tensor(shape.tasks.index(case.task.key), device=device)
    context, chunk = torch.arange(slices.context, device=device) * slices.context_step, CHUNK[device.type]
    parts = []
    for start in range(0, len(mask), chunk):
        # The last chunk is filled up, as cuDNN spends longer planning for a new shape than running it.
        z = torch.arange(start, start + chunk, device=device).clamp(max=len(mask) - 1)
        stack = planes[z[:, None] * slices.slice_step + context]
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device)):
            maps = [model(stack, task)]
            if samples:
                noise = torch.randn(samples, chunk, shape.steps, *mask.shape[1:], device=device) * mask[z][:, None]
                if shape.latent_skip:  # as the runtime's stratified draws are
                    noise = (noise - noise.mean(0)) / noise.std(0).clamp(min=1e-6)
                drawn = torch.stack([model(stack, task, draw) for draw in noise])
                maps += [drawn.mean(0), drawn.std(0)]
        parts.append(torch.stack(maps)[:, :, 0])
    return torch.cat(parts, dim=1)[:, : len(mask)].float().cpu().numpy()


def score(case: Case, maps: np.ndarray) -> Scores:
    """Of what `predict` gave. This needs no device, so it can run beside training."""

    def restored(values: np.ndarray, floor: float = OUTPUT_FLOOR) -> np.ndarray:
        return axial_view(case.prepared.restore(values, floor), case.source.affine).T

    source, real = (axial_view(scan.voxels, scan.affine).T for scan in (case.source, case.real))
    scores = image_scores(restored(maps[0]), real)
    if len(maps) > 1:
        scores |= error_ranking(restored(maps[1]), restored(maps[2], 0), real, source)
    return scores
