"""The `paper` preset's denoiser: BBDM's U-Net, with GroupNorm, scale-shift conditioning and attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.model.architecture import Levels
from ptrt.model.layers import fold, unfold

HEAD_WIDTH = 64


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(32, width // 2), width)


def _silent(convolution: nn.Conv2d) -> nn.Conv2d:
    nn.init.zeros_(convolution.weight)
    return convolution


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding: int, zoom: float = 1) -> None:
        super().__init__()
        self.zoom = zoom
        self.norm_in, self.conv_in = _norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.scale, self.shift = nn.Linear(embedding, outputs), nn.Linear(embedding, outputs)
        self.norm_out, self.conv_out = _norm(outputs), _silent(nn.Conv2d(outputs, outputs, 3, padding=1))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def resize(self, x: Tensor) -> Tensor:
        if self.zoom < 1:
            return functional.avg_pool2d(x, 2)
        return functional.interpolate(x, scale_factor=2.0) if self.zoom > 1 else x

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = self.conv_in(self.resize(functional.silu(self.norm_in(x))))
        h = self.norm_out(h) * (1 + self.scale(embedding)[..., None, None]) + self.shift(embedding)[..., None, None]
        return self.shortcut(self.resize(x)) + self.conv_out(functional.silu(h))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD_WIDTH)
        self.norm, self.qkv, self.out = (
            _norm(width),
            nn.Conv2d(width, 3 * width, 1),
            _silent(nn.Conv2d(width, width, 1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).flatten(2).unflatten(1, (3 * self.heads, -1)).transpose(2, 3)
        attended = functional.scaled_dot_product_attention(*qkv.contiguous().chunk(3, dim=1))
        return x + self.out(attended.transpose(2, 3).reshape(x.shape))


class BBDMUNet(nn.Module):
    """Works at full resolution and predicts x_m - x_0, which is BBDM's objective. Input and output are folded."""

    def __init__(self, levels: Levels, guide_width: int) -> None:
        super().__init__()
        self.base = width = levels.widths[0]
        embedding = 4 * width
        self.embed = nn.Sequential(nn.Linear(width, embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU())
        self.stem, self.guide = nn.Conv2d(1, width, 3, padding=1), nn.ConvTranspose2d(guide_width, width, 2, stride=2)
        self.down, self.up, self.upsample = nn.ModuleList(), nn.ModuleList(), nn.ModuleDict()
        skips = [width]
        for level, (outputs, depth) in enumerate(zip(levels.widths, levels.down, strict=True)):
            if level:
                self.down.append(ResidualBlock(width, width, embedding, zoom=0.5))
                skips.append(width)
            for _ in range(depth):
                self.down.append(ResidualBlock(width, outputs, embedding))
                skips.append(width := outputs)
        self.before, self.after = ResidualBlock(width, width, embedding), ResidualBlock(width, width, embedding)
        self.attention = Attention(width)
        for level in reversed(range(len(levels.widths))):
            for _ in range(levels.down[level] + 1):
                self.up.append(ResidualBlock(width + skips.pop(), width := levels.widths[level], embedding))
            if level:
                self.upsample[str(len(self.up) - 1)] = ResidualBlock(width, width, embedding, zoom=2)
        self.head = nn.Sequential(_norm(width), nn.SiLU(), _silent(nn.Conv2d(width, 1, 3, padding=1)))

    def forward(self, state: Tensor, time: Tensor | float, guide: Tensor | None) -> Tensor:
        frequencies = 10_000 ** -torch.linspace(0, 1, self.base // 2, device=state.device)
        angles = 1000 * (time[:, None] if isinstance(time, Tensor) else time) * frequencies[None]
        embedding = self.embed(torch.cat([angles.cos(), angles.sin()], dim=1).to(state.dtype))
        x = self.stem(unfold(state))
        skips = [x := x if guide is None else x + self.guide(guide)]
        for block in self.down:
            skips.append(x := block(x, embedding))
        x = self.after(self.attention(self.before(x, embedding)), embedding)
        for index, block in enumerate(self.up):
            x = block(torch.cat([x, skips.pop()], dim=1), embedding)
            if str(index) in self.upsample:
                x = self.upsample[str(index)](x, embedding)
        return state - fold(self.head(x))
