"""The deployable building blocks: convolution, bias, add and ReLU, which every engine fuses."""

import math
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.model import winograd
from ptrt.model.architecture import Levels

FOLDED = 4
TIME_FEATURES = 3


class Condition(NamedTuple):
    """What a layer's bias depends on."""

    task: Tensor
    """One index for the whole batch."""
    time: Tensor | float | None = None
    """The bridge time, for the whole batch or for each slice."""


def fold(image: Tensor) -> Tensor:
    """Move each 2 x 2 block into channels, in the order of ONNX's SpaceToDepth."""
    batch, channels, height, width = image.shape
    if torch.onnx.is_in_onnx_export():
        shape = (batch, 4 * channels, height // 2, width // 2)
        return torch.onnx.ops.symbolic("SpaceToDepth", [image], {"blocksize": 2}, dtype=image.dtype, shape=shape)
    blocks = image.reshape(batch, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1)
    return blocks.reshape(batch, height // 2, width // 2, 4 * channels).permute(0, 3, 1, 2)


def unfold(blocks: Tensor) -> Tensor:
    """The inverse of `fold`, for one channel."""
    return functional.pixel_shuffle(blocks, 2)


class Layer(nn.Module):
    """relu(convolution(x) + bias + addend). Task and time enter through the bias."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        *,
        kernel: int = 3,
        stride: int = 1,
        upsample: bool = False,
        relu: bool = True,
        timed: bool = False,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.stride, self.upsample, self.relu = stride, upsample, relu
        shape = (inputs, outputs, 2, 2) if upsample else (outputs, inputs, kernel, kernel)
        fan_in = inputs if upsample else inputs * kernel**2
        self.weight = nn.Parameter(torch.randn(shape) * gain * math.sqrt((1 + relu) / fan_in))
        self.task_bias = nn.Parameter(torch.zeros(tasks, outputs))
        self.time_bias = nn.Parameter(torch.zeros(TIME_FEATURES, outputs)) if timed else None

    def bias(self, condition: Condition) -> Tensor:
        bias = functional.embedding(condition.task, self.task_bias)
        if self.time_bias is None or condition.time is None:
            return bias
        time = condition.time[:, None, None] if isinstance(condition.time, Tensor) else condition.time
        harmonics = torch.arange(1, TIME_FEATURES + 1, device=bias.device)[:, None]
        return bias + (torch.cos(math.pi * time * harmonics).to(bias.dtype) * self.time_bias).sum(-2)

    def kernel(self, condition: Condition, inputs: int) -> Tensor:
        return self.weight

    def forward(self, x: Tensor, condition: Condition, addend: Tensor | None = None) -> Tensor:
        weight, bias = self.kernel(condition, x.shape[1]), self.bias(condition)
        shared_bias = bias if bias.ndim == 1 else None
        if self.upsample:
            x = functional.conv_transpose2d(x, weight, shared_bias, stride=2)
        elif self.stride == 1 and shared_bias is not None and winograd.pays(x, weight):
            x = winograd.Convolution.apply(x, weight, shared_bias)
        else:
            x = functional.conv2d(x, weight, shared_bias, self.stride, weight.shape[-1] // 2)
        if shared_bias is None:
            x = x.add_(bias[..., None, None].to(x.dtype))
        if addend is not None:
            x = x.add_(addend)
        return x.relu_() if self.relu else x


class PlainUNet(nn.Module):
    """A U-Net with added skips and no normalisation."""

    def __init__(self, stem: Layer, levels: Levels, tasks: int, *, timed: bool = False) -> None:
        super().__init__()

        def level(first: Layer, width: int, depth: int) -> nn.ModuleList:
            return nn.ModuleList([first, *(Layer(width, width, tasks, timed=timed) for _ in range(depth))])

        widths = levels.widths
        shrinking = (Layer(above, width, tasks, stride=2, timed=timed) for above, width in pairwise(widths))
        self.down = nn.ModuleList(map(level, chain([stem], shrinking), widths, levels.down))
        self.up = nn.ModuleList(
            level(Layer(below, width, tasks, upsample=True, timed=timed, gain=0.5), width, depth)
            for width, below, depth in zip(widths, widths[1:], levels.up, strict=False)
        )

    def forward(
        self, x: Tensor, condition: Condition, guide: Tensor | None = None, mixer: Layer | None = None
    ) -> Tensor:
        """`guide` is added inside the stem, and `mixer` is a residual layer after it."""

        def run(level: nn.Module, x: Tensor, addend: Tensor | None, mixer: Layer | None = None) -> Tensor:
            first, *rest = level.children()
            x = first(x, condition, addend)
            x = x if mixer is None else mixer(x, condition, x)
            for layer in rest:
                x = layer(x, condition)
            return x

        skips = []
        for level in self.down:
            x, guide, mixer = run(level, x, guide, mixer), None, None
            skips.append(x)
        for level, skip in zip(reversed(self.up), reversed(skips[:-1]), strict=True):
            x = run(level, x, skip)
        return x


class LightDenoiser(nn.Module):
    """From a point on a bridge to an image, both folded."""

    def __init__(self, levels: Levels, tasks: int, gain: float = 0.2) -> None:
        super().__init__()
        self.body = PlainUNet(Layer(FOLDED, levels.widths[0], tasks, timed=True), levels, tasks, timed=True)
        self.head = Layer(levels.widths[0], FOLDED, tasks, kernel=1, relu=False, timed=True, gain=gain)

    def forward(self, state: Tensor, condition: Condition, guide: Tensor | None) -> Tensor:
        return self.head(self.body(state, condition, guide), condition)
