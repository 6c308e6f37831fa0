"""`ptrt bench`: the same weights, steps and scan through ptrt and each peer, interleaved, after warm-up."""

import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptrt.benchmarks import peers, worker
from ptrt.benchmarks.contenders import CROPPED, OURS, REFERENCE, SAME_CROP, Workload, contenders
from ptrt.benchmarks.demo import demo_brain
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import InputError, PtrtError
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.formats.sources import Source
from ptrt.runtime.imaging.geometry import axial_spacing, axial_view
from ptrt.runtime.imaging.grid import WHOLE_SLICE_SIDE
from ptrt.runtime.imaging.slices import Slices, joined, with_context
from ptrt.runtime.job import Job
from ptrt.runtime.synthesizer import Named, Synthesizer, read_sources

GPU_REPEATS = 10
SETTLING_SECONDS = 0.05  # idle worker threads spin for a while before they sleep


class Inputs(NamedTuple):
    given: Source
    others: list[Named]
    source: str | None

    @classmethod
    def read(cls, scan: Path | None, others: Sequence[tuple[str | None, Path]], source: str | None) -> "Inputs":
        if others and not scan:
            raise InputError("--with needs SCAN, the first of the subject's scans")
        return cls(*read_sources(scan or demo_brain(), None, others), source if scan else "t1")

    def prepare(self, synthesizer: Synthesizer) -> Job:
        return synthesizer.prepare(self.given, others=self.others, source=self.source)


