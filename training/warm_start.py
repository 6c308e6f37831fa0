"""Starting a run from a trained model's weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.errors import InputError

SAMPLING_LAYERS = ("encoder.spread", "encoder.project", "encoder.posterior")


def warm_start(model: ProbBBDM, source: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Copy the weights of a run, checkpoint or bundle into `model`, and return their provenance."""
    trained, provenance = load_weights(source)
    theirs, ours = trained.architecture, model.architecture
    if missing := [task for task in ours.tasks if task not in theirs.tasks]:
        raise InputError(f"{source}: has no {missing[0]} task; choose one of its own with --from and --to")
    rows = [theirs.tasks.index(task) for task in ours.tasks]
    weights = {name: part[rows] if name.endswith("task_bias") else part for name, part in trained.state_dict().items()}
    if _shapes(weights) != _shapes(model.state_dict()):
        raise InputError(f"{source}: is a network of another shape; give the --preset and --width that trained it")
    if theirs.latent_skip != ours.latent_skip:  # these learn sooner from scratch than from another meaning
        say(f"{source} is from ptrt 0.1, so the deviation of --samples is learnt anew, which takes about 3,000 steps")
        weights = {name: part for name, part in weights.items() if not name.startswith(SAMPLING_LAYERS)}
    model.load_state_dict(weights, strict=False)
    return provenance


def _shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: part.shape for name, part in weights.items()}
