"""A small generated input with PyTorch's answers, with which a back end proves itself on the user's machine."""

from pathlib import Path

import numpy as np

from ptrt.runtime.contrasts import Task
from ptrt.runtime.slices import Draw, Slices

PROBE_DRAW = Draw(seed=0, number=0)


def answer_key(task: Task, noisy: bool) -> str:
    return f"{task.key}{'.noisy' * noisy}"


def read_probe(path: Path, task: Task, noisy: bool) -> tuple[Slices, np.ndarray]:
    with np.load(path, allow_pickle=False) as stored:
        stacks, expected = stored[task.source].astype(np.float32), stored[answer_key(task, noisy)]
    return probe_slices(stacks), expected


def probe_slices(stacks: np.ndarray) -> Slices:
    context, planes = stacks.shape[1], stacks.reshape(-1, *stacks.shape[2:])
    return Slices(planes, planes != 0, stacks[:, context // 2] > 0, context, context, 1)
