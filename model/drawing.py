"""From the default image to one plausible scan. Images here are folded."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ptrt.model import bridge
from ptrt.model.architecture import Architecture
from ptrt.model.layers import FOLDED, Condition, Layer, LightDenoiser

RESIDUAL_GAIN = 8.0  # brings a real scan's difference from the default image to about 1
VARIANCE = 0.1  # BBDM's s, in units of σ²
MOST_DEVIATION = 0.8  # σ is several times this where a tumour may enhance, which is not a matter of texture


class Drawer(nn.Module):
    """Gives the default image a protocol and a texture.

    The protocol is one latent for the whole scan, with the prior N(0, I) and a value for each folded channel. The
    sources decide which tissues each value brightens. The texture comes from a second bridge, which starts at white
    noise of the size of the expected error. Untrained, that bridge leaves the noise as it is.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.encoder is not None
        features, width = architecture.encoder.widths[0], architecture.denoiser.widths[0]
        tasks = len(architecture.tasks)
        self.times = bridge.bridge_times(architecture.draw_steps)
        self.gains = Layer(features, FOLDED, tasks, kernel=1, relu=False, gain=0.3)
        self.enlarge = _bilinear_sum(tasks)
        self.features = Layer(features, width, tasks, kernel=1, relu=False)
        self.image = Layer(FOLDED, width, tasks, relu=False)
        self.denoiser = LightDenoiser(architecture.denoiser, tasks, gain=0)
        self.posterior_logit = nn.Parameter(torch.full((FOLDED,), -1.0))

    def unfreeze(self) -> None:
        self.requires_grad_().enlarge.requires_grad_(False)

    def read(self, features: Tensor, default: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        """What all draws of a slice share: the gain that each of the latent's values gives, and the bridge's guide."""
        guide = self.image(default, condition, self.features(features, condition))
        return self.gains(features, condition).to(default.dtype), guide

    def posterior(self, gains: Tensor, default: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The latent's mean and log σ, as [N, 4, 1, 1]. Both images are zero where the target is unknown.

        Each value in turn is fitted to what the others left, and is shrunk as far as it is uncertain.
        """
        deviation, left, means = self.posterior_logit.sigmoid(), RESIDUAL_GAIN * (target - default).mean(1, True), []
        for effect, kept in zip((gains * default.mean(1, True)).split(1, dim=1), 1 - deviation**2, strict=True):
            means.append(kept * (effect * left).sum((2, 3), True) / (effect.square().sum((2, 3), True) + 1))
            left = left - means[-1] * effect
        return torch.cat(means, dim=1), deviation.log().view(1, -1, 1, 1)

    def forward(
        self,
        default: Tensor,
        deviation: Tensor,
        gains: Tensor,
        guide: Tensor,
        noise: Sequence[Tensor],
        condition: Condition,
    ) -> Tensor:
        """`noise` is white for the start and for each step but the last, and ends with the latent."""
        deviation = deviation.clamp(0.0, MOST_DEVIATION)
        spread = deviation + (RESIDUAL_GAIN - 1) * deviation  # ptrt's kernels scale only inside a sum
        start, *on_the_way = (spread * plane for plane in noise[:-1])

        def predict(state: Tensor, time: float) -> Tensor:
            return state + self.denoiser(state, condition._replace(time=time), guide).to(state.dtype)

        texture = bridge.sample(predict, start, self.times, VARIANCE, on_the_way)[-1]
        protocol = default * self.enlarge(gains * noise[-1], condition).to(default.dtype)
        return default + (protocol + texture) * (1 / RESIDUAL_GAIN)


def _bilinear_sum(tasks: int) -> Layer:
    """Adds up four maps and doubles their resolution. Learnt weights would leave a grid in the image."""
    layer = Layer(FOLDED, FOLDED, tasks, relu=False).requires_grad_(False)
    taps = torch.tensor([[0.25, 0.75, 0], [0, 0.75, 0.25]])
    layer.weight.copy_(torch.einsum("ay,bx->abyx", taps, taps).reshape(FOLDED, 1, 3, 3))
    return layer
