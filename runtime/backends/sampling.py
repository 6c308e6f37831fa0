"""The image and its deviation: the model's own from one pass, or that of many draws."""

import numpy as np

from ptrt.runtime.backends.base import Backend
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.slices import Draw, Slices, Window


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

    def add(window: Window, earlier: int, drawn: np.ndarray) -> None:
        change = drawn - mean[window]
        mean[window] += change / (earlier + 1)
        squares[window] += change**2 * (earlier / (earlier + 1) / (samples - 1))

    # Stratifying pays where a pixel follows its own noise. Other models get the plain noise that they learnt with.
    stratified_over = samples if backend.network.latent_skip else None
    backend.run_draws(slices, task, [Draw(seed, index, stratified_over) for index in range(samples)], add)
    return [mean, np.sqrt(squares, out=squares)]
