"""The training objectives: a model and one part of a batch in, one loss out."""

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.model import bridge
from ptrt.model.drawing import Drawer
from ptrt.model.layers import FOLDED, Condition, fold, unfold
from ptrt.model.prob_bbdm import ProbBBDM, kl_divergence
from ptrt.training import losses, realism
from ptrt.training.batches import Batch, Part
from ptrt.training.presets import Recipe

EARLY_STEP_WEIGHT = 0.4
SPREAD_WEIGHT = 0.03
DRAW_WEIGHT = 0.1  # small, so that it takes little of the norm that gradients are clipped to
CROP_WEIGHT = 1.0
CROP_PADDING = 8


def image_loss(result: Tensor, target: Tensor, batch: Batch, recipe: Recipe) -> Tensor:
    """Fidelity, with more weight on tumours and small lesions."""
    result, target = (image * (batch.mask / batch.peak) for image in (result, target))
    loss = (
        losses.reconstruction(result, target, recipe.detail_weight) + ((result - target).abs() * batch.emphasis).mean()
    )
    if recipe.faintness_weight:
        loss = loss + recipe.faintness_weight * losses.lesion_faintness(result, target, batch.emphasis)
    return loss


def rollout_loss(model: ProbBBDM, part: Part, recipe: Recipe) -> Tensor:
    """Run the real sampler, so that each step learns to improve on the model's own earlier estimate."""
    encoder, batch, condition = model.encoder, part.batch, Condition(part.batch.task)
    assert encoder is not None
    features, mean = encoder(batch.stack, condition)
    log_deviation = encoder.prior(features, condition).float()
    # The last step alone gives the encoder nearly the same gradient, so most parts stop there.
    *early, last = model.walk(model.source_of(batch.stack), batch.task, mean, early_gradients=part.side_slices > 0)
    result, scale = unfold(last), batch.mask / batch.peak
    target = torch.where(batch.is_ceiling, result.detach().minimum(batch.target), batch.target)

    loss = image_loss(result, target, batch, recipe)
    if early and part.side_slices:
        loss = loss + EARLY_STEP_WEIGHT * ((torch.stack(early) - fold(target)).abs() * fold(scale)).mean()
    # σ learns the size of each pixel's error.
    surprise = losses.laplace_surprise(result.detach() - target, unfold(log_deviation))
    loss = loss + SPREAD_WEIGHT * (surprise * (batch.mask & ~batch.is_ceiling)).mean()
    if not (count := part.side_slices):
        return loss

    stack, scale, result = (images[:count] for images in (batch.stack, scale, result))
    if model.drawer is not None:
        first = Part(batch.first(count), part.dice)
        known = (tensor[:count].detach() for tensor in (features, last, log_deviation))
        loss = loss + DRAW_WEIGHT * _drawer_loss(model.drawer, first, recipe, *known)

    # The runtime crops to the brain, so blank margins must not change the answer.
    margin = max(CROP_PADDING, model.architecture.stride)
    uncropped = model(functional.pad(stack, [margin] * 4), batch.task)[..., margin:-margin, margin:-margin]
    return loss + CROP_WEIGHT * (((uncropped - result) * scale).square().mean((1, 2, 3)) + 1e-8).sqrt().mean()


def draw_loss(model: ProbBBDM, part: Part, recipe: Recipe) -> Tensor:
    """Only the drawer learns from this, so the default image stays as it is."""
    encoder, batch, condition = model.encoder, part.batch, Condition(part.batch.task)
    assert encoder is not None and model.drawer is not None
    with torch.no_grad():
        features, mean = encoder(batch.stack, condition)
        default = model.walk(model.source_of(batch.stack), batch.task, mean)[-1]
        log_deviation = encoder.prior(features, condition).float()
    return _drawer_loss(model.drawer, part, recipe, features, default, log_deviation)


def _drawer_loss(
    drawer: Drawer, part: Part, recipe: Recipe, features: Tensor, default: Tensor, log_deviation: Tensor
) -> Tensor:
    """Two draws with one latent from the posterior, which sees the target, and its KL term."""
    batch, condition, count = part.batch, Condition(part.batch.task), len(default)
    known = batch.mask & ~batch.is_ceiling
    tissue, (gains, guide) = fold(known.float()), drawer.read(features, default, condition)
    shift, log_ratio = drawer.posterior(gains, default * tissue, fold(batch.target) * tissue)
    latent = (shift + log_ratio.exp() * part.dice.normal(FOLDED, 1, 1)[:count]) * tissue

    def white() -> Tensor:
        return torch.cat([part.dice.normal(*default.shape[1:])[:count] * tissue for _ in range(2)])

    *shared, latent = (torch.cat([one, one]) for one in (default, log_deviation.exp(), gains, guide, latent))
    drawn = drawer(*shared, [*(white() for _ in drawer.times[1:]), latent], condition)
    scale = known / batch.peak
    first, second = (draw * scale for draw in unfold(drawn).chunk(2))
    divergence = kl_divergence(shift, log_ratio).mean()
    return realism.unlikeness(first, second, batch.target * scale) + recipe.kl_weight * divergence


def bridge_loss(model: ProbBBDM, part: Part, recipe: Recipe) -> Tensor:
    """BBDM's objective, L1 on x_m - x_0 at a random point of the forward bridge, plus the encoder's KL term."""
    batch, dice = part.batch, part.dice
    source, target, condition = model.source_of(batch.stack), fold(batch.target), Condition(batch.task)
    time = dice.uniform(low=0.001, high=0.999)
    state = bridge.diffuse(target, source, time, model.architecture.variance, dice.normal(*source.shape[1:]))
    guide, divergence = None, source.new_zeros(())
    if (encoder := model.encoder) is not None:
        features, mean = encoder(batch.stack, condition)
        shift, log_ratio = encoder.posterior(mean, target, condition)
        draw = shift + log_ratio.exp() * dice.normal(*shift.shape[1:])
        guide = encoder.latent(mean, encoder.prior(features, condition).exp() * draw, condition)
        divergence = kl_divergence(shift, log_ratio).mean()
    error = model.denoise(state, time.flatten(), batch.task, guide) - target
    return torch.where(batch.is_ceiling, error.relu(), error).abs().mean() + recipe.kl_weight * divergence


OBJECTIVES = {"rollout": rollout_loss, "bridge": bridge_loss}
