"""A plain U-Net, trained by regression or as Pix2Pix (Isola et al., CVPR 2017)."""

import torch
from torch import Tensor, nn

from ptrt.benchmarks.rivals.adversarial import Game, Turn, centre_of, signed
from ptrt.model.architecture import Architecture
from ptrt.model.layers import FOLDED, Condition, Layer, PlainUNet, fold, unfold
from ptrt.training.batches import Part
from ptrt.training.objectives import image_loss
from ptrt.training.presets import Recipe

L1_WEIGHT = 100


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
    return image_loss(model(part.batch.stack, part.batch.task), part.batch.target, part.batch, recipe)


def play(model: nn.Module, part: Part) -> Turn:
    batch = part.batch
    made, real = signed(model(batch.stack, batch.task) * batch.mask), signed(batch.target)
    real_pair, made_pair = (torch.cat([signed(centre_of(batch.stack)), image], dim=1) for image in (real, made))
    return Turn(L1_WEIGHT * (made - real).abs().mean(), [(real_pair, made_pair)])


GAME = Game(play, channels=(2,))
