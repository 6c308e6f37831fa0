"""ResViT (Dalmaz et al., IEEE TMI 2022): a residual generator, two of whose blocks also consult one transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.benchmarks.rivals import pix2pix, resnet
from ptrt.benchmarks.rivals.adversarial import signed, unsigned
from ptrt.model.architecture import Architecture

WITH_TRANSFORMER = (0, 5)
LAYERS, HEADS, TOKENS_A_SIDE = 2, 4, 10


class Consultation(nn.Module):
    """The first half of an aggregated residual transformer block."""

    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        shrinking = (resnet.convolution(width, width, stride=2), resnet.convolution(width, token_width, stride=2))
        self.tokens = nn.Sequential(*shrinking, nn.Conv2d(token_width, token_width, 1))
        self.positions = nn.Parameter(torch.zeros(1, token_width, TOKENS_A_SIDE, TOKENS_A_SIDE))
        self.enlarge = nn.Sequential(resnet.upsampling(token_width, width), resnet.upsampling(width, width))
        self.pointwise = resnet.convolution(2 * width, width, 1, relu=False)
        self.wide = nn.Sequential(resnet.convolution(2 * width, width), resnet.convolution(width, width, relu=False))

    def forward(self, x: Tensor, transformer: nn.Module) -> Tensor:
        grid = self.tokens(x)
        grid = grid + functional.interpolate(self.positions, grid.shape[2:], mode="bilinear")
        context = transformer(grid.flatten(2).mT).mT.reshape(grid.shape)
        joined = torch.cat([x, self.enlarge(context)], dim=1)
        return (self.pointwise(joined) + self.wide(joined)).relu()


class ResViT(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = resnet.first_width(architecture)
        inner, token = 4 * width, 8 * width
        self.encoder, self.decoder = resnet.encoder(architecture.context_slices, width), resnet.decoder(width, 1)
        self.blocks = nn.ModuleList(resnet.Residual(inner) for _ in range(resnet.BLOCKS))
        self.consultations = nn.ModuleDict({str(at): Consultation(inner, token) for at in WITH_TRANSFORMER})
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(token, HEADS, 4 * token, **options) for _ in range(LAYERS))  # type: ignore[arg-type]
        self.transformer = nn.Sequential(*layers, nn.LayerNorm(token))

    def forward(self, stack: Tensor, task: Tensor) -> Tensor:
        x = self.encoder(signed(stack))
        for at, block in enumerate(self.blocks):
            x = block(self.consultations[str(at)](x, self.transformer) if at in WITH_TRANSFORMER else x)
        return unsigned(self.decoder(x).tanh())


GAME = pix2pix.GAME._replace(least_squares=True)
