"""Time each tiling of the Triton layer kernel against cuDNN, to inform `choose_tiling`.

python -m ptrt.benchmarks.tune_kernels
"""

from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench_cudagraph

from ptrt.benchmarks import command
from ptrt.model.layers import Condition, Layer
from ptrt.runtime.backends.cuda.triton_conv import FusedLayer, Tiling, choose_tiling
from ptrt.runtime.core.threads import granted_threads
from ptrt.training.loop import choose_device

Shape = tuple[int, int, str, int]  # inputs, outputs, kind, and how many times the slice has been halved
SHAPES: list[Shape] = [
    (20, 64, "same", 1),
    (64, 64, "same", 1),
    (128, 128, "same", 2),
    (128, 128, "same", 3),
    (128, 64, "up", 2),
    (4, 32, "same", 1),
    (32, 32, "same", 1),
    (32, 64, "down", 1),
    (64, 32, "up", 2),
]
BATCH, HEIGHT, WIDTH = 16, 192, 160


def candidates(shape: Shape) -> list[Tiling]:
    inputs, outputs, kind, _ = shape
    usual = choose_tiling(inputs, outputs * (4 if kind == "up" else 1))
    sizes = ((64, 4), (128, 4), (128, 8), (256, 4), (256, 8))
    return [
        usual._replace(rows=rows, warps=warps, stages=stages)
        for (rows, warps), stages in product(sizes, (2, 3, 4))
        if rows * usual.columns <= 4096 * warps
    ]


def microseconds(shape: Shape, tiling: Tiling | None, compile_only: bool = False) -> float:
    """With no tiling, the layer runs unfused through cuDNN."""
    inputs, outputs, kind, halvings = shape
    layer = Layer(inputs, outputs, 1, stride=1 + (kind == "down"), upsample=kind == "up").requires_grad_(False)
    x = torch.randn(BATCH, HEIGHT >> halvings, WIDTH >> halvings, inputs, device="cuda").half().permute(0, 3, 1, 2)
    if tiling:
        module, task = FusedLayer(layer, x.device, tiling), torch.tensor(0)
    else:
        module, task = layer.to(x.device, x.dtype, memory_format=torch.channels_last), torch.tensor([0]).cuda()  # type: ignore
    try:
        module(x, Condition(task))
    except OutOfResources:
        return float("inf")
    return 0 if compile_only else 1000 * do_bench_cudagraph(lambda: module(x, Condition(task)), rep=3)


def compile_all(shape: Shape) -> None:
    for tiling in candidates(shape):
        microseconds(shape, tiling, compile_only=True)


def tune() -> None:
    """Print the five fastest tilings of each layer shape, and cuDNN's time. Needs a GPU."""
    choose_device("cuda")
    with ProcessPoolExecutor(min(len(SHAPES), granted_threads()), get_context("spawn")) as compilers:
        list(compilers.map(compile_all, SHAPES))
    for shape in SHAPES:
        ranked = sorted((microseconds(shape, tiling), tuple(tiling)) for tiling in candidates(shape))
        best = "  ".join(f"{tiling} {time:.1f}" for time, tiling in ranked[:5])
        print(f"{shape}: cuDNN {microseconds(shape, None):.1f} µs; {best}")


if __name__ == "__main__":
    command.run(tune)
