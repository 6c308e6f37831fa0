"""Winograd's convolutions (Lavin and Gray, CVPR 2016) in whole numbers, so that they equal the direct ones exactly.

A tile's inputs become a few positions, each is multiplied by its own weights, and the sums give 4 x 4 outputs. Each
transform below works along one axis, on anything that adds and multiplies, and is applied along both.

Bytes and 8-bit weights transform into 16 bits. Sums may wrap around in 32 bits, since only the outputs must fit.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

TILE = 4
INVERSE_OF_NINE = pow(9, -1, 2**32)

Transform = Callable[[Sequence[Any]], list[Any]]


class Form(NamedTuple):
    """For 3 x 3 layers of one stride."""

    stride: int
    side: int
    """Of a tile's inputs, and of its positions."""
    inputs: Transform
    kernel: Transform
    outputs: Transform
    gain: int
    """The outputs come out 9 times this too large. It is a power of two, which a float scale undoes exactly."""

    def is_exact(self, filters: np.ndarray) -> bool:
        """Whether the outputs fit in 32 bits, whatever the inputs."""
        weights = filters.reshape(len(filters), -1)
        most = max(np.maximum(weights, 0).sum(1, np.int32).max(), -np.minimum(weights, 0).sum(1, np.int32).min())
        return 255 * self.gain * int(most) < 2**31


def _inputs(d: Sequence[Any]) -> list[Any]:
    a, b, c, e = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], (d[3] - d[1]) * 2
    return [(d[0] - d[2]) * 4 + c, a + b, a - b, c + e, c - e, d[5] - d[3] - e * 2]


def _kernel(g: Sequence[Any]) -> list[Any]:
    ends, weighted = (g[0] + g[2]) * -4, g[0] + g[2] * 4
    return [g[0] * 6, ends - g[1] * 4, ends + g[1] * 4, weighted + g[1] * 2, weighted - g[1] * 2, g[2] * 3]


def _outputs(m: Sequence[Any]) -> list[Any]:
    a, b, c, e = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + e * 2, a + c * 4, b + (e + m[5]) * 8]


def _strided_inputs(row: Sequence[Any]) -> list[Any]:
    """The outer taps meet every second input, as F(4, 2). The middle tap meets the others directly."""
    d = row[::2]
    a, b = d[3] - d[1], d[2] - d[1]
    return [(d[0] - d[2]) * 2 + a, a - d[1] - d[2], a - b - b * 2, a, d[4] - d[2] - a * 2, *row[1::2]]


def _strided_kernel(g: Sequence[Any]) -> list[Any]:
    return [g[0] * 3, (g[0] + g[2]) * -3, g[2] - g[0], g[0] + g[2] * 2, g[2] * 6, *[g[1] * 6] * TILE]


def _strided_outputs(m: Sequence[Any]) -> list[Any]:
    a, b = m[1] + m[2], m[1] - m[2]
    return [m[0] + a + m[3] + m[5], b + m[3] * 2 + m[6], a + m[3] * 4 + m[7], b + m[3] * 8 + m[4] + m[8]]


PLAIN = Form(1, 6, _inputs, _kernel, _outputs, gain=64)
"""F(4 x 4, 3 x 3): 36 multiplications for 144."""
STRIDED = Form(2, 9, _strided_inputs, _strided_kernel, _strided_outputs, gain=4)
"""81 for 144."""
