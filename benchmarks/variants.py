"""The ablated models and the baselines, and how each is trained."""

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ptrt.benchmarks.baselines import Regressor, adversarial_update, pix2pix_adam, regression_loss
from ptrt.model.architecture import Architecture
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.core.tasks import PAPER_TASKS
from ptrt.runtime.imaging.comparison import FRAME
from ptrt.training.batches import Part, Sampler
from ptrt.training.budget import Budget, spend
from ptrt.training.objectives import bridge_loss, rollout_loss
from ptrt.training.optimiser import Optimiser
from ptrt.training.pool import Pool
from ptrt.training.presets import Recipe

FULL = "full"


def bridge_network(architecture: Architecture) -> nn.Module:
    model = ProbBBDM(architecture)
    del model.classifier  # it plays no part in synthesis
    return model


@dataclass(frozen=True)
class Variant:
    recipe: Recipe
    network: Callable[[Architecture], nn.Module] = bridge_network
    loss: Callable[[Any, Part, Recipe], Tensor] | None = rollout_loss
    """None trains against a discriminator."""
    optimiser: Callable[[nn.Module, Recipe], Optimiser] = Optimiser
    sampled: bool = False
    """Whether its uncertainty is scored."""


def variants_of(full: Recipe) -> dict[str, Variant]:
    """In the order they run: a run that is cut short keeps the most telling ones."""
    # Kernels of their own serve tasks with several sources, and the baselines would lack them.
    full = full.with_architecture(tasks=tuple(task.key for task in PAPER_TASKS), task_kernels=False)
    # Plain BBDM's denoiser takes over the encoder's U-Net, which holds nearly all of the full model's weights.
    plain = full.with_architecture(encoder=None, denoiser=full.architecture.encoder, variance=1.0)
    return {
        FULL: Variant(full, sampled=True),
        "regression": Variant(full, Regressor, regression_loss),
        "no-encoder": Variant(plain, loss=bridge_loss),
        "no-kl": Variant(replace(full, kl_weight=0.0), sampled=True),
        **{f"{steps}-step": Variant(full.with_architecture(steps=steps)) for steps in (1, 2, 10)},
        "pix2pix": Variant(full, Regressor, None, pix2pix_adam),
        "pix2pix-muon": Variant(full, Regressor, None),
    }


def train_variant(variant: Variant, pool: Pool, steps: int, batch: int, seed: int) -> tuple[nn.Module, dict[str, Any]]:
    """The moving average of its weights, and what it cost."""
    gc.collect()  # freeing the last variant's CUDA graph in the middle of this one's capture would break it
    torch.manual_seed(seed)
    recipe, loss = variant.recipe, variant.loss
    model, sampler, budget = variant.network(recipe.architecture), Sampler(pool, recipe), Budget(steps)
    size = {"parameters": sum(map(torch.numel, model.parameters())), "gflop": _gflop(model, recipe.architecture)}
    optimiser = variant.optimiser(model.to(sampler.device), recipe)

    def descend(parts: Sequence[Part]) -> Tensor:
        assert loss is not None
        return optimiser.step(*(partial(loss, model, part, recipe) for part in parts))

    update = descend if loss else adversarial_update(optimiser)
    for _ in spend(budget, optimiser, lambda: update([draw() for draw in sampler.parts(batch)])):
        pool.refresh(budget.steps)
    return optimiser.average, {**size, "seconds": round(budget.seconds, 1), "skipped": int(optimiser.skipped)}


def _gflop(model: nn.Module, architecture: Architecture) -> float:
    """For one slice, all steps included. A multiply-add counts as two."""
    frozen = copy.deepcopy(model).requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        frozen(torch.zeros(1, architecture.context_slices, FRAME, FRAME), torch.tensor(0))
    return round(counter.get_total_flops() / 1e9, 3)
