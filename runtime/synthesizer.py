"""The front door: a scan in, a synthetic scan out."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from ptrt.runtime.backends import Backend
from ptrt.runtime.brain import find_brain
from ptrt.runtime.bundle import Bundle
from ptrt.runtime.choices import check_sampling
from ptrt.runtime.contrasts import CONTRASTS, Task
from ptrt.runtime.errors import InputError, PtrtError
from ptrt.runtime.identification import Classifier, Identity, identify
from ptrt.runtime.intensity import OUTPUT_FLOOR
from ptrt.runtime.nifti_writing import image_like
from ptrt.runtime.preparation import Prepared
from ptrt.runtime.scans import ScanLike, is_synthetic
from ptrt.runtime.selection import Selector
from ptrt.runtime.slices import Draw, Slices
from ptrt.runtime.sources import Source, read_source
from ptrt.runtime.synthesis import Synthesis, Timings
from ptrt.runtime.threads import granted_threads, in_blocks


@dataclass(frozen=True)
class Job:
    """A scan that has passed every check and is ready for a back end."""

    input: Source
    prepared: Prepared
    task: Task
    identity: Identity
    skull_stripped: bool
    brain_ml: float
    timings: Timings


class Synthesizer:
    """Loads a model once and serves any number of scans, from any number of threads. It prints nothing.

    `notify` is told of slow first-use work, such as building a TensorRT engine.
    """

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        *,
        backend: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        engines: str | PathLike[str] | None = None,
        notify: Callable[[str], None] = lambda message: None,
    ) -> None:
        if threads is not None and threads < 1:
            raise InputError("threads must be at least 1")
        self.bundle, self.threads = Bundle(model), threads or granted_threads()
        self._classifier = Classifier(self.bundle)
        cache = None if engines is None else Path(engines)
        self._selector = Selector(self.bundle, backend, precision, self.threads, cache, notify)
        self._closed = threading.Event()

    def run(
        self,
        scan: ScanLike,
        *,
        source: str | None = None,
        target: str | None = None,
        mask: ScanLike | None = None,
        samples: int | None = None,
        seed: int = 0,
    ) -> Synthesis:
        """Synthesise `target` from a file, a DICOM folder or a nibabel image."""
        timings = Timings()
        with timings.of("read"):
            given = read_source(scan, mask)
        return self.finish(
            self.prepare(given, source=source, target=target, timings=timings), samples=samples, seed=seed
        )

    def prepare(
        self, given: Source, *, source: str | None = None, target: str | None = None, timings: Timings | None = None
    ) -> Job:
        """The first half of `run`, after reading: find the brain, normalise it and settle the task."""
        for contrast in (source, target):
            if contrast not in (None, *CONTRASTS):
                raise InputError(f"there is no contrast {contrast!r}; choose {', '.join(CONTRASTS)}")
        timings, name = Timings() if timings is None else timings, given.scan.name
        with timings.of("prepare"):
            brain = find_brain(given.scan, given.mask, self.threads)
            prepared = Prepared(given.scan, brain, self.bundle.network, threads=self.threads)
        with timings.of("classify"):
            identity = identify(name, self._classifier.probabilities(prepared.slices), source, given.named)
        task = Task(identity.contrast, target or self.bundle.network.default_target(identity.contrast))
        if task.source == task.target:
            raise InputError(f"{name}: is already {task.source.upper()}; choose another contrast with --to")
        if task.source == "t1" and given.series is not None and given.series.contrast_enhanced:
            raise InputError(
                f"{name}: its tags say contrast-enhanced T1, which the model cannot use; give the plain T1"
            )
        brain_ml = np.count_nonzero(brain.mask) * float(brain.spacing.prod()) / 1000
        return Job(given, prepared, task, identity, brain.stripped, round(brain_ml, 1), timings)

    def finish(self, job: Job, *, samples: int | None = None, seed: int = 0) -> Synthesis:
        """The second half of `run`: the network, and the way back to the scan's grid."""
        check_sampling(samples, seed)
        if self._closed.is_set():
            raise PtrtError("this Synthesizer is closed")
        scan, task, timings, noisy = job.input.scan, job.task, Timings(job.timings), samples is not None
        with timings.of("load"):
            backend, passed_over = self._selector.choose(task, noisy)
        with timings.of("network"):
            slices = job.prepared.slices
            mean, spread = (
                _moments(backend, slices, task, samples, seed) if samples else (backend.run(slices, task), None)
            )
        with timings.of("restore"):
            made = f"{task.target.upper()} from {task.source.upper()}"
            image = image_like(scan.image, job.prepared.restore(mean, OUTPUT_FLOOR), made)
            deviation = (
                None if spread is None else image_like(scan.image, job.prepared.restore(spread, 0), f"SD of {made}")
            )
        notes = [
            *scan.notes,
            job.identity.doubt,
            job.skull_stripped and "the scan has a skull, which deepbet stripped",
            is_synthetic(scan.image) and "the input is itself synthetic",
            *passed_over,
        ]
        return Synthesis(
            image=image,
            deviation=deviation,
            input=job.input,
            source=task.source,
            target=task.target,
            source_basis=job.identity.basis,
            source_probability=round(job.identity.probability, 3),
            backend=backend.name,
            precision=backend.precision,
            graph=backend.graph(task, noisy).name,
            device=backend.device,
            model_hash=self.bundle.hash,
            steps=self.bundle.network.steps,
            samples=samples,
            seed=seed,
            agreement_db=self.bundle.measured(backend.graph(task, noisy))["agreement_db"],
            probe_db=round(backend.prove(task, noisy), 1),
            skull_stripped=job.skull_stripped,
            brain_ml=job.brain_ml,
            notes=tuple(note for note in notes if note),
            timings=timings,
        )

    def close(self) -> None:
        self._closed.set()
        self._selector.close()

    def __enter__(self) -> "Synthesizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _moments(backend: Backend, slices: Slices, task: Task, samples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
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
    return mean, np.sqrt(squares, out=squares)
