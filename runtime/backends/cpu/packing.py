"""Constants in the order in which the kernels read them."""

import numpy as np

from ptrt.runtime.backends.cpu.layout import CACHE_LINE, DEPTH, Target
from ptrt.runtime.core import winograd


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros that start on a cache line. Pages that are never touched take no memory."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def _aligned(values: np.ndarray, kind: str) -> np.ndarray:
    copy = aligned_bytes(values.size * np.dtype(kind).itemsize).view(kind)
    copy.reshape(values.shape)[...] = values
    return copy


def padded(values: np.ndarray, outputs: int) -> np.ndarray:
    return values if len(values) == outputs else np.resize(values, (outputs, *values.shape[1:]))


def packed_filters(filters: np.ndarray, target: Target) -> np.ndarray:
    """By row, column and group of inputs, then output, then input. 16-bit terms take the even inputs first."""
    outputs, inputs, side, _ = filters.shape
    groups = filters.reshape(outputs, inputs // DEPTH, DEPTH // target.term_bytes, target.term_bytes, side, side)
    return _aligned(groups.transpose(4, 5, 1, 3, 0, 2), f"i{target.term_bytes}")


def packed_positions(filters: np.ndarray, block: int, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """Winograd's [position, output, input] weights, and the sums to start from, which cancel the inputs' zeros."""
    words = filters.astype(f"i{target.term_bytes}", copy=False).view("i4")
    starts = filters.sum(axis=2, dtype=np.int32) * -np.array(winograd.ZEROS, np.int32)[:, None]
    grouped = words.reshape(len(words), -1, block, words.shape[-1]).transpose(1, 0, 3, 2)
    return _aligned(grouped, "i4"), by_block(starts, block, "i4")


def by_block(values: np.ndarray, block: int, kind: str) -> np.ndarray:
    """From [position, output] to [block of outputs, position, output]."""
    return _aligned(values.reshape(len(values), -1, block).swapaxes(0, 1), kind)


def spread_multipliers(multipliers: np.ndarray) -> np.ndarray:
    """Each fills a cache line, so that a kernel loads it as a vector."""
    return _aligned(np.repeat(multipliers, CACHE_LINE // 2), "i2")
