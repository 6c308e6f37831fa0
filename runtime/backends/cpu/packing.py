"""Constants in the order in which the kernels read them."""

import numpy as np

from ptrt.runtime.backends.cpu.layout import CACHE_LINE, DEPTH, Target
from ptrt.runtime.backends.cpu.winograd import Form


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros that start on a cache line. Pages that are never touched take no memory."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def padded(values: np.ndarray, outputs: int) -> np.ndarray:
    return values if len(values) == outputs else np.resize(values, (outputs, *values.shape[1:]))


def _grouped(filters: np.ndarray, block: int, term_bytes: int) -> np.ndarray:
    """By block of outputs, row, column and group of inputs, and then by output and input."""
    _, inputs, side, _ = filters.shape
    taps = np.ascontiguousarray(filters.transpose(2, 3, 0, 1), f"i{term_bytes}")
    groups = taps.view(f"i{DEPTH}").reshape(side, side, -1, block, inputs * term_bytes // DEPTH)
    return np.ascontiguousarray(groups.transpose(2, 0, 1, 4, 3)).view(taps.dtype)


def packed_filters(filters: np.ndarray, block: int, target: Target) -> np.ndarray:
    grouped = _grouped(filters, block, target.term_bytes)
    packed = aligned_bytes(grouped.nbytes)
    packed.view(grouped.dtype)[:] = grouped.ravel()
    return packed


def packed_positions(filters: np.ndarray, block: int, form: Form) -> np.ndarray:
    """Likewise, with Winograd's positions for the rows and columns."""
    blocks = _grouped(filters, block, 2)
    packed = aligned_bytes(blocks.nbytes // 9 * form.side**2)
    positions = packed.view(np.int16).reshape(len(blocks), form.side, form.side, *blocks.shape[3:])
    for y, row in enumerate(form.kernel(list(np.moveaxis(blocks, (1, 2), (0, 1))))):
        np.stack(form.kernel(row), axis=1, out=positions[:, y])
    return packed
