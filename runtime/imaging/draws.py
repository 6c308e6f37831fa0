"""The noise of a random sample. It belongs to the scan, so neither batching nor cropping can change it."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS, Task
from ptrt.runtime.imaging.slices import MAX_SIDE, Slices, Window

REACH_MM = 1.5  # a slice blends the white noise that belongs to each whole millimetre within this
LATENT_LIMIT = 2.0  # a protocol further out is not one that training has seen often


def seed_of(seed: int, task: Task, slices: Slices) -> int:
    """Two contrasts that shared their noise would confirm each other's invented detail, and so would two subjects.

    The brain's size and its share of bright tissue tell subjects apart, and are the same however a scan was stored.
    """
    size, bright = (int(np.count_nonzero(where)) for where in (slices.mask, slices.centres() > 1))
    subject = size // 1000 * 1000 + 1000 * bright // (size + 1)
    return (seed * 2**32 + subject) * len(CONTRASTS) + CONTRASTS.index(task.target)


class Draw(NamedTuple):
    seed: int
    number: int
    among: int = 1
    """How many are drawn together. Their noise is balanced, so that little of it is left in their mean."""
    slice_mm: float = 1.0

    def fill(self, noise: np.ndarray, slices: Slices, window: Window, network: Network) -> None:
        """Write the window's noise into `noise`, which is [n, planes, h, w]."""
        for planes, z in zip(noise, range(window.z.start, window.z.stop), strict=True):
            where = slices.mask[z, window.y, window.x] | (not network.croppable)
            if network.draw_steps:
                self._fill_coherent(planes, z, window)
                planes *= where
                continue
            # Stratifying pays where a pixel follows its own noise. Other models get the plain noise they learnt with.
            values = self._stratified if network.latent_skip and self.among > 1 else self._independent
            planes[:] = 0
            for plane, drawn in zip(planes, values(z, (len(planes), int(np.count_nonzero(where)))), strict=True):
                plane[where] = drawn

    def _fill_coherent(self, planes: np.ndarray, z: int, window: Window) -> None:
        """White noise that changes smoothly from slice to slice, and then the scan's latent.

        Every second draw is the opposite of the one before it.
        """
        (pair, opposite), mm = divmod(self.number, 2), z * self.slice_mm + REACH_MM + 0.5
        sign, (_, height, width), bank = 1 - 2 * opposite, planes.shape, _bank(self.seed)
        knots = np.arange(math.floor(mm - REACH_MM) + 1, math.ceil(mm + REACH_MM))
        weights = np.cos((knots - mm) / REACH_MM * np.pi / 2)
        planes[:-1] = 0
        for knot, weight in zip(knots.tolist(), (sign * weights / np.linalg.norm(weights)).tolist(), strict=True):
            corners = np.random.default_rng([self.seed, pair, knot]).integers(MAX_SIDE, size=(len(planes) - 1, 2))
            for plane, (y, x) in zip(planes, corners + np.array([window.y.start, window.x.start]), strict=False):
                plane += weight * bank[y : y + height, x : x + width]
        latent = np.random.default_rng([self.seed, pair, 0, 1]).standard_normal((2, 2))
        planes[-1] = np.tile(sign * latent.clip(-LATENT_LIMIT, LATENT_LIMIT), (height // 2, width // 2))

    def _independent(self, z: int, shape: tuple[int, int]) -> np.ndarray:
        return np.random.default_rng([self.seed, self.number, z]).standard_normal(shape, np.float32)

    def _stratified(self, z: int, shape: tuple[int, int]) -> np.ndarray:
        """A Latin hypercube: all draws shuffle the strata alike, and each pixel goes round from its own start."""
        rng = np.random.default_rng([self.seed, z])
        strata = np.roll(rng.permutation(_strata(self.among)), self.number)
        return strata.take(rng.integers(self.among, size=shape, dtype=np.uint16))


@lru_cache(2)
def _bank(seed: int) -> np.ndarray:
    """Each plane of noise is a random part of this. Drawing new values would take as long as the network does."""
    return np.random.default_rng(seed).standard_normal((2 * MAX_SIDE, 2 * MAX_SIDE), np.float32)


@cache
def _strata(count: int) -> np.ndarray:
    """The middles of equally likely parts of the normal distribution, scaled to a sample deviation of 1."""
    from statistics import NormalDist

    middles = np.array([NormalDist().inv_cdf((part + 0.5) / count) for part in range(count)])
    return (middles / middles.std(ddof=1)).astype(np.float32)
