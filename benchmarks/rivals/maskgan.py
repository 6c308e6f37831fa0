"""MaskGAN (Phan et al., MICCAI 2023): a CycleGAN whose generators paint contents into masks that they also draw.

It was made for unpaired scans, so no loss here compares an image with its own target.
"""

import torch
from torch import Tensor, nn

from ptrt.benchmarks.rivals import resnet
from ptrt.benchmarks.rivals.adversarial import Game, Turn, centre_of, signed, unsigned
from ptrt.model.architecture import Architecture
from ptrt.training.batches import Part

MASKS = 5  # the last is the background's
CYCLE_WEIGHT, MASK_WEIGHT, SHAPE_WEIGHT = 10.0, 0.5, 0.5


class Painter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(resnet.encoder(1, width), *(resnet.Residual(4 * width) for _ in range(resnet.BLOCKS)))
        self.contents, self.masks = resnet.decoder(width, MASKS - 1), resnet.decoder(width, MASKS, kernel=1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The other contrast, and the background's mask, inside which the image is kept."""
        features = self.body(image)
        masks, contents = self.masks(features).softmax(1), torch.cat([self.contents(features).tanh(), image], dim=1)
        return (masks * contents).sum(1, keepdim=True), masks[:, -1:]


class MaskGAN(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.there, self.back = (Painter(resnet.first_width(architecture)) for _ in range(2))

    def forward(self, stack: Tensor, task: Tensor) -> Tensor:
        return unsigned(self.there(signed(centre_of(stack)))[0])


def play(model: MaskGAN, part: Part) -> Turn:
    source, target = signed(centre_of(part.batch.stack)), signed(part.batch.target)
    losses, shown = [], []
    directions = ((model.there, model.back, source, target), (model.back, model.there, target, source))
    for there, back, given, wanted in directions:
        made, background = there(given)
        returned, background_again = back(made)
        losses += [
            CYCLE_WEIGHT * (returned - given).abs().mean(),
            MASK_WEIGHT * (background - (given == -1).float()).abs().mean(),
            SHAPE_WEIGHT * (background - background_again).abs().mean(),
        ]
        shown.append((wanted, made))
    return Turn(torch.stack(losses).sum(), shown)


GAME = Game(play, channels=(1, 1), least_squares=True)
