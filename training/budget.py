"""How far along a run is, and the learning rate that follows from it."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ptrt.runtime.core.errors import AccuracyError
from ptrt.training.optimiser import Optimiser, Replayed

WARM_UP_STEPS = 20
PLATEAU_PATIENCE = 3
PLATEAU_FACTOR = 0.5
MAX_SKIPPED_SHARE = 0.1
GPU_STEPS_PER_LOOK = 10  # reading the loss waits for the GPU


@dataclass
class Budget:
    """A run ends at its step limit or its time limit, whichever comes first."""

    step_limit: int
    second_limit: float | None = None
    steps: int = 0
    seconds: float = 0.0
    plateau_rate: float = 1.0
    best_ssim: float = 0.0
    stale_validations: int = 0

    @classmethod
    def of_minutes(cls, minutes: float) -> "Budget":
        return cls(sys.maxsize, 60 * minutes)

    def __str__(self) -> str:
        return f"{self.second_limit / 60:g} minutes" if self.second_limit else f"{self.step_limit} steps"

    @property
    def spent(self) -> float:
        return min(1.0, max(self.steps / self.step_limit, self.seconds / self.second_limit if self.second_limit else 0))

    def rate_share(self, optimiser: str) -> float:
        if optimiser == "adam":
            return self.plateau_rate
        return min(1.0, (self.steps + 1) / WARM_UP_STEPS) * min(1.0, (1 - self.spent) / 0.8)

    def note_validation(self, ssim: float) -> None:
        self.stale_validations = 0 if ssim > self.best_ssim else self.stale_validations + 1
        self.best_ssim = max(ssim, self.best_ssim)
        if self.stale_validations > PLATEAU_PATIENCE:
            self.plateau_rate, self.stale_validations = self.plateau_rate * PLATEAU_FACTOR, 0


def spend(budget: Budget, optimiser: Optimiser, step: Callable[[], Tensor]) -> Iterator[float]:
    """Take steps until the budget is spent, yielding the loss every so often."""
    replayed = Replayed(step, optimiser.device)
    burst = GPU_STEPS_PER_LOOK if optimiser.device.type == "cuda" else 1
    clock = None
    while budget.spent < 1:
        for _ in range(min(burst, budget.step_limit - budget.steps)):
            optimiser.set_rate(budget.rate_share(optimiser.recipe.optimiser))
            loss = replayed()
            budget.steps += 1
        value, now = float(loss), time.monotonic()
        budget.seconds += now - (clock or now)  # the first steps are spent choosing kernels
        clock = now
        if optimiser.skipped > max(10, MAX_SKIPPED_SHARE * budget.steps):
            raise AccuracyError(f"training diverged: {optimiser.skipped:.0f} of {budget.steps} steps were not finite")
        yield value
