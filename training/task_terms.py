"""Letting related tasks learn from one another's slices."""

import torch
from torch import Tensor

from ptrt.runtime.core.tasks import Task

# Over the rate of the other parameters that Adam steps.
BIAS_GAIN = 7.0
KERNEL_GAIN = 2.5


class TaskTerms:
    """Steps each task's row as a sum of terms: its own, its target's, and one for each source in its place.

    A step draws few of the tasks, so rows that learnt alone would learn slowly. The model keeps only the sums.
    """

    def __init__(self, rows: list[Tensor], tasks: list[Task], boost: float = 1.0) -> None:
        def terms(task: Task) -> list[str]:
            first, *further = task.sources
            return [task.key, f"to {task.target}", f"from {first}", *(f"with {s} to {task.target}" for s in further)]

        self.rows, names = rows, sorted({term for task in tasks for term in terms(task)})
        self._members = rows[0].new_tensor([[name in terms(task) for name in names] for task in tasks])
        self._gains = [max(1.0, boost * (BIAS_GAIN if row.ndim == 2 else KERNEL_GAIN)) for row in rows]
        self._sizes = [row[0].numel() for row in rows]
        self.change = rows[0].new_zeros(len(names), sum(self._sizes))
        """What the optimiser steps. It is zero between steps."""

    def gradient(self, gradient_of: dict[Tensor, Tensor]) -> Tensor:
        return self._members.T @ torch.cat([gradient_of[row].flatten(1) for row in self.rows], dim=1)

    def apply(self) -> None:
        changes = (self._members @ self.change).split(self._sizes, dim=1)
        for row, change, gain in zip(self.rows, changes, self._gains, strict=True):
            row.add_(change.reshape(row.shape), alpha=gain)
        self.change.zero_()
