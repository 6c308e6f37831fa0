"""A small tumour segmenter on T1, T2 and FLAIR: a stand-in for the paper's nnU-Net."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from ptrt.evaluation.labels import NECROSIS, OEDEMA, REGIONS, tissues
from ptrt.model import checkpoint
from ptrt.model.architecture import Levels
from ptrt.model.layers import FOLDED, Condition, Layer, PlainUNet, fold
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import BundleError, InputError
from ptrt.runtime.core.tasks import UNENHANCED
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.geometry import axial_spacing, axial_view, bounding_box, model_shape
from ptrt.runtime.imaging.intensity import standardise
from ptrt.runtime.imaging.scan import Scan, same_grid
from ptrt.training.budget import Budget, spend
from ptrt.training.optimiser import Optimiser
from ptrt.training.presets import PRESETS
from ptrt.training.subjects import CANVAS

SEGMENTED = ("whole", "core")  # enhancing tumour is defined by T1c, which is no input
LEVELS = Levels((32, 64, 96, 128), down=(1, 1, 2, 2), up=(1, 1, 1))
CONTEXT, CONTEXT_MM = 3, 2.0
BATCH = {"cuda": 32, "cpu": 4}
LEAVE_OUT_CHANCE = 0.5
SMALLEST_PART = 0.1  # of the largest; smaller islands are dropped


class Segmenter(nn.Module):
    def __init__(self, levels: Levels) -> None:
        super().__init__()
        self.levels = levels
        self.body = PlainUNet(Layer(FOLDED * CONTEXT * len(UNENHANCED), levels.widths[0], 1), levels, tasks=1)
        self.head = Layer(levels.widths[0], FOLDED * len(SEGMENTED), 1, kernel=1, relu=False, gain=0.2)
        nn.init.constant_(self.head.task_bias, -3)  # tumour is rare

    def forward(self, stacks: Tensor) -> Tensor:
        """[N, context, contrast, H, W] to logits [N, region, H, W]. A contrast that is left out is all zero."""
        condition = Condition(stacks.new_zeros((), dtype=torch.long))
        spread = 4 * stacks - 3 * (stacks > 0)  # tissue stays around 1, with four times the contrast
        features = self.body(fold(spread.flatten(1, 2)), condition)
        return functional.pixel_shuffle(self.head(features, condition).float(), 2)


def standardised(scan: Scan) -> np.ndarray:
    """Axial slices on the synthesiser's input scale, where a real and a synthetic scan's units both cancel."""
    brain, volume = find_brain(scan), np.zeros(axial_view(scan.voxels, scan.affine).shape, np.float16)
    volume[brain.box] = standardise(brain.values(), brain.levels.mean, brain.levels.deviation) * brain.mask
    return volume


def read_subject(subject: Subject) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Images [z, contrast, y, x], tissues [z, y, x], and the spacing of z, y and x."""
    *scans, labels = (read_scan(subject.scans[kind]) for kind in (*UNENHANCED, LABELS))
    for scan in scans:
        if not same_grid(scan, labels):
            raise InputError(f"{scan.name}: not on the grid of {labels.name}; register them first")
    truth, spacing = axial_view(tissues(labels.voxels, name=labels.name), labels.affine), axial_spacing(labels.affine)
    if model_shape(truth.shape, spacing)[1:] != truth.shape[1:]:
        raise InputError(f"{labels.name}: the segmenter needs about 1 mm in the axial plane; resample the subject")
    return np.stack([standardised(scan) for scan in scans], axis=1), truth, spacing


