"""A whole `Layer` as one Triton kernel: an FP16 convolution as an implicit matrix product, with its epilogue fused."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ptrt.model.layers import Condition, Layer


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _layer_kernel(  # type: ignore[no-untyped-def]
    x,
    weight,
    bias,
    addend,
    out,
    pixels,
    height,
    width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    ADD: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Tensors are NHWC. `height` and `width` are the product's; `weight` is [columns, taps x inputs], zero-padded."""
    TERMS: tl.constexpr = (KERNEL * KERNEL * INPUTS + DEPTH - 1) // DEPTH * DEPTH
    TILES: tl.constexpr = (OUTPUTS * (4 if UPSAMPLE else 1) + COLUMNS - 1) // COLUMNS
    pixel = tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    line, across = pixel // width, pixel % width
    top, left = line % height * STRIDE - KERNEL // 2, across * STRIDE - KERNEL // 2
    top = tl.where(pixel < pixels, top, -KERNEL)
    corner = ((line * STRIDE - KERNEL // 2) * width * STRIDE + left) * INPUTS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, TERMS, DEPTH):
        term = first + tl.arange(0, DEPTH)
        if INPUTS % DEPTH == 0:  # the block lies in one tap, so its loads are wide
            tap = first // INPUTS + tl.zeros((DEPTH,), tl.int32)
            channel = tl.multiple_of(first % INPUTS, DEPTH) + tl.arange(0, DEPTH)
        else:
            tap, channel = term // INPUTS, term % INPUTS
        dy, dx = (tap // KERNEL)[None, :], (tap % KERNEL)[None, :]
        row, place = top[:, None] + dy, left[:, None] + dx
        inside = (row >= 0) & (row < height * STRIDE) & (place >= 0) & (place < width * STRIDE) & (dy < KERNEL)
        patch = tl.load(x + corner[:, None] + (dy * width * STRIDE + dx) * INPUTS + channel[None, :], inside, 0.0)
        total = tl.dot(patch, tl.load(weight + column[None, :] * TERMS + term[:, None]), total)

    total += tl.load(bias + column)[None, :]
    if UPSAMPLE:  # columns are (row in the 2 x 2 block, column in it, channel)
        offset = (line * 4 * width + across * 2)[:, None] * OUTPUTS
        offset += (column // (2 * OUTPUTS) * width * 2 * OUTPUTS + column % (2 * OUTPUTS))[None, :]
        wanted = (pixel < pixels)[:, None] & (column < 4 * OUTPUTS)[None, :]
    else:
        offset = pixel[:, None] * OUTPUTS + column[None, :]
        wanted = (pixel < pixels)[:, None] & (column < OUTPUTS)[None, :]
    if ADD:
        total += tl.load(addend + offset, wanted, 0.0)
    if RELU:
        total = tl.where(total < 0, 0.0, total)  # unlike maximum, this lets NaN through to the finiteness check
    tl.store(out + offset, total.to(tl.float16), wanted)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tiling(inputs: int, columns: int) -> Tiling:
    """Fixed by shape, not tuned at run time, so that results repeat and start-up stays short."""
    depth = 64 if inputs % 64 == 0 else 16 if inputs < 16 else 32
    columns = min(128, max(16, triton.next_power_of_2(columns)))
    return Tiling(128, columns, depth, 8 if columns == 128 else 4, 3)  # with four warps, the widest tile spills


class FusedLayer(nn.Module):
    """Takes and gives channels-last FP16. Its conditions must be uniform, with the task on the CPU."""

    def __init__(self, layer: Layer, device: torch.device, tiling: Tiling | None = None) -> None:
        super().__init__()
        self._kernel_of, self._bias_of, self._device, self._chosen = layer.kernel, layer.bias, device, tiling
        self._stride, self._upsample, self._relu = layer.stride, layer.upsample, layer.relu
        self._kernel = 1 if layer.upsample else layer.weight.shape[-1]
        self._outputs, self._by_task = layer.task_bias.shape[1], type(layer) is not Layer
        self._weights: dict[int | None, tuple[Tensor, Tiling]] = {}
        self._biases: dict[tuple[int, object], Tensor] = {}

    def _weight(self, condition: Condition, inputs: int) -> tuple[Tensor, Tiling]:
        key = int(condition.task) if self._by_task else None
        if key not in self._weights:
            weight = self._kernel_of(condition, inputs).detach()
            matrix = (
                weight.permute(2, 3, 1, 0).flatten(0, 2) if self._upsample else weight.permute(0, 2, 3, 1).flatten(1)
            )
            tiling = self._chosen or choose_tiling(inputs, len(matrix))
            padding = (0, -matrix.shape[1] % tiling.depth, 0, -len(matrix) % tiling.columns)
            self._weights[key] = nn.functional.pad(matrix, padding).to(self._device, torch.float16).contiguous(), tiling
        return self._weights[key]

    def _bias(self, condition: Condition, columns: int) -> Tensor:
        key = int(condition.task), condition.time
        if key not in self._biases:
            bias = self._bias_of(condition).detach().repeat(4 if self._upsample else 1)
            self._biases[key] = nn.functional.pad(bias, (0, columns - len(bias))).to(self._device)
        return self._biases[key]

    def forward(self, x: Tensor, condition: Condition, addend: Tensor | None = None) -> Tensor:
        batch, inputs, height, width = x.shape
        height, width, zoom = height // self._stride, width // self._stride, 1 + self._upsample
        weight, tiling = self._weight(condition, inputs)
        out = x.new_empty((batch, height * zoom, width * zoom, self._outputs))
        pixels = batch * height * width
        _layer_kernel[(triton.cdiv(pixels, tiling.rows) * (len(weight) // tiling.columns),)](
            x.permute(0, 2, 3, 1).contiguous(),
            weight,
            self._bias(condition, len(weight)),
            out if addend is None else addend.permute(0, 2, 3, 1).contiguous(),
            out,
            pixels,
            height,
            width,
            inputs,
            self._outputs,
            self._kernel,
            self._stride,
            self._upsample,
            addend is not None,
            self._relu,
            tiling.rows,
            tiling.columns,
            tiling.depth,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return out.permute(0, 3, 1, 2)


def fuse(model: nn.Module, device: torch.device) -> nn.Module:
    """Turn a CPU model into its FP16 twin on `device`, in place."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Layer):
                setattr(parent, name, FusedLayer(child, device))
    return model.to(device, torch.float16)
