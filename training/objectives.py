"""The training objectives: a model and one part of a batch in, one loss out."""

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.model import bridge
from ptrt.model.layers import Condition, fold, unfold
from ptrt.model.prob_bbdm import ProbBBDM, kl_divergence
from ptrt.training import losses
from ptrt.training.batches import Part
from ptrt.training.presets import Recipe

EARLY_STEP_WEIGHT = 0.4
SPREAD_WEIGHT = 0.03
SAMPLE_WEIGHT = 0.6
EVIDENCE_WEIGHT = 0.1
CROP_WEIGHT = 1.0
CROP_PADDING = 8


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

    loss = losses.reconstruction(result * scale, target * scale, recipe.detail_weight)
    loss = loss + ((result - target).abs() * (scale * batch.emphasis)).mean()
    if recipe.faintness_weight:
        loss = loss + recipe.faintness_weight * losses.lesion_faintness(result * scale, target * scale, batch.emphasis)
    if early and part.side_slices:
        loss = loss + EARLY_STEP_WEIGHT * ((torch.stack(early) - fold(target)).abs() * fold(scale)).mean()
    # σ learns the size of each pixel's error.
    surprise = losses.laplace_surprise(result.detach() - target, unfold(log_deviation))
    loss = loss + SPREAD_WEIGHT * (surprise * (batch.mask & ~batch.is_ceiling)).mean()
    if not (count := part.side_slices):
        return loss

    stack, target, scale, result = (images[:count] for images in (batch.stack, target, scale, result))
    mean, deviation = mean[:count], log_deviation[:count].exp()

    def noise() -> Tensor:
        return part.dice.normal(*deviation.shape[1:])[:count]

    # A posterior draw must come nearer the target, and a prior draw must move each pixel by its own u.
    shift, log_ratio = encoder.posterior(mean, fold(target), condition)
    prior_u = deviation.detach() * noise()
    u = torch.cat([deviation * (shift + log_ratio.exp() * noise()), prior_u])
    guide = encoder.latent(torch.cat([mean, mean]), u, condition)
    steps = [torch.cat([noise(), noise()]) for _ in early]
    drawn = model.walk(torch.cat([model.source_of(stack)] * 2), batch.task, guide, steps)[-1]
    posterior, sample = model.image(drawn, u).chunk(2)
    evidence = ((posterior - target) * scale).abs().mean() + recipe.kl_weight * kl_divergence(shift, log_ratio).mean()
    astray = (sample - result.detach() - unfold(prior_u)) * scale
    loss = loss + EVIDENCE_WEIGHT * evidence + SAMPLE_WEIGHT * astray.abs().mean()

    # The runtime crops to the brain, so blank margins must not change the answer.
    margin = max(CROP_PADDING, model.architecture.stride)
    uncropped = model(functional.pad(stack, [margin] * 4), batch.task)[..., margin:-margin, margin:-margin]
    return loss + CROP_WEIGHT * (((uncropped - result) * scale).square().mean((1, 2, 3)) + 1e-8).sqrt().mean()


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
