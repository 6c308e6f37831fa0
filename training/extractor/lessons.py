"""A batch of scenes for each network, and its loss."""

import random
from collections import deque

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.runtime.imaging.extractor.inputs import (
    CUBE,
    OUTLINE_MM,
    POSES,
    SURVEY_MM,
    compass_input,
    outline_input,
    survey_input,
)
from ptrt.training.extractor.anatomies import Collection
from ptrt.training.extractor.scenes import Painter, chance, inside

BATCH = 6


def _kind(**odds: float) -> str:
    return random.choices(list(odds), list(odds.values()))[0]


def _slab(least: int, most: int) -> Tensor:
    """Ones in a few neighbouring slices of any plane."""
    width = random.randint(least, most)
    start = random.randint(2, CUBE - 2 - width)
    slab = torch.zeros(CUBE, CUBE, CUBE)
    slab.narrow(random.choice((0, 0, 1, 2)), start, width).fill_(1)
    return slab


def _cross_entropy(odds: Tensor, truth: Tensor, weight: Tensor) -> Tensor:
    """Each example counts nearly alike, however thin its slab."""
    losses = functional.binary_cross_entropy_with_logits(odds[:, 0], truth, weight, reduction="none")
    return (losses.sum((1, 2, 3)) / (weight.sum((1, 2, 3)) + 0.03 * CUBE**3)).mean()


class SurveyLessons:
    """A whole scene costs more than a step on it, so each is kept a while, and cut and turned anew each time."""

    def __init__(self, collection: Collection) -> None:
        self._painter = Painter(collection, 2 * CUBE, SURVEY_MM / 2, whole=True)
        self._scenes = deque((self._scene() for _ in range(48)), maxlen=400)

    def _scene(self) -> tuple[Tensor, bool]:
        scene = self._painter.scene(_kind(head=0.47, clean=0.25, rim=0.14, noisy=0.05, none=0.09))
        foreground = scene.foreground * scene.known
        brain = torch.minimum(inside(scene.depth, SURVEY_MM / 4), foreground)
        cells = torch.stack([scene.image * scene.known, foreground, brain])
        for axis in (1, 2, 3):
            cells = torch.add(*cells.unflatten(axis, (CUBE, 2)).unbind(axis + 1))
        return cells / 8, scene.oriented

    def example(self, any_pose: bool) -> tuple[Tensor, Tensor, Tensor]:
        """What the surveyor is shown, the brain's share of each cell, and the foreground's."""
        cells, oriented = random.choice(self._scenes)
        shifts = [random.randint(-1, 1) for _ in range(3)]
        cells = functional.pad(cells, [side * shift for shift in shifts for side in (1, -1)])
        axes, up, front = random.choice(POSES if any_pose else POSES[: 1 if oriented else 4])
        flips = [axis + 1 for axis, sign in enumerate((up, front, random.choice((1, -1)))) if sign < 0]
        cells = cells.flip(flips).permute(0, *(axis + 1 for axis in axes))
        if chance(0.35) and (slab := cells * _slab(2, random.choice((6, 18))))[1].sum() > 400:
            cells = slab
        total, coverage, brain = cells
        # The darkest tissue is taken for zero, and in a stripped brain that can be quite bright.
        darkest = float((total / coverage)[coverage > 0].min()) * min(1.3 * random.random() ** 2, 1)
        total = (total - darkest * coverage).clamp(min=0)
        return torch.from_numpy(survey_input(total.numpy(), coverage.numpy())), brain, coverage

    def loss(self, network: nn.Module) -> Tensor:
        self._scenes.append(self._scene())
        examples = (self.example(any_pose=chance(0.15)) for _ in range(BATCH))
        shown, brain, coverage = map(torch.stack, zip(*examples, strict=True))
        odds = network(shown.contiguous(memory_format=torch.channels_last_3d))
        return _cross_entropy(odds, (brain / coverage.clamp(min=1e-3)).clamp(0, 1), coverage)


class CompassLessons:
    def __init__(self, surveys: SurveyLessons) -> None:
        self._surveys = surveys

    def loss(self, network: nn.Module) -> Tensor:
        examples = (self._surveys.example(any_pose=False) for _ in range(BATCH))
        posed = np.stack([compass_input(shown.numpy(), brain.numpy()) for shown, brain, _ in examples])
        return -network(torch.from_numpy(posed)).log_softmax(1)[:, 0].mean()


class OutlineLessons:
    """Cubes on the brain's surface. The survey that each corrects is the truth, moved by a few millimetres."""

    def __init__(self, collection: Collection) -> None:
        self._painter = Painter(collection, CUBE, OUTLINE_MM, whole=False)

    def _example(self) -> tuple[Tensor, ...]:
        scene = self._painter.scene(_kind(head=0.76, rim=0.15, clean=0.06, noisy=0.03))
        image, known, field = scene.image, scene.known, self._painter.field
        if chance(0.45):
            thick = [CUBE] * 3
            thick[random.choice((0, 0, 0, 1, 2))] = round(CUBE * OUTLINE_MM / random.uniform(3, 7))
            image = functional.interpolate(image[None, None], thick, mode="area")
            image = functional.interpolate(image, [CUBE] * 3, mode="trilinear")[0, 0]
        if chance(0.2) and ((slab := known * _slab(5, 26)).sum() > 1000):
            known = slab
        error = random.gauss(0, 1.2) + random.uniform(0.5, 3) * field(60) + random.uniform(0.5, 2.2) * field(20)
        error = error + 3 * random.random() * (field(20) + 0.7 * field(60) - 0.7).clamp(min=0)  # leaks into the scalp
        prior = (scene.depth + error) / random.uniform(1.5, 4)
        image = (image - 0.15 * random.random() ** 3) * random.lognormvariate(0, 0.12)
        shown = torch.from_numpy(outline_input(image.numpy(), prior.numpy())) * known
        return shown, inside(scene.depth, OUTLINE_MM), known

    def loss(self, network: nn.Module) -> Tensor:
        shown, truth, weight = map(torch.stack, zip(*(self._example() for _ in range(BATCH)), strict=True))
        return _cross_entropy(network(shown.contiguous(memory_format=torch.channels_last_3d)), truth, weight)
