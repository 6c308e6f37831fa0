"""A faster 3 x 3 convolution for training in FP32 on a CPU: F(4x4, 3x3) of Lavin and Gray, CVPR 2016."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MIN_CHANNELS = 40  # below this, the transforms cost as much as they save

# fmt: off
_INPUT = torch.tensor([
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1.0],
])
_KERNEL = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = torch.tensor([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1.0]])
# fmt: on
INPUT, KERNEL, OUTPUT = (torch.kron(matrix, matrix) for matrix in (_INPUT, _KERNEL, _OUTPUT))


def pays(x: Tensor, weight: Tensor) -> bool:
    """For a convolution of stride 1. Hardware with BF16 is faster without it."""
    training = torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad)
    in_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return training and in_fp32 and weight.shape[-1] == 3 and min(weight.shape[:2]) >= MIN_CHANNELS


def _padded(x: Tensor, border: int) -> Tensor:
    """[N, H, W, C], with sides that whole tiles cover."""
    return functional.pad(
        x.permute(0, 2, 3, 1), (0, 0, border, border + -x.shape[3] % 4, border, border + -x.shape[2] % 4)
    )


def _tiles(x: Tensor, side: int, transform: Tensor) -> Tensor:
    """[36, tiles, C]."""
    tiles = _padded(x, (side - 4) // 2).unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(36, -1, x.shape[1])


def _convolve(tiles: Tensor, taps: Tensor, like: Tensor) -> Tensor:
    """`taps` is [3, 3, inputs, outputs]."""
    batch, _, height, width = like.shape
    products = tiles @ (KERNEL @ taps.reshape(9, -1)).view(36, *taps.shape[2:])
    blocks = (OUTPUT @ products.view(36, -1)).view(4, 4, batch, -(-height // 4), -(-width // 4), -1)
    image = blocks.permute(2, 3, 0, 4, 1, 5).reshape(batch, 4 * blocks.shape[3], 4 * blocks.shape[4], -1)
    return image[:, :height, :width].permute(0, 3, 1, 2)


class Convolution(torch.autograd.Function):
    """Equals `conv2d(x, weight, bias, padding=1)`."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        tiles = _tiles(x, 6, INPUT)
        context.save_for_backward(tiles if context.needs_input_grad[1] else None, weight)
        return _convolve(tiles, weight.permute(2, 3, 1, 0), x) + bias[:, None, None]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        (tiles, weight), (gradient,), of_x = context.saved_tensors, gradients, None
        if context.needs_input_grad[0]:
            of_x = _convolve(_tiles(gradient, 6, INPUT), weight.permute(2, 3, 0, 1).flip(0, 1), gradient)
        if tiles is None:
            return of_x, None, gradient.sum((0, 2, 3))
        spread = _tiles(gradient, 4, OUTPUT.T)
        of_weight = (KERNEL.T @ (spread.mT @ tiles).view(36, -1)).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        return of_x, of_weight, spread[7].sum(0)  # position (1, 1) of that transform is each tile's sum
