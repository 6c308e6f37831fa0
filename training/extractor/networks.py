"""The surveyor sees a whole scan coarsely, the outliner corrects its edge, and the compass tells its pose."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.runtime.imaging.extractor.inputs import COMPASS_CELLS, PRIOR_LIMIT


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gain: float = 1.0) -> None:
        super().__init__()
        self.shape, self.stride = (outputs, inputs, kernel, kernel, kernel), stride
        # Four axes, since those are the weights that the optimiser gives to Muon.
        weight = torch.randn(outputs, inputs * kernel**2, kernel, 1) * gain * math.sqrt(2 / (inputs * kernel**3))
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv3d(x, self.weight.view(self.shape), self.bias, self.stride, (self.shape[-1] - 1) // 2)


class UNet(nn.Module):
    """Works at a half, a quarter and an eighth of the input's resolution, and answers at the whole."""

    def __init__(self, widths: tuple[int, int, int], depths: tuple[int, int, int]) -> None:
        super().__init__()
        self.enter = nn.ModuleList(
            [Convolution(2, widths[0], 4, 2), *(Convolution(a, b, 3, 2) for a, b in pairwise(widths))]
        )
        self.down = nn.ModuleList(
            nn.ModuleList(Convolution(width, width, gain=0.5) for _ in range(depth))
            for width, depth in zip(widths, depths, strict=True)
        )
        self.narrow = nn.ModuleList(Convolution(b, a, 1, gain=0.5) for a, b in pairwise(widths))
        self.up = nn.ModuleList(Convolution(width, width) for width in widths[:2])
        self.head = nn.ConvTranspose3d(widths[0], 1, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        features = []
        for enter, layers in zip(self.enter, self.down, strict=True):
            x = enter(x).relu()
            for layer in layers.children():
                x = (x + layer(x)).relu()
            features.append(x)
        for level in (1, 0):
            x = features[level] + functional.interpolate(self.narrow[level](x), scale_factor=2.0)
            x = self.up[level](x).relu()
        return self.head(x)


class Surveyor(UNet):
    """The log-odds that each cell's foreground is brain."""

    def __init__(self) -> None:
        super().__init__((16, 32, 56), (0, 1, 3))


class Outliner(UNet):
    def __init__(self) -> None:
        super().__init__((16, 32, 32), (1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        """The log-odds that each cell is brain."""
        return 2 * super().forward(x) + PRIOR_LIMIT * x[:, 1:]


class Compass(nn.Module):
    """How upright a brain looks. It scores every pose alike, so a symmetric shape leaves it undecided."""

    def __init__(self) -> None:
        super().__init__()
        self.templates, self.score = nn.Linear(2 * COMPASS_CELLS**3, 24), nn.Linear(24, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.score(self.templates(0.2 * x).relu())[..., 0]
