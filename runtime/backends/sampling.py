"""The image and its deviation: the model's own from one pass, or that of many draws."""

from functools import partial

import numpy as np

from ptrt.runtime.backends.base import Backend
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.core.threads import in_blocks
from ptrt.runtime.imaging.slices import Draw, Slices


def image_and_deviation(
    backend: Backend, slices: Slices, task: Task, samples: int | None, seed: int
) -> list[np.ndarray]:
    """Without samples, a model that has no deviation of its own gives only the image."""
    if samples:
        return _moments(backend, slices, task, samples, seed)
    return list(backend.run_with_deviation(slices, task))


def _moments(backend: Backend, slices: Slices, task: Task, samples: int, seed: int) -> list[np.ndarray]:
    """The mean and standard deviation of the draws, by Welford's method, so that memory does not grow with them."""
    mean, squares = (np.zeros(slices.mask.shape, np.float32) for _ in range(2))

    def add(drawn: np.ndarray, count: int, z: slice) -> None:
        change = drawn[z] - mean[z]
        mean[z] += change / count
        squares[z] += change**2 * ((count - 1) / count / (samples - 1))

    # Stratifying pays where a pixel follows its own noise. Other models get the plain noise that they learnt with.
    stratified_over = samples if backend.network.latent_skip else None
    for index in range(samples):
        drawn = backend.run(slices, task, Draw(seed, index, stratified_over))
        in_blocks(partial(add, drawn, index + 1), len(mean), backend.settings.threads)
    return [mean, np.sqrt(squares, out=squares)]
