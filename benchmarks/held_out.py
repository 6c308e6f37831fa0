"""Running a PyTorch model on whole held-out volumes, prepared as the runtime prepares them, and scoring it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ptrt.evaluation.loading import in_ras
from ptrt.evaluation.metrics import image_scores
from ptrt.evaluation.truth import check_brain_alone
from ptrt.evaluation.uncertainty import error_ranking
from ptrt.model.architecture import Architecture
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import PAPER_TASKS, UNENHANCED, Task
from ptrt.runtime.formats.volumes import read_real_scans
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.comparison import FRAME, Scores
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.intensity import OUTPUT_FLOOR
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.imaging.slices import Slices
from ptrt.training.optimiser import uses_bfloat16

SAMPLES = 8
CHUNK = {"cuda": 48, "cpu": 4}


@dataclass(frozen=True)
class Case:
    task: Task
    source: Scan
    real: Scan
    grid: Grid
    slices: Slices


def load_cases(subject: Subject, shape: Architecture) -> list[Case]:
    """One for each of the paper's tasks."""
    read = read_real_scans([subject.scans[contrast] for contrast in UNENHANCED])
    scans = dict(zip(UNENHANCED, map(in_ras, read), strict=True))
    network = Network(PAPER_TASKS, shape.steps, shape.stride, shape.context_slices, shape.context_mm, croppable=True)
    cases = []
    for task in PAPER_TASKS:
        source, real = scans[task.sources[0]], scans[task.target]
        check_brain_alone(real)
        brain = find_brain(source)
        grid = Grid(source, brain, network)
        cases.append(Case(task, source, real, grid, grid.slices(brain)))
    return cases


@torch.no_grad()
def predict(model: nn.Module, shape: Architecture, case: Case, samples: int = 0) -> np.ndarray:
    """[1, N, H, W]: the default answer. With samples, their mean and standard deviation follow it."""
    device, slices = next(model.parameters()).device, case.slices
    # cuDNN spends longer planning for a new shape than running it, so slices and the last chunk are filled up.
    count, height, width = slices.mask.shape
    spare = (0, max(FRAME - width, 0), 0, max(FRAME - height, 0)) if device.type == "cuda" else (0, 0)
    planes, mask = (functional.pad(torch.from_numpy(a).to(device), spare) for a in (slices.planes[0], slices.mask))
    task = torch.tensor(shape.tasks.index(case.task.key), device=device)
    context, chunk = torch.arange(slices.context, device=device) * slices.context_step, CHUNK[device.type]
    parts = []
    for start in range(0, count, chunk):
        z = torch.arange(start, start + chunk, device=device).clamp(max=count - 1)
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
    return torch.cat(parts, dim=1)[:, :count, :height, :width].float().cpu().numpy()


def score(case: Case, maps: np.ndarray) -> Scores:
    """Of what `predict` gave. This needs no device, so it can run beside training."""

    source, real = case.source.voxels, case.real.voxels
    scores = image_scores(case.grid.restore(maps[0], OUTPUT_FLOOR), real)
    if len(maps) > 1:
        scores |= error_ranking(case.grid.restore(maps[1], OUTPUT_FLOOR), case.grid.restore(maps[2], 0), real, source)
    return scores
