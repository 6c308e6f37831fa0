"""The training loop. The networks take turns, so all are always about equally far along."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ptrt.training.extractor.anatomies import Collection
from ptrt.training.extractor.lessons import CompassLessons, OutlineLessons, SurveyLessons
from ptrt.training.memory import keep_freed_memory
from ptrt.training.optimiser import Optimiser
from ptrt.training.presets import PRESETS

TURNS = ("surveyor", "outliner", "surveyor", "outliner", "compass")
WARM_UP_STEPS = 30
ROUNDS_BETWEEN_SAVES = 100


def fit(
    networks: dict[str, nn.Module],
    collection: Collection,
    minutes: float,
    rate: float,
    save: Callable[[dict[str, nn.Module]], None],
) -> None:
    """`rate` is a share of the synthesis model's learning rate. `save` is given the averaged networks."""
    keep_freed_memory()
    surveys = SurveyLessons(collection)
    lessons = {
        "surveyor": surveys.loss,
        "outliner": OutlineLessons(collection).loss,
        "compass": CompassLessons(surveys).loss,
    }
    optimisers = {name: Optimiser(network, PRESETS["small"]) for name, network in networks.items()}
    start, progress = time.monotonic(), 0.0
    while progress < 1:
        losses: dict[str, list[torch.Tensor]] = {name: [] for name in networks}
        for name in TURNS * ROUNDS_BETWEEN_SAVES:
            optimiser = optimisers[name]
            optimiser.set_rate(rate * min((float(optimiser.steps) + 1) / WARM_UP_STEPS, 1, 1.2 * (1 - progress)))
            losses[name].append(optimiser.step(partial(lessons[name], networks[name])))
            if (progress := (time.monotonic() - start) / (60 * minutes)) >= 1:
                break
        for name, optimiser in optimisers.items():
            if losses[name]:
                steps, loss = int(optimiser.steps), torch.stack(losses[name]).mean()
                print(f"{progress:4.0%} {name}: step {steps}, loss {loss:.4f}, {int(optimiser.skipped)} skipped")
        save({name: optimiser.average for name, optimiser in optimisers.items()})