def paper_slices(inputs: Inputs, model: Path | None, target: str | None, threads: int) -> tuple[Task, Slices]:
    """Every slice of the scans, empty ones too, at 192 x 192 or as much more as the brain needs."""
    with Synthesizer(model, threads=threads) as synthesizer:
        job, network = inputs.prepare(synthesizer), synthesizer.bundle.network
        task = job.task(target, network)
        synthesizer.bundle.measured(Graph(task, FP32))  # refuses a task that the bundle lacks
    (task, slices), scan, slice_mm = job.passes(task, network)[0], inputs.given.scan, job.grid.slice_mm
    depth = round(len(axial_view(scan.voxels, scan.affine)) * axial_spacing(scan.affine)[0] / slice_mm)
    spare = np.subtract((depth, WHOLE_SLICE_SIDE, WHOLE_SLICE_SIDE), slices.mask.shape).clip(min=0)
    steps = (1, network.stride, network.stride)  # a shift by less than the stride would change the crops
    before = spare // 2 // steps * steps
    volumes = np.pad(slices.stacks[:, :, slices.context // 2].swapaxes(0, 1), [(0, 0), *np.c_[before, spare - before]])
    first, *further = (with_context(v, volumes[0] > 0, slices.context, network.context_mm / slice_mm) for v in volumes)
    return task, joined(first, further, first.mask)


def array_to_array(
    inputs: Inputs, model: Path | None, target: str, *, threads: int, on_gpu: bool, engines: Path | None, rounds: int
) -> dict[str, float]:
    """The default path's median milliseconds in each stage, from scans in memory to the result in memory."""
    with Synthesizer(model, backend="auto" if on_gpu else "cpu", threads=threads, engines=engines) as synthesizer:
        return stage_milliseconds(synthesizer, inputs, target, rounds)


def stage_milliseconds(synthesizer: Synthesizer, inputs: Inputs, target: str | None, rounds: int) -> dict[str, float]:
    runs = [synthesizer.finish(inputs.prepare(synthesizer), target=target).timings for _ in range(1 + rounds)]
    stages = {stage: [run[stage] for run in runs[1:]] for stage in ("prepare", "classify", "network", "restore")}
    stages["total"] = [sum(times) for times in zip(*stages.values(), strict=True)]
    return {stage: round(1000 * float(np.median(times)), 1) for stage, times in stages.items()}


class _Race:
    """Starts contenders, times them in turn, and records why any could not run."""

    def __init__(self, work: Workload, stack: ExitStack, say: Callable[[str], None]) -> None:
        self._work, self._stack, self._say = work, stack, say
        self._processes: dict[str, ProcessPoolExecutor] = {}
        self.rows: dict[str, dict[str, Any]] = {}
        self.skipped: dict[str, str] = {}

    def ask(self, name: str, *request: Any) -> Any:
        return self._processes[name].submit(worker.ask, *request).result()

    def enter(self, name: str) -> None:
        self._say(f"warming up {name}")
        process = self._stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        try:
            process.submit(worker.start, name, self._work).result()
        except Exception as error:
            if name in (OURS, REFERENCE) or (name.startswith(OURS) and not isinstance(error, PtrtError)):
                raise
            self.skipped[name] = " ".join(str(error).split())[:300]
            process.shutdown()
        else:
            self._processes[name] = process
            self.rows[name] = {"name": name, "gpu_memory_mb": self.ask(name, "gpu_megabytes")}

    def time(self, names: list[str], rounds: int) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(rounds):
            for name in names:
                time.sleep(SETTLING_SECONDS)
                times[name] += self.ask(name, "time_volume", GPU_REPEATS if self._work.on_gpu else 1)
        return times


def benchmark(
    model: Path | None,
    task: Task,
    slices: Slices,
    *,
    threads: int,
    on_gpu: bool,
    rounds: int,
    only: list[str],
    engines: Path | None,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """`only` limits the rows; `ptrt` and `torch-eager` always run."""
    bundle = Bundle(model)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work = Workload(model, task, slices, threads, on_gpu, folder, engines)
        known = contenders(work)
        if unknown := set(only) - set(known):
            raise InputError(f"there is no row {min(unknown)}; choose from {', '.join(known)}")
        names = [name for name in known if not only or name in (OURS, REFERENCE, *only)]
        with open_backend("torch", bundle, Settings("fp32", threads)) as reference:
            expected = reference.run_unproven(slices, task, windows=peers.whole_slices(slices, 1))
        if any(name.startswith(("onnx", "openvino")) for name in names):
            peers.write_stock_graphs(bundle, task, slices, folder, on_gpu=on_gpu)

        race = _Race(work, stack, say)
        for name in names:
            race.enter(name)
        first_look = race.time([name for name in race.rows if not name.startswith(OURS)], 1)
        # A compiled CPU model would recompile for each of the crop's many shapes.
        croppable = [name for name in first_look if bundle.network.croppable and (on_gpu or "compile" not in name)]
        for name in sorted(croppable, key=lambda name: np.median(first_look[name]))[: 1 if on_gpu else 2]:
            race.enter(name + CROPPED)

        say(f"timing {rounds} rounds")
        for name, times in race.time(list(race.rows), rounds).items():
            race.rows[name] |= {
                **median_and_tail(times),
                "agreement_db": round(compare(expected, race.ask(name, "result"), slices.mask).decibels, 1),
                **race.ask(name, "facts"),
            }
    rows = list(race.rows.values())
    return {
        "task": task.key,
        "slices": list(slices.mask.shape),
        "steps": bundle.network.steps,
        "model_hash": bundle.hash,
        "threads": threads,
        "rounds": rounds,
        "rows": rows,
        "skipped": race.skipped,
        "speedups": speedups(rows),
    }


def median_and_tail(seconds: Sequence[float]) -> dict[str, float]:
    median, tail = (1000 * np.percentile(seconds, [50, 95])).round(2).tolist()
    return {"median_ms": median, "p95_ms": tail}


def speedups(rows: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    times = {row["name"]: row["median_ms"] for row in rows}
    others = [name for name in times if not name.startswith(OURS)]
    groups = {
        "eager": [REFERENCE],
        "fastest_peer": [name for name in others if not name.endswith(CROPPED)],
        "fastest_cropped_peer": [name for name in others if name.endswith(CROPPED)],
    }
    best = {label: min(names, key=times.__getitem__) for label, names in groups.items() if names}
    found = {label: {"name": name, "ratio": round(times[name] / times[OURS], 2)} for label, name in best.items()}
    if SAME_CROP in times and (peer := best.get("fastest_cropped_peer")):
        found["same_pixels"] = {"name": peer, "ratio": round(times[peer] / times[SAME_CROP], 2)}
    return found
