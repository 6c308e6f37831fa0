"""What a short training run is given, and the held-out slices that its PyTorch model is scored on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptrt.calibration.examples import MOST_SLICES_EACH, Example, Examples
from ptrt.calibration.gate import slice_scores
from ptrt.export.exporter import network_of
from ptrt.model.architecture import Architecture
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.imaging.comparison import Scores, fitted_gain
from ptrt.runtime.imaging.slices import SIDE_MULTIPLE
from ptrt.training.losses import detail
from ptrt.training.presets import Recipe
from ptrt.training.subjects import can_teach, split_subjects


class Trial:
    """The subjects of a one-task recipe."""

    def __init__(self, data: Path, recipe: Recipe, device: torch.device, seed: int) -> None:
        self.recipe, self.device, self.seed = recipe, device, seed
        (self.task,) = network_of(recipe.architecture).tasks
        split = split_subjects(data, recipe.split, [self.task])
        self.training = [subject for subject in split.training if can_teach(subject, self.task)]
        self.validation: list[Subject] = split.validation

    def examples(self) -> list[Example]:
        """For each held-out subject, slices that are spread evenly through its brain."""
        count = MOST_SLICES_EACH * len(self.validation)
        # Every variant is scored on the same canvas, whatever its own stride.
        network = replace(network_of(self.recipe.architecture), stride=SIDE_MULTIPLE, croppable=True)
        loaded = Examples(self.validation, network, (count, count), granted_threads())
        if len(examples := loaded.of(self.task)) < len(self.validation):
            raise InputError(f"a held-out subject's scans for {self.task} do not line up; move it away")
        return examples

    def settings(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "task": self.task.key,
            "batch": self.recipe.batch_on(self.device),
            "seed": self.seed,
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "CPU",
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "training_subjects": len(self.training),
            "subjects": [subject.name for subject in self.validation],
        }


@torch.no_grad()
def predict(model: nn.Module, shape: Architecture, example: Example, at: int, *noise: Tensor) -> np.ndarray:
    """[draws, H, W], of one slice. A model may see fewer neighbours than the example has."""
    device, slices = next(model.parameters()).device, example.slices
    first = (slices.context - shape.context_slices) // 2
    stack = np.array(slices.stacks[at, :, first : first + shape.context_slices]).reshape(1, -1, *slices.mask.shape[1:])
    inputs = (torch.from_numpy(stack), torch.tensor(0), *noise)
    return model(*(tensor.to(device) for tensor in inputs))[:, 0].cpu().numpy() * slices.mask[at]


def default_images(model: nn.Module, shape: Architecture, example: Example) -> np.ndarray:
    return np.concatenate([predict(model, shape, example, at) for at in range(len(example.real))])


def like_real(images: np.ndarray, example: Example) -> np.ndarray:
    """With the one gain that fits best, since MRI units are arbitrary."""
    brain = example.real > 0
    return images * np.float32(fitted_gain(images[brain], example.real[brain]))


def score(example: Example, images: np.ndarray) -> Scores:
    ssim, psnr = slice_scores([example], [images])
    made, real = (torch.from_numpy(one)[:, None] for one in (like_real(images, example), example.real))
    return {"ssim": ssim, "psnr": psnr, "detail": float(detail(made, real).mean())}
