"""The Brownian bridge between a target (time 0) and a source (time 1). Li et al., BBDM, CVPR 2023."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

Predictor = Callable[[Tensor, float], Tensor]


def bridge_times(steps: int) -> list[float]:
    """From 1 down to 0, in equal steps."""
    return [1 - step / steps for step in range(steps + 1)]


def diffuse(target: Tensor, source: Tensor, time: Tensor, variance: float, noise: Tensor) -> Tensor:
    """The forward process: x_m = (1 - m) x_0 + m y + sqrt(2 s m (1 - m)) ε."""
    return (1 - time) * target + time * source + (2 * variance * time * (1 - time)).sqrt() * noise


def reverse_step(
    state: Tensor, estimate: Tensor, time: float, next_time: float, variance: float, noise: Tensor | None
) -> Tensor:
    """BBDM's posterior step. The source cancels out of it, which also removes its 0/0 at time 1."""
    kept = next_time / time
    state = kept * state + (1 - kept) * estimate
    return state if noise is None else state + math.sqrt(2 * variance * next_time * (1 - kept)) * noise


def sample(
    predict: Predictor, source: Tensor, times: Sequence[float], variance: float, noise: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Walk from the source to the target, and return each step's estimate of it. The last is the result.

    `noise` has one tensor for each step but the last. Without it, η is 0.
    """
    state, estimates = source, [predict(source, times[0])]
    for step in range(1, len(times) - 1):
        draw = None if noise is None else noise[step - 1]
        state = reverse_step(state, estimates[-1], times[step - 1], times[step], variance, draw)
        estimates.append(predict(state, times[step]))
    return estimates
