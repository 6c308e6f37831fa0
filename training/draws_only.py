"""Training a model's draws alone, which leaves its default image as it is: `python -m ptrt.training.draws_only`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from ptrt.model.architecture import Architecture
from ptrt.model.checkpoint import pack_model
from ptrt.model.drawing import Drawer
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.core.errors import InputError, as_exit_status
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.core.threads import granted_threads
from ptrt.training.batches import Sampler
from ptrt.training.budget import Budget, spend
from ptrt.training.loop import activation_peak, choose_device
from ptrt.training.memory import keep_freed_memory
from ptrt.training.objectives import draw_loss
from ptrt.training.optimiser import Optimiser
from ptrt.training.pool import Pool
from ptrt.training.presets import PRESETS, Recipe
from ptrt.training.subjects import DEPTH, can_teach, split_subjects
from ptrt.training.warm_start import copy_weights

RECIPE = replace(PRESETS["small"], weight_decay=0.01, cpu_batch=8, patch=80, degraded_share=0.2, lesion_share=0.2)


def draw_recipe(trained: ProbBBDM) -> Recipe:
    shape = trained.architecture
    if not shape.latent_skip:
        raise InputError("draws start from the error that a model expects, which only `small` and `base` learn")
    return replace(RECIPE, architecture=replace(shape, draw_steps=shape.draw_steps or RECIPE.architecture.draw_steps))


def with_new_drawer(trained: ProbBBDM, architecture: Architecture) -> ProbBBDM:
    """A copy whose draws are the default image plus white noise."""
    copy_weights(model := ProbBBDM(architecture), trained)
    model.drawer = Drawer(architecture)
    return model


def learn_draws(model: ProbBBDM, pool: Pool, recipe: Recipe, budget: Budget) -> ProbBBDM:
    """Returns the moving average of its weights."""
    sampler = Sampler(pool, recipe)
    model.requires_grad_(False)
    assert model.drawer is not None
    model.drawer.unfreeze()
    optimiser, batch = Optimiser(model.to(sampler.device), recipe), recipe.batch_on(sampler.device)
    for _ in spend(budget, optimiser, lambda: optimiser.step(*sampler.losses(batch, draw_loss, model))):
        pool.refresh(budget.steps)
    assert isinstance(optimiser.average, ProbBBDM)
    return optimiser.average


def main(
    model: Annotated[Path, typer.Argument(help="A run, checkpoint or bundle.")],
    data: Annotated[Path, typer.Argument(help="As for `ptrt train`.")],
    out: Annotated[Path, typer.Argument(help="The checkpoint to write.")],
    minutes: Annotated[float, typer.Option(min=0.001)] = 15,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda")] = "auto",
) -> None:
    """Write a checkpoint that differs from the model only in its draws."""
    check_output(out, overwrite=False)
    keep_freed_memory()
    torch.set_num_threads(granted_threads())
    torch.manual_seed(0)
    trained, provenance = load_weights(model)
    recipe, budget = draw_recipe(trained), Budget.of_minutes(minutes)
    tasks = [Task.from_key(key) for key in recipe.architecture.tasks]
    subjects = [s for s in split_subjects(data, recipe.split, tasks).training if any(can_teach(s, t) for t in tasks)]
    if untaught := [task for task in tasks if not any(can_teach(subject, task) for subject in subjects)]:
        raise InputError(f"{data}: has no subject for {untaught[0]}, whose draws would change unchecked")
    with closing(Pool(subjects, DEPTH, choose_device(device))) as pool:
        start = trained if trained.drawer else with_new_drawer(trained, recipe.architecture)
        learnt = learn_draws(start, pool, recipe, budget)
        peak = max(provenance.get("activation_peak", 0), activation_peak(learnt, Sampler(pool, recipe)))
    steps = provenance.get("draw_training_steps", 0) + budget.steps
    write_bytes(out, pack_model(learnt, {**provenance, "draw_training_steps": steps, "activation_peak": peak}))


if __name__ == "__main__":
    with as_exit_status():
        typer.run(main)
