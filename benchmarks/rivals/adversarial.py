"""What the rivals share: their range of values, their discriminator, and a step that trains both sides."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.model.architecture import Architecture
from ptrt.training.batches import Part
from ptrt.training.optimiser import Optimiser
from ptrt.training.presets import Recipe

HALF_RANGE = 2.0  # of a scan over its median
ADAM_RATE, ADAM_BETAS = 2e-4, (0.5, 0.999)


def signed(image: Tensor) -> Tensor:
    """The published networks and loss weights are meant for images that span -1 to 1."""
    return (image / HALF_RANGE - 1).contiguous(memory_format=torch.channels_last)


def unsigned(image: Tensor) -> Tensor:
    return (image.float() + 1) * HALF_RANGE


def centre_of(stack: Tensor) -> Tensor:
    return stack[:, stack.shape[1] // 2, None]


class Turn(NamedTuple):
    fidelity: Tensor
    """The generator's loss, without the discriminators'."""
    shown: list[tuple[Tensor, Tensor]]
    """For each discriminator, something real and something made."""


class Game(NamedTuple):
    play: Callable[[Any, Part], Turn]
    channels: tuple[int, ...]
    """Of what each discriminator is shown."""
    least_squares: bool = False

    def surprise(self, verdict: Tensor, is_real: bool) -> Tensor:
        if self.least_squares:
            return (verdict.float() - float(is_real)).square().mean()
        return functional.softplus(-verdict.float() if is_real else verdict.float()).mean()


def patch_gan(channels: int, width: int) -> nn.Module:
    """The 70 x 70 discriminator."""
    layers: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for stride in (2, 2, 1):
        convolution = nn.Conv2d(width, width := 2 * width, 4, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width, track_running_stats=False), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 4, 1, 1))


def published_adam(model: nn.Module, recipe: Recipe) -> Optimiser:
    """Pix2Pix's, at a constant rate."""
    optimiser = Optimiser(model, replace(recipe, optimiser="adam", learning_rate=ADAM_RATE))
    optimiser.adam.param_groups[0]["betas"] = ADAM_BETAS
    optimiser.set_rate(1.0)
    return optimiser


def adversarial_update(generator: Optimiser, game: Game) -> Callable[[Sequence[Part]], Tensor]:
    """Makes the discriminators, and returns a step that updates both sides and gives the generator's loss."""
    width = base_width(generator.recipe.architecture)
    judges = nn.ModuleList(patch_gan(channels, width) for channels in game.channels).to(generator.device)
    discriminators = published_adam(judges, generator.recipe)

    def update(parts: Sequence[Part]) -> Tensor:
        shown: dict[int, list[tuple[Tensor, Tensor]]] = {}

        def generator_loss(at: int) -> Tensor:
            loss, shown[at] = game.play(generator.model, parts[at])
            for judge, (_, made) in zip(judges, shown[at], strict=True):
                loss = loss + game.surprise(judge(made), True)
            return loss

        def discriminator_loss(at: int) -> Tensor:
            surprises = [
                game.surprise(judge(image.detach()), image is real)
                for judge, (real, made) in zip(judges, shown[at], strict=True)
                for image in (real, made)
            ]
            return torch.stack(surprises).sum() / 2

        loss = generator.step(*(partial(generator_loss, at) for at in range(len(parts))))
        discriminators.step(*(partial(discriminator_loss, at) for at in range(len(parts))))
        return loss

    return update


def base_width(architecture: Architecture) -> int:
    """For a first layer at full resolution. Ours is at half, and twice as wide."""
    assert architecture.encoder is not None
    return architecture.encoder.widths[0] // 2
