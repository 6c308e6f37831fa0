"""The training objectives: a model and a batch in, one loss out."""

import torch
from torch import Tensor
from torch.nn import functional

from ptrt.model import bridge
from ptrt.model.classifier import CLASSES
from ptrt.model.layers import Condition, fold, unfold
from ptrt.model.prob_bbdm import ProbBBDM, kl_divergence
from ptrt.training import losses
from ptrt.training.batches import Batch
from ptrt.training.presets import Recipe

SIDE_SHARE = 8  # one slice in this many also trains the latent and the indifference to cropping
EARLY_STEP_WEIGHT = 0.2
SAMPLE_WEIGHT = 0.3
CROP_WEIGHT = 0.5
CROP_PADDING = 16


def rollout_loss(model: ProbBBDM, batch: Batch, recipe: Recipe) -> Tensor:
    """Run the real sampler, so that each step learns to improve on the model's own earlier estimate.

    Every slice walks with the latent's mean. A few also walk with one posterior and two prior draws.
    """
    encoder, size = model.encoder, len(batch.task)
    assert encoder is not None
    few = batch.first(max(1, size // SIDE_SHARE))
    count, condition = len(few.task), Condition(few.task)

    features = encoder.body(fold(batch.stack), Condition(batch.task))
    mean = encoder.mean(features, Condition(batch.task))
    shift, log_ratio = encoder.posterior(mean[:count], fold(few.target), condition)
    draws = torch.cat([shift + log_ratio.exp() * torch.randn_like(shift), *(torch.randn_like(shift) for _ in "ab")])
    log_deviation = torch.cat([encoder.prior(features[:count], condition)] * 3)
    drawn = encoder.latent(torch.cat([mean[:count]] * 3), log_deviation, draws, Condition(few.task.repeat(3)))

    def with_draws(part: Tensor) -> Tensor:
        return torch.cat([part, *[part[:count]] * 3])

    source = with_draws(model.source_of(batch.stack))
    is_drawn = (torch.arange(len(source), device=source.device) >= size).view(-1, 1, 1, 1)
    noise = [torch.randn_like(source) * is_drawn for _ in range(model.architecture.steps - 1)]
    estimates = model.walk(source, with_draws(batch.task), torch.cat([mean, drawn]), noise)

    scale, target = batch.mask / batch.peak, batch.target / batch.peak
    default, posterior, first, second = (unfold(estimates[-1]) * with_draws(scale)).split([size, count, count, count])
    loss = losses.reconstruction(default, target, recipe.detail_weight)
    if early := estimates[:-1]:
        errors = (torch.stack(early)[:, :size] - fold(batch.target)).abs() * fold(scale)
        loss = loss + EARLY_STEP_WEIGHT * errors.mean()

    evidence = (posterior - target[:count]).abs().mean() + recipe.kl_weight * kl_divergence(shift, log_ratio).mean()
    loss = loss + SAMPLE_WEIGHT * (evidence + losses.ranked_probability_score(first, second, target[:count]))

    # The runtime crops to the brain, so blank margins must not change the answer.
    padded = model(functional.pad(few.stack, [CROP_PADDING] * 4), few.task)
    uncropped = padded[..., CROP_PADDING:-CROP_PADDING, CROP_PADDING:-CROP_PADDING] * scale[:count]
    return loss + CROP_WEIGHT * ((uncropped - default[:count]).square().mean((1, 2, 3)) + 1e-8).sqrt().mean()


def bridge_loss(model: ProbBBDM, batch: Batch, recipe: Recipe) -> Tensor:
    """BBDM's objective, L1 on x_m - x_0 at a random point of the forward bridge, plus the encoder's KL term."""
    source, target, condition = model.source_of(batch.stack), fold(batch.target), Condition(batch.task)
    time = 0.001 + 0.998 * torch.rand(len(source), device=source.device)
    variance = model.architecture.variance
    state = bridge.diffuse(target, source, time.view(-1, 1, 1, 1), variance, torch.randn_like(source))
    guide, divergence = None, source.new_zeros(())
    if (encoder := model.encoder) is not None:
        features = encoder.body(fold(batch.stack), condition)
        mean = encoder.mean(features, condition)
        shift, log_ratio = encoder.posterior(mean, target, condition)
        draw = shift + log_ratio.exp() * torch.randn_like(shift)
        guide = encoder.latent(mean, encoder.prior(features, condition), draw, condition)
        divergence = kl_divergence(shift, log_ratio).mean()
    return (model.denoise(state, time, batch.task, guide) - target).abs().mean() + recipe.kl_weight * divergence


def classifier_loss(model: ProbBBDM, batch: Batch) -> Tensor:
    """Name the source's contrast. Some slices are smoothed like a template, and some scrambled into no contrast."""
    centre = batch.stack.shape[1] // 2
    slices = batch.stack[:, centre : centre + 1]
    tissue = slices > 0
    smoothing, scrambling, frequency, phase = torch.rand(4, len(slices), 1, 1, 1, device=slices.device)
    smooth = functional.avg_pool2d(slices, 5, 1, 2) / functional.avg_pool2d(tissue.float(), 5, 1, 2).clamp(min=0.01)
    slices = torch.where(smoothing < 0.2, smooth, slices)
    foreign = torch.where(phase < 0.5, slices.roll(1, 0) + torch.rand_like(slices) * frequency, slices)
    scrambled = 1 + 0.25 * torch.sin((15 + 25 * frequency) * foreign + 100 * phase)
    is_scrambled = scrambling < 0.1
    logits = model.classifier(torch.where(is_scrambled, scrambled, slices) * tissue)
    labels = torch.where(is_scrambled.flatten(), CLASSES - 1, batch.source_contrast)
    return functional.cross_entropy(logits.float(), labels, label_smoothing=0.02)


def total_loss(model: ProbBBDM, batch: Batch, recipe: Recipe) -> Tensor:
    objective = {"rollout": rollout_loss, "bridge": bridge_loss}[recipe.objective]
    return objective(model, batch, recipe) + 0.02 * classifier_loss(model, batch)
