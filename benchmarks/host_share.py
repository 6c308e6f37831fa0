"""What the host does for one scan, timed with a GPU that does nothing. No GPU can be faster than this.

python -m ptrt.benchmarks.host_share t1.nii.gz --threads 2
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
from typer import Option

from ptrt.benchmarks import command
from ptrt.benchmarks.latency import Inputs, stage_milliseconds
from ptrt.runtime import Synthesizer
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.replay import Bucket, Lane, Launch, ReplayBackend
from ptrt.runtime.backends.selection import Choice, Selector
from ptrt.runtime.core.tasks import Task


class IdleGpu:
    name = "nothing"

    def pinned_floats(self, count: int) -> np.ndarray:
        return np.ones(count, np.float32)

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_: 0


class IdleBackend(ReplayBackend):
    """Stages, clears and pastes as every GPU back end does."""

    name = "idle"

    def _enqueuer(self, lane: Lane, bucket: Bucket) -> Launch:
        return lambda: None

    _launcher = _enqueuer

    def prove(self, task: Task, noisy: bool = False) -> float:
        return 0.0


def measure(inputs: Inputs, model: Path | None, target: str | None, threads: int, rounds: int) -> dict[str, float]:
    gpu: Any = IdleGpu()
    with Synthesizer(model, threads=threads) as synthesizer:
        backend = IdleBackend(synthesizer.bundle, Settings("fp16", threads), gpu)
        with backend, patch.object(Selector, "choose", return_value=Choice(backend, ())):
            return stage_milliseconds(synthesizer, inputs, target, rounds)


def host_share(
    scans: list[Path],
    target: Annotated[str | None, Option("--to")] = None,
    model: command.Model = None,
    threads: Annotated[int, Option(min=1)] = 2,
    rounds: Annotated[int, Option(min=1)] = 15,
) -> None:
    """Time one subject's scans from array to array, without the network."""
    inputs = Inputs.read(scans[0], [(None, scan) for scan in scans[1:]], None)
    for stage, milliseconds in measure(inputs, model, target, threads, rounds).items():
        print(f"{'stage, clear, paste' if stage == 'network' else stage:20}{milliseconds:7.1f} ms")


if __name__ == "__main__":
    command.run(host_share)
