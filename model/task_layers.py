"""Layers whose kernel depends on the task. Once a task is chosen, each is an ordinary convolution."""

from typing import Any

import torch
from torch import Tensor, nn

from ptrt.model.layers import FOLDED, Condition, Layer
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, Task

# These set how fast the two kinds of slot learn: a first source is near 1, and a difference of two is small.
FIRST_GAIN = 0.3
FURTHER_GAIN = 3.0
TASK_ROWS = ("task_bias", "task_weight")  # how the names end of the parameters that have a row for each task


def slots_of(task: Task) -> list[tuple[bool, str, str]]:
    return [(position > 0, source, task.target) for position, source in enumerate(task.sources)]


SLOTS = sorted({slot for task in ALL_TASKS for slot in slots_of(task)})


def _row(table: Tensor, index: Tensor) -> Tensor:
    """Indexing with a tensor of no axes would make the host wait for a GPU."""
    return table.index_select(0, index.view(1))[0]


class Readout(Layer):
    """A pointwise layer, to whose kernel each task adds its own."""

    def __init__(self, inputs: int, outputs: int, tasks: int) -> None:
        super().__init__(inputs, outputs, tasks, kernel=1, relu=False)
        self.task_weight = nn.Parameter(torch.zeros(tasks, *self.weight.shape))

    def kernel(self, condition: Condition, inputs: int) -> Tensor:
        return self.weight + _row(self.task_weight, condition.task)


class SourceLayer(Layer):
    """Reads the folded slices of any number of sources, with a kernel for each source of each target.

    A further source counts by how it differs from the first. So where it is missing, a copy of the first stands in.
    """

    slots: Tensor

    def __init__(self, inputs: int, outputs: int, tasks: list[Task], **options: Any) -> None:
        super().__init__(inputs, outputs, len(tasks), **options)
        self.slot_weight = nn.Parameter(torch.zeros(len(SLOTS), *self.weight.shape))
        rows = [[SLOTS.index(slot) for slot in slots_of(task)] for task in tasks]
        padded = [row + [0] * (len(CONTRASTS) - len(row)) for row in rows]
        self.register_buffer("slots", torch.tensor(padded), persistent=False)

    def kernel(self, condition: Condition, inputs: int) -> Tensor:
        slots = self.slot_weight.index_select(0, _row(self.slots, condition.task)[: inputs // self.weight.shape[1]])
        further = FURTHER_GAIN * slots[1:]
        kernels = torch.cat([(self.weight + FIRST_GAIN * slots[0] - further.sum(0))[None], further])
        return kernels.unflatten(2, (FOLDED, -1)).permute(1, 2, 0, 3, 4, 5).flatten(1, 3)
