"""Rivals with no bridge: plain regression, and Pix2Pix (Isola et al., CVPR 2017)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.model.architecture import Architecture
from ptrt.model.layers import FOLDED, Condition, Layer, PlainUNet, fold, unfold
from ptrt.training import losses
from ptrt.training.batches import Batch, Part
from ptrt.training.optimiser import Optimiser
from ptrt.training.presets import Recipe

L1_WEIGHT = 100
PIX2PIX_RATE = 2e-4
PIX2PIX_BETAS = (0.5, 0.999)


class Regressor(nn.Module):
    """The encoder's U-Net, giving the target in one pass."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.encoder is not None
        tasks = len(architecture.tasks)
        stem = Layer(FOLDED * architecture.context_slices, architecture.encoder.widths[0], tasks)
        self.body = PlainUNet(stem, architecture.encoder, tasks)
        self.head = Layer(architecture.encoder.widths[0], FOLDED, tasks, kernel=1, relu=False, gain=0.2)

    def forward(self, stack: Tensor, task: Tensor) -> Tensor:
        condition = Condition(task)
        return unfold(self.head(self.body(fold(stack), condition), condition).float())


def regression_loss(model: nn.Module, part: Part, recipe: Recipe) -> Tensor:
    batch, scale = part.batch, part.batch.mask / part.batch.peak
    image, target = model(batch.stack, batch.task) * scale, batch.target * scale
    return losses.reconstruction(image, target, recipe.detail_weight) + ((image - target).abs() * batch.emphasis).mean()


class PatchGAN(nn.Module):
    """The 70 x 70 discriminator. One generator serves every task, so this has a verdict for each."""

    def __init__(self, width: int, tasks: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(2, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        for stride in (2, 2, 1):
            convolution = nn.Conv2d(width, width := 2 * width, 4, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width, track_running_stats=False), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, tasks, 4, 1, 1))

    def forward(self, batch: Batch, image: Tensor) -> Tensor:
        """For each patch, the logit that `image` is the batch's real target."""
        centre = batch.stack.shape[1] // 2
        pair = torch.cat([batch.stack[:, centre : centre + 1], image], dim=1)
        logits = self.layers(pair.contiguous(memory_format=torch.channels_last)).float()
        return logits.index_select(1, batch.task.view(1))


def pix2pix_adam(model: nn.Module, recipe: Recipe) -> Optimiser:
    """The published optimiser, at a constant rate."""
    optimiser = Optimiser(model, replace(recipe, optimiser="adam", learning_rate=PIX2PIX_RATE))
    optimiser.adam.param_groups[0]["betas"] = PIX2PIX_BETAS
    optimiser.set_rate(1.0)
    return optimiser


def adversarial_update(generator: Optimiser) -> Callable[[Sequence[Part]], Tensor]:
    """Makes a discriminator, and returns a step that updates both networks and gives the generator's loss."""
    shape = generator.recipe.architecture
    assert shape.encoder is not None
    judge = PatchGAN(shape.encoder.widths[0], len(shape.tasks)).to(generator.device)
    discriminator = pix2pix_adam(judge, generator.recipe)

    def update(parts: Sequence[Part]) -> Tensor:
        made: dict[int, Tensor] = {}

        def generator_loss(at: int) -> Tensor:
            batch = parts[at].batch
            image = generator.model(batch.stack, batch.task) * batch.mask
            made[at] = image.detach()
            error = 2 * (image - batch.target) / batch.peak  # the weight is meant for images that span -1 to 1
            return L1_WEIGHT * error.abs().mean() + functional.softplus(-judge(batch, image)).mean()

        def discriminator_loss(at: int) -> Tensor:
            batch = parts[at].batch
            real, fake = judge(batch, batch.target), judge(batch, made[at])
            return (functional.softplus(-real) + functional.softplus(fake)).mean() / 2

        loss = generator.step(*(partial(generator_loss, at) for at in range(len(parts))))
        discriminator.step(*(partial(discriminator_loss, at) for at in range(len(parts))))
        return loss

    return update
