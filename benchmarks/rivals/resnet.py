"""The residual generator of Johnson et al. (ECCV 2016), which MaskGAN and ResViT both build on."""

from torch import Tensor, nn

from ptrt.benchmarks.rivals.adversarial import base_width
from ptrt.model.architecture import Architecture

BLOCKS = 9


def first_width(architecture: Architecture) -> int:
    """At which these generators have about as many weights as ours."""
    return base_width(architecture) // 2


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, relu: bool = True) -> nn.Sequential:
    return _normalised(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), outputs, relu)


def upsampling(inputs: int, outputs: int) -> nn.Sequential:
    return _normalised(nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1, bias=False), outputs, True)


def _normalised(layer: nn.Module, outputs: int, relu: bool) -> nn.Sequential:
    return nn.Sequential(layer, nn.GroupNorm(outputs, outputs), nn.ReLU(inplace=True) if relu else nn.Identity())


def encoder(inputs: int, width: int) -> nn.Sequential:
    """To four times the width, at a quarter of the resolution."""
    return nn.Sequential(
        convolution(inputs, width, 7),
        convolution(width, 2 * width, stride=2),
        convolution(2 * width, 4 * width, stride=2),
    )


def decoder(width: int, outputs: int, kernel: int = 7) -> nn.Sequential:
    head = nn.Conv2d(width, outputs, kernel, padding=kernel // 2)
    return nn.Sequential(upsampling(4 * width, 2 * width), upsampling(2 * width, width), head)


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(convolution(width, width), convolution(width, width, relu=False))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)
