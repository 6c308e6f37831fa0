"""Neighbourhood filters as sums and maxima of shifted views, which take a fraction of SciPy's time."""

import numpy as np

WINDOW = 7
REACH = WINDOW // 2
_C1, _C2 = 0.01**2, 0.03**2


def ssim_map(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """SSIM of each whole window of two images that span 0 to 1, so REACH smaller on every side.

    Wang et al. 2004, with scikit-image's defaults: a uniform window and sample covariance.
    """
    shape, count = a.shape, WINDOW**a.ndim
    # Flat arrays keep every addition contiguous. The sums that wrap around a row's end are cut off below.
    a, b = (np.ascontiguousarray(image, np.float32) for image in (a, b))
    strides = [stride // a.itemsize for stride in a.strides]
    a, b = a.ravel(), b.ravel()
    sum_a, sum_b, squares, product = (_window_sums(values, strides) for values in (a, b, a * a + b * b, a * b))
    cross, own = sum_a * sum_b / count, (sum_a * sum_a + sum_b * sum_b) / count
    c1, c2 = _C1 * count, _C2 * (count - 1)
    ssim = np.empty((shape[0] - 2 * REACH, *shape[1:]), np.float32)
    above, below = (2 * cross + c1) * (2 * (product - cross) + c2), (own + c1) * (squares - own + c2)
    np.divide(above, below, out=ssim.ravel()[: above.size])
    return ssim[tuple(slice(side - 2 * REACH) for side in shape)]


def _window_sums(values: np.ndarray, strides: list[int]) -> np.ndarray:
    for step in strides:
        threes = values[: -2 * step] + values[step:-step]
        threes += values[2 * step :]
        sevens = threes[: -4 * step] + threes[3 * step : -step]
        sevens += values[6 * step :]
        values = sevens
    return values


def dilated(values: np.ndarray, steps: int = 1) -> np.ndarray:
    """The largest value within `steps` moves between voxels that share a face. Of a mask, its dilation."""
    for _ in range(steps):
        before, values = values, values.copy(order="K")
        for axis in range(values.ndim):
            low, high = ((slice(None),) * axis + (part,) for part in (slice(None, -1), slice(1, None)))
            np.maximum(values[low], before[high], out=values[low])
            np.maximum(values[high], before[low], out=values[high])
    return values


def eroded(mask: np.ndarray, steps: int = 1) -> np.ndarray:
    """Whatever lies beyond the array counts as outside the mask, but a single slice is eroded within its plane."""
    rims = [int(side > 1) for side in mask.shape]
    inside = tuple(slice(rim, rim + side) for rim, side in zip(rims, mask.shape, strict=True))
    return ~dilated(~np.pad(mask, [(rim, rim) for rim in rims]), steps)[inside]
