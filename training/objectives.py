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
SPREAD_WEIGHT = 0.03
SAMPLE_WEIGHT = 0.3
EVIDENCE_WEIGHT = 0.05
CROP_WEIGHT = 0.5
CROP_PADDING = 16


def rollout_loss(model: ProbBBDM, batch: Batch, recipe: Recipe) -> Tensor:
    """Run the real sampler, so that each step learns to improve on the model's own earlier estimate.

    Every slice walks with the latent's mean. A few also walk with a posterior and a prior draw.
    """
    encoder, size = model.encoder, len(batch.task)
    assert encoder is not None
    few = batch.first(max(1, size // SIDE_SHARE))
    count = len(few.task)

    features = encoder.body(fold(batch.stack), Condition(batch.task))
    mean = encoder.mean(features, Condition(batch.task))
    log_deviation = encoder.prior(features, Condition(batch.task)).float()
    shift, log_ratio = encoder.posterior(mean[:count], fold(few.target), Condition(few.task))
    deviation = log_deviation[:count].exp()
    prior_u = deviation.detach() * torch.randn_like(shift)
    u = torch.cat([deviation * (shift + log_ratio.exp() * torch.randn_like(shift)), prior_u])

    def twice(part: Tensor) -> Tensor:
        return torch.cat([part[:count]] * 2)

    def with_draws(part: Tensor) -> Tensor:
        return torch.cat([part, twice(part)])

    drawn = encoder.latent(twice(mean), u, Condition(twice(batch.task)))
    source = with_draws(model.source_of(batch.stack))
    is_drawn = (torch.arange(len(source), device=source.device) >= size).view(-1, 1, 1, 1)
    noise = [torch.randn_like(source) * is_drawn for _ in range(model.architecture.steps - 1)]
    estimates = model.walk(source, with_draws(batch.task), torch.cat([mean, drawn]), noise)

    scale, target = batch.mask / batch.peak, batch.target / batch.peak
    result = unfold(estimates[-1][:size])
    default, (posterior, sample) = result * scale, (model.image(estimates[-1][size:], u) * twice(scale)).chunk(2)
    loss = losses.reconstruction(default, target, recipe.detail_weight)
    if early := estimates[:-1]:
        errors = (torch.stack(early)[:, :size] - fold(batch.target)).abs() * fold(scale)
        loss = loss + EARLY_STEP_WEIGHT * errors.mean()

    # σ learns the size of each pixel's error, and a draw must move that pixel by its own u.
    surprise = losses.laplace_surprise(result.detach() - batch.target, unfold(log_deviation))
    astray = sample - default[:count].detach() - unfold(prior_u) * scale[:count]
    evidence = (posterior - target[:count]).abs().mean() + recipe.kl_weight * kl_divergence(shift, log_ratio).mean()
    loss = loss + SPREAD_WEIGHT * (surprise * batch.mask).mean() + SAMPLE_WEIGHT * astray.abs().mean()
    loss = loss + EVIDENCE_WEIGHT * evidence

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
        guide = encoder.latent(mean, encoder.prior(features, condition).exp() * draw, condition)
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
