"""What the kernels and their caller agree on.

A map is channels last, and level 0 has half the slice's resolution. Every level has the same row pitch, so pixel
i of one level lies over pixel 2i of the level before. A border of one pixel surrounds each map.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ptrt.runtime.core.winograd import MOST_CHANNELS, POSITIONS

FOLDED = 4  # the channels of a float map: a 2 x 2 block of the slice
DEPTH = 4  # the bytes that one lane of a dot product takes
CACHE_LINE = 64
# A tile's room in a thread's scratch. It is fixed to save registers, and padded to spread tiles over the cache's sets.
TILE_BYTES = POSITIONS * MOST_CHANNELS * 2 + CACHE_LINE
MARGINS = (2, 1)  # how far past the brain level 0, and each later level, is computed, in its own pixels


class Target(NamedTuple):
    """An instruction set."""

    name: str
    features: tuple[str, ...]
    lanes: int
    blocks: tuple[int, ...]
    """The counts of output channels that a convolution kernel exists for, largest first."""
    dot: str | None
    tile: int = 6
    """The pixels that a direct convolution works on at once, which its registers limit."""
    chunk: int = 24
    """The tiles that Winograd's convolution takes through each of its stages together."""

    @property
    def term_bytes(self) -> int:
        """The size of a number in a dot product. AVX2's product of bytes saturates, so it multiplies 16-bit ones."""
        return 2 if self.dot == PAIRED_DOT else 1


AVX512 = Target(
    "AVX-512 VNNI", ("avx512vnni", "avx512bw", "avx512vl"), 16, (64, 32, 16), "llvm.x86.avx512.vpdpbusd.512", chunk=12
)
AVX_VNNI = Target("AVX-VNNI", ("avxvnni", "avx2", "fma"), 8, (16,), "llvm.x86.avx512.vpdpbusd.256")
PAIRED_DOT = "llvm.x86.avx2.pmadd.wd"
AVX2 = Target("AVX2", ("avx2", "fma"), 8, (16,), PAIRED_DOT, tile=4)
PORTABLE = Target("portable", (), 8, (16,), None)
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
    WINOGRAD_16 = 116
    WINOGRAD_32 = 132
    WINOGRAD_64 = 164


_ADDRESSES = ("source", "target", "other", "pixels", "weights", "scales", "biases", "starts", "multipliers")
_COUNTS = ("kernel", "level", "side", "source_bytes", "source_step", "target_step", "target_down")
_SHARING = ("after", "halvings", "part")
CALL = np.dtype([*((name, "i8") for name in (*_ADDRESSES, *_COUNTS, *_SHARING)), ("a", "f4"), ("b", "f4")])
"""One call of a kernel. A `step` is the bytes from one pixel to the next, and `target_down` is multiplied by the pitch.

`pixels` points to a level's list: the count of pixels or tiles near the brain as int64, then int32 indices, those
first. A convolution does one `part` of that list, after so many `halvings`. It starts once `after` calls have ended.
"""


def upsampling_rows(filters: np.ndarray) -> list[np.ndarray]:
    """A 2 x 2 transposed convolution as a 1 x 1 one for each row of its blocks, whose outputs are two pixels."""
    return [filters[:, :, row].transpose(2, 0, 1).reshape(-1, filters.shape[1], 1, 1) for row in (0, 1)]
