"""F(2 x 2, 3 x 3) of Lavin and Gray, CVPR 2016, in 8 bits: what calibration and the CPU's kernels agree on.

A tile of 4 x 4 inputs becomes 16 positions, each is multiplied by its own weights, and the sums give 2 x 2 outputs.
That takes 16 multiplications for 36.
"""

import numpy as np

POSITIONS = 16
INPUT = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
KERNEL = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
OUTPUT = ((1, 1, 1, 0), (0, 1, -1, -1))

UNIT = 2**14
"""A position is stored as the byte round(value × multiplier / UNIT) + its zero."""
ZEROS = tuple(0 if position == 5 else 128 for position in range(POSITIONS))  # that one only adds, so it has no sign
CHANNEL_MULTIPLE, MOST_CHANNELS = 32, 512


def suits(inputs: int, outputs: int) -> bool:
    return not (inputs % CHANNEL_MULTIPLE or outputs % 16) and inputs <= MOST_CHANNELS


def in_two_axes(transform: tuple[tuple[float, ...], ...]) -> np.ndarray:
    """The matrix that applies a transform to the rows and the columns of a flattened tile."""
    return np.kron(transform, transform).astype(np.float32)
