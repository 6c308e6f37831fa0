"""SelfRDB (Arslan et al., arXiv:2405.06789): a bridge whose noise grows all the way to the source's end.

At each step the generator refines its own estimate of the target, and a discriminator judges the step.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ptrt.benchmarks.rivals.adversarial import Game, Turn, centre_of, signed, unsigned
from ptrt.model.architecture import Architecture
from ptrt.model.layers import FOLDED, Condition, Layer, PlainUNet, fold, unfold
from ptrt.training.batches import Part

STEPS, RECURSIONS = 10, 2
SMALLEST_BETA, LARGEST_BETA = 0.1, 0.3
L1_WEIGHT = 0.5  # of the sum over pixels


def _variances() -> list[float]:
    """Of the noise after each step. The steps are largest in the middle."""
    rising = np.linspace(math.sqrt(SMALLEST_BETA), math.sqrt(LARGEST_BETA), STEPS)[: STEPS // 2] ** 2
    return np.cumsum([0, *rising, *rising[::-1]]).tolist()


class SelfRDB(nn.Module):
    variances: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.encoder is not None
        tasks, width = len(architecture.tasks), architecture.encoder.widths[0]
        stem = Layer(FOLDED * (architecture.context_slices + 2), width, tasks, timed=True)
        self.body = PlainUNet(stem, architecture.encoder, tasks, timed=True)
        self.head = Layer(width, FOLDED, tasks, kernel=1, relu=False, timed=True, gain=0.2)
        self.register_buffer("variances", torch.tensor(_variances()), persistent=False)

    def at(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """The variance, and the source's share of the mean."""
        variance = self.variances[step]
        return variance, variance / self.variances[-1]

    def diffuse(self, target: Tensor, source: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        variance, share = self.at(step)
        return target.lerp(source, share) + variance.sqrt() * noise

    def step_back(self, state: Tensor, estimate: Tensor, source: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        (variance, share), (earlier, earlier_share) = self.at(step), self.at(step - 1)
        fresh = (variance - earlier * ((1 - share) / (1 - earlier_share)) ** 2) * earlier / variance
        kept = ((earlier - fresh).clamp(min=0) / variance).sqrt() * (state - estimate.lerp(source, share))
        return estimate.lerp(source, earlier_share) + kept + fresh.sqrt() * noise

    def estimate(self, state: Tensor, stack: Tensor, step: Tensor, task: Tensor) -> Tensor:
        condition, estimate = Condition(task, step.flatten() / STEPS), torch.zeros_like(state)
        for _ in range(RECURSIONS):
            features = self.body(fold(torch.cat([state, estimate, signed(stack)], dim=1)), condition)
            estimate = unfold(self.head(features, condition)).float().tanh()
        return estimate

    def forward(self, stack: Tensor, task: Tensor) -> Tensor:
        source, step = signed(centre_of(stack)), torch.full((len(stack), 1, 1, 1), STEPS, device=stack.device)
        state = self.diffuse(source, source, step, torch.randn_like(source))
        for done in range(STEPS):
            estimate = self.estimate(state, stack, step - done, task)
            state = self.step_back(state, estimate, source, step - done, torch.randn_like(source))
        return unsigned(state)


def play(model: SelfRDB, part: Part) -> Turn:
    batch, dice = part.batch, part.dice
    source, target = signed(centre_of(batch.stack)), signed(batch.target)
    step = 1 + dice.uniform(high=STEPS).long().clamp(max=STEPS - 1)
    state = model.diffuse(target, source, step, dice.normal(*target.shape[1:]))
    estimate = model.estimate(state, batch.stack, step, batch.task)

    def shown(end: Tensor) -> Tensor:
        earlier = model.step_back(state, end, source, step, dice.normal(*target.shape[1:]))
        return torch.cat([earlier, state, (step / STEPS).expand_as(state)], dim=1)

    return Turn(L1_WEIGHT * (estimate - target).abs().sum(), [(shown(target), shown(estimate))])


GAME = Game(play, channels=(3,))