def neighbours(count: int, slice_mm: float) -> Tensor:
    """[count, context]: the slices that each slice is shown with."""
    reach = (torch.arange(CONTEXT) - CONTEXT // 2) * round(CONTEXT_MM / slice_mm)
    return (torch.arange(count)[:, None] + reach).clamp(0, count - 1)


class LabelledSlices:
    """Every training slice, on the device, drawn with no host round trip."""

    def __init__(self, subjects: Sequence[Subject], device: torch.device) -> None:
        images, regions, stacks, count = [], [], [], 0
        with ThreadPoolExecutor(min(8, granted_threads())) as readers:
            for image, region, slice_mm in readers.map(self._cropped, subjects):
                stacks.append(neighbours(len(image), slice_mm) + count)
                count += len(image)
                spare = np.subtract(CANVAS, image.shape[2:]).tolist()
                centring = [side for n in reversed(spare) for side in (n // 2, n - n // 2)]  # negative padding crops
                images.append(functional.pad(torch.from_numpy(image).to(device), centring))
                regions.append(functional.pad(torch.from_numpy(region).to(device), centring))
        self.images, self.regions, self.stacks = torch.cat(images), torch.cat(regions), torch.cat(stacks).to(device)
        with_tumour = self.regions.flatten(1).amax(1).nonzero()[:, 0]
        self.choices = torch.cat([torch.arange(len(self.images), device=device), with_tumour])

    @staticmethod
    def _cropped(subject: Subject) -> tuple[np.ndarray, np.ndarray, float]:
        images, truth, spacing = read_subject(subject)
        z, y, x = bounding_box(np.asarray(images.any(axis=1)))
        regions = np.stack([np.isin(truth[z, y, x], REGIONS[region]) for region in SEGMENTED], axis=1)
        return images[z, :, y, x].copy(), regions.astype(np.uint8, order="C"), float(spacing[0])

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        """Flipped and jittered. Some lack one contrast, so that leaving it out is a case the network knows."""
        device = self.images.device
        chosen = self.choices[torch.randint(len(self.choices), (size,), device=device)]
        stacks, regions = self.images[self.stacks[chosen]].float(), self.regions[chosen][:, None].float()
        for axis in (-1, -2):
            flipped = torch.rand(size, 1, 1, 1, 1, device=device) < 0.5
            stacks, regions = (torch.where(flipped, part.flip(axis), part) for part in (stacks, regions))
        gain, offset, noise = torch.randn(3, size, 1, len(UNENHANCED), 1, 1, device=device)
        jittered = 1 + (stacks - 1) * (0.15 * gain).exp() + 0.03 * offset + 0.015 * noise * torch.randn_like(stacks)
        # A draw past the last contrast leaves none out.
        left_out = (torch.rand(size, 1, device=device) * len(UNENHANCED) / LEAVE_OUT_CHANCE).long()
        kept = left_out != torch.arange(len(UNENHANCED), device=device)
        return jittered.clamp(min=0.01) * (stacks > 0) * kept[:, None, :, None, None], regions[:, 0]


def segmentation_loss(logits: Tensor, regions: Tensor) -> Tensor:
    """Cross-entropy plus soft Dice over the whole batch, as nnU-Net has it."""
    chance, within = logits.sigmoid(), (0, 2, 3)
    overlap = (2 * (chance * regions).sum(within) + 1) / ((chance + regions).sum(within) + 1)
    return (functional.softplus(logits) - logits * regions).mean() + 1 - overlap.mean()


def train_segmenter(
    subjects: Sequence[Subject], steps: int, device: torch.device, seed: int = 0, levels: Levels = LEVELS
) -> tuple[Segmenter, dict[str, Any]]:
    """The moving average of its weights, and how it was trained."""
    torch.manual_seed(seed)
    slices, budget, batch = LabelledSlices(subjects, device), Budget(steps), BATCH[device.type]
    optimiser = Optimiser(Segmenter(levels).to(device), PRESETS["small"].with_architecture(task_kernels=False))

    def step() -> Tensor:
        stacks, regions = slices.draw(batch)
        return optimiser.step(lambda: segmentation_loss(optimiser.model(stacks), regions))

    losses = list(spend(budget, optimiser, step))
    assert isinstance(optimiser.average, Segmenter)
    return optimiser.average, {
        "steps": steps,
        "batch": batch,
        "seed": seed,
        "subjects": len(subjects),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "seconds": round(budget.seconds, 1),
        "skipped": int(optimiser.skipped),
        "loss": round(float(np.median(losses[-10:])), 4),
    }


def pack_segmenter(model: Segmenter, training: dict[str, Any]) -> bytes:
    weights = {name: tensor.half() for name, tensor in model.state_dict().items()}
    return checkpoint.pack(weights, {"segmenter": asdict(model.levels), "training": training})


def load_segmenter(path: Path) -> tuple[Segmenter, dict[str, Any]]:
    try:
        weights, facts = checkpoint.unpack(str(path))
        model = Segmenter(Levels(**{name: tuple(values) for name, values in facts["segmenter"].items()}))
    except (OSError, ValueError, KeyError) as error:
        raise BundleError(f"{path}: not a segmenter ({error}); make one with the `train` command") from error
    model.load_state_dict(weights)
    return model.requires_grad_(False), facts["training"]


@torch.no_grad()
def segment(model: Segmenter, images: np.ndarray, slice_mm: float) -> np.ndarray:
    """BraTS labels [z, y, x] from images [z, contrast, y, x]. All of the core is given necrosis's label."""
    device, tissue = next(model.parameters()).device, np.asarray(images.any(axis=1))
    z, y, x = box = bounding_box(tissue)
    planes, stride = torch.from_numpy(images[z, :, y, x]).to(device).float(), 2 ** len(model.levels.widths)
    height, width = planes.shape[2:]
    planes = functional.pad(planes, [0, -width % stride, 0, -height % stride])
    chunks = neighbours(len(planes), slice_mm).to(device).split(BATCH[device.type])
    found = torch.cat([model(planes[chunk]) > 0 for chunk in chunks])[..., :height, :width].cpu().numpy()
    parts, _ = ndimage.label(found[:, 0] & tissue[box])
    sizes = np.bincount(parts.ravel())
    sizes[0] = 0
    whole = (sizes > SMALLEST_PART * sizes.max())[parts]
    labels = np.zeros(tissue.shape, np.uint8)
    labels[box] = np.where(found[:, 1], NECROSIS, OEDEMA) * whole
    return labels
