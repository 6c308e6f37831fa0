"""Starting a run from a trained model's weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptrt.model.architecture import Architecture
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.model.task_layers import TASK_ROWS
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import Task, without_agent

DRAWING_LAYERS = ("encoder.project", "encoder.posterior", "drawer")
TASK_KERNELS = ("slot_weight", "task_weight", "encoder.mixer", "encoder.shortcut")


def warm_start(model: ProbBBDM, source: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Copy the weights of a run, checkpoint or bundle into `model`, and return their provenance."""
    trained, provenance = load_weights(source)
    theirs, ours = trained.architecture, model.architecture
    if not copy_weights(model, trained):
        raise InputError(f"{source}: is a network of another shape; give the --preset and --width that trained it")
    if new := [key for key in ours.tasks if key not in theirs.tasks]:
        say(f"{source} lacks {len(new)} of these tasks, which start from the most similar ones that it has")
    if theirs.latent_skip != ours.latent_skip:
        say(f"{source} is from ptrt 0.1, so its deviation is learnt anew, which takes about 3,000 steps")
    if ours.draw_steps and not theirs.draw_steps:
        say(f"{source} has learnt no texture for --samples; `python -m ptrt.training.draws_only` teaches it sooner")
    return provenance


def copy_weights(model: ProbBBDM, trained: ProbBBDM) -> bool:
    """Whether their shapes allowed it."""
    theirs, ours, wanted = trained.architecture, model.architecture, model.state_dict()
    rows, labels = _nearest_tasks(theirs, ours), _nearest_labels(theirs, ours)
    weights = {}
    for name, part in trained.state_dict().items():
        if name.endswith(TASK_ROWS):
            part = torch.stack([part[row].mean(0) for row in rows])
        elif name.startswith(f"classifier.layers.{len(trained.classifier.layers) - 1}."):
            part = part[labels]
        elif name == "encoder.spread_hidden.weight" and ours.task_kernels:
            part = part.sum((2, 3), keepdim=True)
        if name in wanted or not name.startswith(DRAWING_LAYERS):
            weights[name] = part
    if _shapes(weights) != _shapes({n: part for n, part in wanted.items() if n in weights or not _may_be_new(n)}):
        return False
    if theirs.latent_skip != ours.latent_skip:  # it learns sooner from scratch than from another meaning
        weights = {name: part for name, part in weights.items() if not name.startswith("encoder.spread")}
    model.load_state_dict(weights, strict=False)
    return True


def _nearest_tasks(theirs: Architecture, ours: Architecture) -> list[list[int]]:
    """For each of our tasks, the rows of theirs that are most like it."""

    def likeness(a: Task, b: Task) -> tuple[bool, ...]:
        targets, firsts = (a.target, b.target), (a.sources[0], b.sources[0])
        return a == b, *(name(x) == name(y) for name in (without_agent, str) for x, y in (targets, firsts))

    def nearest(task: Task) -> list[int]:
        scores = [likeness(task, Task.from_key(key)) for key in theirs.tasks]
        return [row for row, score in enumerate(scores) if score == max(scores)]

    return [nearest(Task.from_key(key)) for key in ours.tasks]


def _nearest_labels(theirs: Architecture, ours: Architecture) -> list[int]:
    rows, none = {label: row for row, label in enumerate(theirs.labels)}, len(theirs.labels)
    return [*(rows.get(label, rows.get(without_agent(label), none)) for label in ours.labels), none]


def _may_be_new(name: str) -> bool:
    return name.startswith(DRAWING_LAYERS) or any(word in name for word in TASK_KERNELS)


def _shapes(weights: dict[str, Tensor]) -> dict[str, Any]:
    return {name: part.shape for name, part in weights.items()}
