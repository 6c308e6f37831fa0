"""The image and its deviation: from one pass, from one draw, or from many."""

from collections.abc import Sequence

import numpy as np

from ptrt.runtime.backends.base import Backend
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window

# Of the expected error's variance. Draws of a second bridge leave this out, as a scan with all of it would look noisy.
UNDRAWN_SHARE = 0.75


def image_and_deviation(
    backend: Backend, slices: Slices, task: Task, samples: int | None, seed: int, slice_mm: float = 1.0
) -> list[np.ndarray]:
    """With no more than one draw, the deviation is the model's own, and a model that has none gives only the image."""
    draws = [Draw(seed, number, samples or 0, slice_mm) for number in range(samples or 0)]
    if len(draws) > 1:
        return _moments(backend, slices, task, draws)
    return list(backend.run_with_deviation(slices, task, *draws))


def _moments(backend: Backend, slices: Slices, task: Task, draws: list[Draw]) -> list[np.ndarray]:
    """The mean and standard deviation, by Welford's method, so that memory does not grow with the draws."""
    mean, squares = (np.zeros(slices.mask.shape, np.float32) for _ in range(2))

    def add(window: Window, earlier: int, outputs: Sequence[np.ndarray]) -> None:
        change = outputs[0] - mean[window]
        mean[window] += change / (earlier + 1)
        if earlier:
            squares[window] += change**2 * (earlier / (earlier + 1) / (len(draws) - 1))
        elif backend.network.draw_steps:
            squares[window] = UNDRAWN_SHARE * outputs[1] ** 2

    backend.run_draws(slices, task, draws, add)
    return [mean, np.sqrt(squares, out=squares)]
