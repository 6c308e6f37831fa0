"""Learning the rows of constants that a site's tasks have to themselves. All other weights stay as they are."""

from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from ptrt.adaptation.site import Site
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.model.task_layers import TASK_ROWS
from ptrt.runtime.core.tasks import Task
from ptrt.training.batches import Sampler
from ptrt.training.budget import Budget, spend
from ptrt.training.objectives import rollout_loss
from ptrt.training.optimiser import Optimiser
from ptrt.training.presets import Recipe

STEPS_PER_TARGET, STEPS_PER_TASK = 40, 15
LEARNING_RATE = 0.002
BATCH, PATCH = 8, 80
LESION_SHARE, FAINTNESS_WEIGHT = 0.8, 2.2

Rows = dict[str, np.ndarray]
"""One task's, by the name of the parameter."""


def site_sampler(site: Site, model: ProbBBDM) -> Sampler:
    shape = replace(model.architecture, tasks=tuple(task.key for task in site.tasks))
    return Sampler(
        site.pool,
        Recipe(
            shape,
            learning_rate=LEARNING_RATE,
            patch=PATCH,
            degraded_share=0.3,
            lesion_share=LESION_SHARE,
            faintness_weight=FAINTNESS_WEIGHT,
        ),
    )


def rows_of(model: ProbBBDM, task: Task) -> Rows:
    index = model.architecture.tasks.index(task.key)
    own = ((name, rows) for name, rows in model.state_dict().items() if name.endswith(TASK_ROWS))
    return {name: rows[index].numpy().copy() for name, rows in own if not name.startswith("drawer")}


def usual_steps(tasks: list[Task]) -> int:
    """Tasks with one target learn most things together."""
    return STEPS_PER_TARGET * len({task.target for task in tasks}) + STEPS_PER_TASK * min(len(tasks), 16)


def learn(model: ProbBBDM, sampler: Sampler, steps: int) -> dict[Task, Rows]:
    chosen = [model.architecture.tasks.index(task.key) for task in sampler.tasks]
    student = ProbBBDM(sampler.recipe.architecture)
    student.load_state_dict({n: p[chosen] if n.endswith(TASK_ROWS) else p for n, p in model.state_dict().items()})
    student.drawer = None  # a draw follows the default image, and nothing would judge a change to its texture
    for name, parameter in student.named_parameters():
        parameter.requires_grad_(name.endswith(TASK_ROWS))
    optimiser = Optimiser(student, sampler.recipe)

    def step() -> torch.Tensor:
        return optimiser.step(*sampler.losses(BATCH, rollout_loss, student))

    for _ in tqdm(spend(Budget(steps), optimiser, step), total=steps, unit="step", disable=None, leave=False):
        pass
    return {task: rows_of(optimiser.average, task) for task in sampler.tasks}
