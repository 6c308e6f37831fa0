"""What the kernels and their caller agree on.

A map is channels last, and level 0 has half the slice's resolution. Every level has the same row pitch, so pixel
i of one level lies over pixel 2i of the level before. A border of one pixel surrounds each map.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ptrt.runtime.backends.cpu.winograd import PLAIN, STRIDED, TILE, Form

FOLDED = 4  # the channels of a float map: a 2 x 2 block of the slice
DEPTH = 4  # the bytes that one lane of a dot product takes
CACHE_LINE = 64
LINES = 6  # the pixels or tiles that are multiplied at once, which the registers limit
OVERHANG = TILE - 1  # the pixels after each row of a map, which hold its border and what a last tile writes
MARGINS = (2, 1)  # how far past the brain level 0, and each later level, is computed, in its own pixels


class Target(NamedTuple):
    """An instruction set."""

    name: str
    features: tuple[str, ...]
    lanes: int
    blocks: tuple[int, ...]
    """The counts of output channels that a convolution kernel exists for, largest first."""
    byte_dot: str | None = None
    short_dot: str | None = None
    forms: tuple[Form, ...] = (PLAIN, STRIDED)
    fewest_tiled_inputs: int = 16
    """With fewer, the transforms cost what they save."""
    chunk: int = 24
    """The tiles that Winograd's convolution takes through each of its stages together."""

    @property
    def term_bytes(self) -> int:
        """The size of a number in a direct convolution. AVX2's product of bytes saturates, so it is not used."""
        return 2 if self.short_dot and not self.byte_dot else 1


# Winograd's forms need 16-bit products. Where those of bytes are twice as fast, they pay only in wide, plain layers.
_VNNI: dict[str, Any] = {"forms": (PLAIN,), "fewest_tiled_inputs": 64}


def _dots(bits: int) -> tuple[str, str]:
    return f"llvm.x86.avx512.vpdpbusd.{bits}", f"llvm.x86.avx512.vpdpwssd.{bits}"


AVX512 = Target("AVX-512 VNNI", ("avx512vnni", "avx512bw", "avx512vl"), 16, (64, 32, 16), *_dots(512), **_VNNI)
AVX_VNNI = Target("AVX-VNNI", ("avxvnni", "avx2", "fma"), 8, (16,), *_dots(256), **_VNNI)
PAIRED_DOT = "llvm.x86.avx2.pmadd.wd"
AVX2 = Target("AVX2", ("avx2", "fma"), 8, (16,), short_dot=PAIRED_DOT, chunk=12)
PORTABLE = Target("portable", (), 8, (16,))
"""Too slow to use, but it lets any machine calibrate."""


class Kernel(IntEnum):
    OUTLINE = 0
    FOLD = 1
    UNFOLD = 2
    QUANTISE = 3
    MIX = 4
    PRODUCT = 5
    CLIP = 6
    EXP = 7
    FILL_BORDER = 8
    FILL_OUTSIDE = 9
    HEAD = 10
    OUTLINE_TILES = 11
    CONVOLVE_16 = 16
    CONVOLVE_32 = 32
    CONVOLVE_64 = 64
    STRIDE_1_TILES_16 = 116
    STRIDE_1_TILES_32 = 132
    STRIDE_1_TILES_64 = 164
    STRIDE_2_TILES_16 = 216

    @classmethod
    def of_tiles(cls, form: Form, block: int) -> "Kernel":
        return cls[f"STRIDE_{form.stride}_TILES_{block}"]


_ADDRESSES = ("source", "target", "other", "pixels", "weights", "scales", "biases")
_COUNTS = ("kernel", "level", "side", "outputs", "source_bytes", "source_step", "target_step", "target_down")
_SHARING = ("after", "halvings", "part")
CALL = np.dtype([*((name, "i8") for name in (*_ADDRESSES, *_COUNTS, *_SHARING)), ("a", "f4"), ("b", "f4")])
"""One call of a kernel. A `step` is the bytes from one pixel to the next, and `target_down` is multiplied by the pitch.

`pixels` points to a level's list: the count of pixels or tiles near the brain as int64, then int32 indices, those
first. A convolution does one `part` of that list, after so many `halvings`. It starts once `after` calls have ended.
"""


def upsampling_rows(filters: np.ndarray) -> list[np.ndarray]:
    """A 2 x 2 transposed convolution as a 1 x 1 one for each row of its blocks, whose outputs are two pixels."""
    return [filters[:, :, row].transpose(2, 0, 1).reshape(-1, filters.shape[1], 1, 1) for row in (0, 1)]


def line_bytes(numbers: Any) -> Any:
    """The room for so many 16-bit numbers, and for a last register that overruns them. Kernels call this too."""
    return (numbers * 2 + 2 * CACHE_LINE - 1) & -CACHE_LINE


def tile_scratch(chunk: int, side: int, block: int, channels: Any) -> tuple[int, int, Any, Any]:
    """The size of a tile's sums, where half-transformed and transformed inputs start after them, and the end.

    Odd counts of cache lines spread the tiles and the positions over the cache's sets.
    """
    sums = side**2 * block * 4 | CACHE_LINE
    inputs = line_bytes(channels * side) * side + chunk * sums
    return sums, chunk * sums, inputs, inputs + line_bytes(channels) * (side**2 * (chunk + 1))
