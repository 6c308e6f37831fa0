"""Prob-BBDM: a variational encoder that runs once, and guides a denoiser along the bridge.

Inside, images are folded: each 2 x 2 block is four channels at half the resolution.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor, nn, no_grad

from ptrt.model import bridge
from ptrt.model.architecture import Architecture
from ptrt.model.bbdm_unet import BBDMUNet
from ptrt.model.classifier import ContrastClassifier
from ptrt.model.drawing import Drawer
from ptrt.model.layers import FOLDED, Condition, Layer, LightDenoiser, PlainUNet, fold, unfold
from ptrt.model.task_layers import Readout, SourceLayer
from ptrt.runtime.core.tasks import Task

LOG_DEVIATION_RANGE = (-6.0, 3.0)
TYPICAL_LOG_ERROR = -2.0


class VariationalEncoder(nn.Module):
    """Gives a guide mean(y) and a deviation σ(y).

    In a model with no `Drawer`, a draw's guide is mean(y) + project(u). The prior of u is N(0, σ(y)²), and the
    posterior also sees x_0.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.encoder is not None
        tasks, width, guide = len(architecture.tasks), architecture.encoder.widths[0], architecture.guide_width
        self.inputs, named = FOLDED * architecture.context_slices, list(map(Task.from_key, architecture.tasks))
        own = architecture.task_kernels
        stem = SourceLayer(self.inputs, width, named) if own else Layer(self.inputs, width, tasks)
        self.body = PlainUNet(stem, architecture.encoder, tasks)
        self.mean = Readout(width, guide, tasks) if own else Layer(width, guide, tasks, kernel=1, relu=False)
        self.spread_hidden = Layer(width, guide, tasks, kernel=1 if own else 3)
        self.spread = Layer(guide, FOLDED, tasks, kernel=1, relu=False, gain=0.1)
        nn.init.constant_(self.spread.task_bias, TYPICAL_LOG_ERROR * architecture.latent_skip)
        if not architecture.draw_steps:
            self.project = Layer(FOLDED, guide, tasks, relu=False, gain=0.1)
            self.posterior_hidden = Layer(FOLDED, guide, tasks)
            self.posterior_out = Layer(guide, 2 * FOLDED, tasks, relu=False, gain=0.1)
        if own:  # only tasks with several sources run these two, which start out changing nothing
            self.mixer = Layer(width, width, tasks, gain=0)
            self.shortcut = SourceLayer(self.inputs, guide, named, kernel=1, relu=False, gain=0)

    def forward(self, stack: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        """The U-Net's features, and the latent's mean."""
        folded = fold(stack)
        several = folded.shape[1] > self.inputs
        features = self.body(folded, condition, mixer=self.mixer if several else None)
        return features, self.mean(features, condition, self.shortcut(folded, condition) if several else None)

    def prior(self, features: Tensor, condition: Condition) -> Tensor:
        """log σ."""
        return self.spread(self.spread_hidden(features, condition), condition).clamp(*LOG_DEVIATION_RANGE)

    def posterior(self, mean: Tensor, target: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        """The mean and log σ of u given the target, both in units of the prior's σ."""
        hidden = self.posterior_hidden(target, condition, mean)
        shift, log_ratio = self.posterior_out(hidden, condition).float().chunk(2, dim=1)
        return shift, log_ratio.clamp(*LOG_DEVIATION_RANGE)

    def latent(self, mean: Tensor, u: Tensor, condition: Condition) -> Tensor:
        return self.project(u, condition, mean)


def kl_divergence(shift: Tensor, log_ratio: Tensor) -> Tensor:
    """KL(posterior || prior) of each element, from the posterior's mean and log σ in units of the prior's σ."""
    return 0.5 * (shift**2 + (2 * log_ratio).exp() - 1) - log_ratio


class ProbBBDM(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = VariationalEncoder(architecture) if architecture.encoder else None
        self.denoiser = (
            BBDMUNet(architecture.denoiser, architecture.guide_width)
            if architecture.bbdm_denoiser
            else LightDenoiser(architecture.denoiser, len(architecture.tasks))
        )
        self.classifier = ContrastClassifier(len(architecture.labels))
        self.drawer = Drawer(architecture) if architecture.draw_steps else None

    def source_of(self, stack: Tensor) -> Tensor:
        """The first source's own slice, without its neighbours, folded."""
        centre = self.architecture.context_slices // 2
        return fold(stack[:, centre : centre + 1])

    def denoise(self, state: Tensor, time: Tensor | float, task: Tensor, guide: Tensor | None) -> Tensor:
        """An estimate of the target, from a point on the bridge."""
        if self.architecture.bbdm_denoiser:
            return self.denoiser(state, time, guide)
        return self.denoiser(state, Condition(task, time), guide).to(state.dtype)

    def walk(
        self,
        source: Tensor,
        task: Tensor,
        guide: Tensor | None,
        noise: Sequence[Tensor] | None = None,
        *,
        early_gradients: bool = True,
    ) -> list[Tensor]:
        """Every step's estimate of the target."""
        times = bridge.bridge_times(self.architecture.steps)

        def predict(state: Tensor, time: float) -> Tensor:
            with nullcontext() if early_gradients or time == times[-2] else no_grad():
                return self.denoise(state, time, task, guide)

        return bridge.sample(predict, source, times, self.architecture.variance, noise)

    def forward(self, stack: Tensor, task: Tensor, noise: Tensor | None = None) -> Tensor:
        """[N, sources × context, H, W] to [N, 1, H, W].

        `noise` is [N, planes, H, W], as docs/bundle-format.md describes it.
        """
        return self.outputs(stack, task, noise, with_deviation=False)[0]

    def outputs(
        self, stack: Tensor, task: Tensor, noise: Tensor | None = None, *, with_deviation: bool
    ) -> tuple[Tensor, ...]:
        """The image, and if asked the deviation that the model expects of each of its pixels."""
        condition, source = Condition(task), self.source_of(stack)
        planes = [] if noise is None else [fold(noise[:, at : at + 1]) for at in range(self.architecture.noise_planes)]
        if self.encoder is None:
            return (unfold(self.walk(source, task, None, planes[1:] if planes else None)[-1]),)
        features, guide = self.encoder(stack, condition)
        if planes or with_deviation:
            deviation = self.encoder.prior(features, condition).exp()
        if planes and self.drawer is None:
            u = deviation * planes[0]
            image = self.walk(source, task, self.encoder.latent(guide, u, condition), planes[1:])[-1]
            image = image + u if self.architecture.latent_skip else image
        else:
            image = self.walk(source, task, guide)[-1]
        if planes and self.drawer is not None:
            image = self.drawer(image, deviation, *self.drawer.read(features, image, condition), planes, condition)
        return (unfold(image), unfold(deviation)) if with_deviation else (unfold(image),)
