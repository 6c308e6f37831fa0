"""Training a model's classifier alone, which takes minutes: `python -m ptrt.training.classifier_only`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from ptrt.model.checkpoint import pack_model
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.core.errors import as_exit_status
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.tasks import ALL_TASKS
from ptrt.training.batches import Sampler
from ptrt.training.budget import Budget, spend
from ptrt.training.memory import keep_freed_memory
from ptrt.training.naming import NamingLessons, load_other_scans
from ptrt.training.optimiser import Optimiser
from ptrt.training.pool import Pool
from ptrt.training.presets import Recipe
from ptrt.training.subjects import split_subjects

DEPTH = 48  # the wide slices


def main(
    model: Annotated[Path, typer.Argument(help="A run, checkpoint or bundle.")],
    data: Annotated[Path, typer.Argument(help="As for `ptrt train`.")],
    out: Annotated[Path, typer.Argument(help="The checkpoint to write.")],
    steps: Annotated[int, typer.Option(min=1)] = 4000,
) -> None:
    """Write a checkpoint that differs from the model only in its classifier."""
    check_output(out, overwrite=False)
    keep_freed_memory()
    torch.manual_seed(0)
    network, provenance = load_weights(model)
    recipe = replace(Recipe(network.architecture), learning_rate=0.003)
    subjects = split_subjects(data, recipe.split, list(ALL_TASKS)).training
    with closing(Pool(subjects, DEPTH, torch.device("cpu"))) as pool:
        lessons = NamingLessons(Sampler(pool, recipe), load_other_scans(data / "other", print))
        optimiser, budget = Optimiser(network.classifier.requires_grad_(), recipe), Budget(steps)
        for _ in spend(budget, optimiser, lambda: optimiser.step(lessons.loss(optimiser.model))):
            pool.refresh(budget.steps)
    network.classifier = optimiser.average
    write_bytes(out, pack_model(network, {**provenance, "classifier_steps": steps}))


if __name__ == "__main__":
    with as_exit_status():
        typer.run(main)
