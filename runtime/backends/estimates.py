"""Guessing how long the CPU would take, from the model and the processor alone, so that the guess repeats."""

from ptrt.runtime.backends.cpu.compiler import host_targets
from ptrt.runtime.backends.cpu.layout import AVX2, AVX512, AVX_VNNI
from ptrt.runtime.bundle.graphs import FUSED, Graph
from ptrt.runtime.bundle.manifest import WEIGHTS, Bundle
from ptrt.runtime.core.errors import BackendUnavailable
from ptrt.runtime.core.tasks import Task

# For an adult brain at 1 mm and the bundled model.
CORE_SECONDS = {AVX512: 0.5, AVX_VNNI: 1.0, AVX2: 1.3}
CORE_SECONDS_WITHOUT_KERNELS = 8.0
SMALL_MODEL_BYTES = 4.5e6
DRAW_SHARE = 0.3
MOST_USEFUL_THREADS = 16


def cpu_seconds(bundle: Bundle, task: Task, samples: int | None, threads: int) -> float:
    """The network time of one scan."""
    try:
        targets = host_targets() if bundle.has(Graph(task, FUSED, samples is not None)) else ()
    except BackendUnavailable:
        targets = ()
    weights = bundle.folder / WEIGHTS
    size = max(1.0, weights.stat().st_size / SMALL_MODEL_BYTES) if weights.exists() else 1.0
    seconds = CORE_SECONDS[targets[0]] if targets else CORE_SECONDS_WITHOUT_KERNELS
    return seconds * size * (1 + DRAW_SHARE * (samples or 0)) / min(threads, MOST_USEFUL_THREADS)
