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

SAMPLING_LAYERS = ("encoder.spread", "encoder.project", "encoder.posterior")
TASK_KERNELS = ("slot_weight", "task_weight", "encoder.mixer", "encoder.shortcut")


def warm_start(model: ProbBBDM, source: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Copy the weights of a run, checkpoint or bundle into `model`, and return their provenance."""
    trained, provenance = load_weights(source)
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
        weights[name] = part
    expected = {name: part for name, part in wanted.items() if name in weights or not _is_task_kernel(name)}
    if _shapes(weights) != _shapes(expected):
        raise InputError(f"{source}: is a network of another shape; give the --preset and --width that trained it")
    if new := [key for key in ours.tasks if key not in theirs.tasks]:
        say(f"{source} lacks {len(new)} of these tasks, which start from the most similar ones that it has")
    if theirs.latent_skip != ours.latent_skip:  # these learn sooner from scratch than from another meaning
        say(f"{source} is from ptrt 0.1, so the deviation of --samples is learnt anew, which takes about 3,000 steps")
        weights = {name: part for name, part in weights.items() if not name.startswith(SAMPLING_LAYERS)}
    model.load_state_dict(weights, strict=False)
    return provenance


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


def _is_task_kernel(name: str) -> bool:
    return any(word in name for word in TASK_KERNELS)


def _shapes(weights: dict[str, Tensor]) -> dict[str, Any]:
    return {name: part.shape for name, part in weights.items()}
