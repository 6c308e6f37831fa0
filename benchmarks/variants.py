"""The ablated models and the rivals, and how each is trained."""

import copy
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ptrt.benchmarks.rivals import maskgan, pix2pix, resvit, selfrdb
from ptrt.benchmarks.rivals.adversarial import Game, adversarial_update, published_adam
from ptrt.model.architecture import Architecture
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.comparison import FRAME
from ptrt.training.batches import Part, Sampler
from ptrt.training.budget import Budget, spend
from ptrt.training.objectives import bridge_loss, rollout_loss
from ptrt.training.optimiser import Optimiser
from ptrt.training.pool import Pool
from ptrt.training.presets import PRESETS, Recipe

FULL = "full"
PATCH = 160  # most of a slice, since the rivals normalise over all that they see
PAPER_NARROWING = 8
TIMINGS = 5


def bridge_network(architecture: Architecture) -> nn.Module:
    model = ProbBBDM(architecture)
    del model.classifier  # it plays no part in the default image, and nor does the drawer
    model.drawer = None
    return model


@dataclass(frozen=True)
class Variant:
    recipe: Recipe
    network: Callable[[Architecture], nn.Module] = bridge_network
    lesson: Callable[[Any, Part, Recipe], Tensor] | Game = rollout_loss
    optimiser: Callable[[nn.Module, Recipe], Optimiser] = Optimiser


def common_recipe(width: float) -> Recipe:
    """A short run takes many small steps."""
    return replace(PRESETS["small"].scaled(width), patch=PATCH, batch=16, cpu_batch=2, learning_rate=0.005)


def variants_of(full: Recipe, task: Task, width: float) -> dict[str, Variant]:
    """In the order they run: a run that is cut short keeps the most telling ones."""
    # Kernels of their own serve tasks with several sources, and the rivals would lack them.
    full = full.with_architecture(tasks=(task.key,), task_kernels=False)
    # Plain BBDM's denoiser takes over the encoder's U-Net, which holds nearly all of the full model's weights.
    plain = full.with_architecture(encoder=None, denoiser=full.architecture.encoder, variance=1.0, draw_steps=0)
    paper = PRESETS["paper"].scaled(width / PAPER_NARROWING).with_architecture(tasks=(task.key,)).architecture
    return {
        FULL: Variant(full),
        "pix2pix": Variant(full, pix2pix.Regressor, pix2pix.GAME),
        "resvit": Variant(full, resvit.ResViT, resvit.GAME),
        "selfrdb": Variant(full, selfrdb.SelfRDB, selfrdb.GAME),
        "maskgan": Variant(full, maskgan.MaskGAN, maskgan.GAME),
        "bbdm": Variant(plain, lesson=bridge_loss),
        "paper": Variant(replace(full, architecture=paper), lesson=bridge_loss),
        "regression": Variant(full, pix2pix.Regressor, pix2pix.regression_loss),
        **{f"{steps}-step": Variant(full.with_architecture(steps=steps)) for steps in (1, 2, 10)},
        "pix2pix-adam": Variant(full, pix2pix.Regressor, pix2pix.GAME, published_adam),
    }


def train_variant(variant: Variant, pool: Pool, budget: Budget, seed: int) -> tuple[nn.Module, dict[str, Any]]:
    """The moving average of its weights, and what it cost."""
    gc.collect()  # freeing the last variant's CUDA graph in the middle of this one's capture would break it
    torch.manual_seed(seed)
    recipe, lesson = variant.recipe, variant.lesson
    model, sampler = variant.network(recipe.architecture), Sampler(pool, recipe)
    size = {"parameters": sum(map(torch.numel, model.parameters())), **_cost_of_a_slice(model, recipe.architecture)}
    optimiser, batch = variant.optimiser(model.to(sampler.device), recipe), recipe.batch_on(sampler.device)

    def descend(parts: Sequence[Part]) -> Tensor:
        assert not isinstance(lesson, Game)
        return optimiser.step(*(partial(lesson, model, part, recipe) for part in parts))

    update = adversarial_update(optimiser, lesson) if isinstance(lesson, Game) else descend
    for _ in spend(budget, optimiser, lambda: update([draw() for draw in sampler.parts(batch)])):
        pool.refresh(budget.steps)
    spent = {"steps": budget.steps, "seconds": round(budget.seconds, 1), "skipped": int(optimiser.skipped)}
    return optimiser.average, size | spent


def _cost_of_a_slice(model: nn.Module, architecture: Architecture) -> dict[str, float]:
    """With all its steps, in eager FP32 on the CPU. A multiply-add counts as two."""
    stack, task = torch.rand(1, architecture.context_slices, FRAME, FRAME), torch.tensor(0)
    frozen, seconds = copy.deepcopy(model).requires_grad_(False), []
    with FlopCounterMode(display=False) as counter:
        frozen(stack, task)
    for _ in range(TIMINGS):
        started = time.perf_counter()
        frozen(stack, task)
        seconds.append(time.perf_counter() - started)
    return {"gflop": round(counter.get_total_flops() / 1e9, 3), "slice_ms": round(1000 * statistics.median(seconds), 1)}
