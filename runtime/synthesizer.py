"""The front door: a subject's scans in, a synthetic scan out."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptrt.runtime.backends.base import Closed
from ptrt.runtime.backends.sampling import image_and_deviation
from ptrt.runtime.backends.selection import Choice, Selector
from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.bundle.profiles import open_bundle
from ptrt.runtime.core.choices import checked_sampling, has_spread
from ptrt.runtime.core.errors import BundleError, InputError, PtrtError, needing_memory
from ptrt.runtime.core.network import DEVIATION
from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED, Task, contrast_named
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.doubts import doubts_of, draw_notes, notes_of
from ptrt.runtime.formats.nifti_writing import image_like
from ptrt.runtime.formats.sources import Source, check_one_patient, read_source
from ptrt.runtime.formats.volumes import ScanLike, as_path
from ptrt.runtime.imaging.draws import seed_of
from ptrt.runtime.imaging.intensity import OUTPUT_FLOOR
from ptrt.runtime.imaging.slices import Slices
from ptrt.runtime.imaging.uncertainty import least_certain_cube
from ptrt.runtime.job import Job, prepare_job
from ptrt.runtime.synthesis import Synthesis, Timings, made_from

Others = Mapping[str, ScanLike] | Sequence[ScanLike | tuple[str | None, ScanLike]]
Named = tuple[str | None, Source]


class Reading(NamedTuple):
    given: Source
    others: list[Named]
    source: str | None
    target: str | None
    """As the caller said, or as an exam's scans decide."""


def is_folder(scan: ScanLike) -> bool:
    return isinstance(scan, str | PathLike) and os.path.isdir(scan)  # noqa: PTH112 (Path.is_dir raises for a long name)


def _paired(others: Others) -> list[tuple[str | None, ScanLike]]:
    listed = list(others.items()) if isinstance(others, Mapping) else others
    if not isinstance(listed, list | tuple):
        raise InputError("others must be a list of scans, or a dict from contrast to scan")
    if any(isinstance(other, tuple) and len(other) != 2 for other in listed):
        raise InputError("each of others must be a scan, or a pair of a contrast and a scan")
    return [other if isinstance(other, tuple) else (None, other) for other in listed]


def read_sources(scan: ScanLike, mask: ScanLike | None, others: Others) -> tuple[Source, list[Named]]:
    """Read a scan and those that go with it, side by side."""
    if len(pairs := _paired(others)) > len(CONTRASTS) - 2:
        raise InputError(f"a contrast is made from at most {len(CONTRASTS) - 1} others; leave some scans out")
    with ThreadPoolExecutor(len(CONTRASTS)) as pool:
        reading = [(contrast, pool.submit(read_source, other)) for contrast, other in pairs]
        return read_source(scan, mask), [(contrast, future.result()) for contrast, future in reading]


class Synthesizer:
    """Loads a model once and serves any number of scans, from any number of threads. It prints nothing.

    `notify` is told of slow first-use work, such as building a TensorRT engine. `scans` is how many it will be given,
    if that is known: for a few, `auto` takes the CPU if that ends before a GPU would have started.
    """

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        *,
        profile: str | PathLike[str] | None = None,
        backend: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        engines: str | PathLike[str] | None = None,
        notify: Callable[[str], None] = lambda message: None,
        scans: int | None = None,
        gpu: int = 0,
    ) -> None:
        if threads is not None and threads < 1:
            raise InputError("threads must be at least 1")
        self.bundle, self.threads = open_bundle(model, profile), threads or granted_threads()
        self._classifier = Classifier(self.bundle)
        cache = None if engines is None else Path(engines)
        self._selector = Selector(self.bundle, backend, precision, self.threads, cache, notify, scans, gpu)
        self._closed = threading.Event()

    def run(
        self,
        scan: ScanLike,
        *,
        others: Others = (),
        source: str | None = None,
        target: str | None = None,
        mask: ScanLike | None = None,
        sd: bool = False,
        samples: int | None = None,
        seed: int = 0,
    ) -> Synthesis:
        """Synthesise `target` from a file, a DICOM series, an exam's folder or a nibabel image, and from `others`."""
        timings = Timings()
        with timings.of("read"):
            read = self.read(scan, others=others, source=source, target=target, mask=mask)
        job = self.prepare(read.given, others=read.others, source=read.source, timings=timings)
        return self.finish(job, target=read.target, sd=sd, samples=samples, seed=seed)

    def warm(self, tasks: Iterable[Task | str] | None = None) -> None:
        """Load, build and prove now all that these tasks would on their first use. By default, all that it can run."""
        from ptrt.runtime.imaging import registration  # noqa: F401 (SimpleITK takes a while to load)
        from ptrt.runtime.imaging.extractor import networks

        for name, threads in product((path.stem for path in networks.SHIPPED.glob("*.onnx")), {1, self.threads}):
            networks.run(name, networks.probe_input(name), threads)
        known = self.bundle.network.tasks
        for task in ([one for one in known if self._selector.has_graph(one)] or known) if tasks is None else tasks:
            self._selector.choose(Task.from_key(task) if isinstance(task, str) else task)

    def read(
        self,
        scan: ScanLike,
        *,
        others: Others = (),
        source: str | None = None,
        target: str | None = None,
        mask: ScanLike | None = None,
    ) -> Reading:
        """The start of `run`: read the scans, and if `scan` is an exam's folder, choose them first."""
        with needing_memory(str(scan) if isinstance(scan, str | PathLike) else "the image"):
            if is_folder(scan):
                from ptrt.runtime.catalogue.one_exam import open_exam  # a file has no need of the catalogue

                if exam := open_exam(as_path(scan, "the scan"), self.bundle.network, self._recognise):
                    wishes = contrast_named(source), contrast_named(target)
                    ((said, given), *further), target = exam.read(_paired(others), *wishes, mask)
                    return Reading(given, further, said, target)
            return Reading(*read_sources(scan, mask, others), source, target)

    def _recognise(self, given: Source) -> str:
        return self.prepare(given).sources[0]

    def prepare(
        self, given: Source, *, others: Sequence[Named] = (), source: str | None = None, timings: Timings | None = None
    ) -> Job:
        """The first half of `run`, after reading: find the brain, normalise each scan and name its contrast."""
        timings = Timings() if timings is None else timings
        check_one_patient([given, *(other for _, other in others)])
        with needing_memory(given.scan.name):
            return prepare_job([(source, given), *others], self.bundle.network, self._classifier, self.threads, timings)

    def finish(
        self, job: Job, *, target: str | None = None, sd: bool = False, samples: int | None = None, seed: int = 0
    ) -> Synthesis:
        """The second half of `run`: the network, and the way back to the scan's grid."""
        samples, seed = checked_sampling(samples, seed, sd)
        if self._closed.is_set():
            raise PtrtError("this Synthesizer is closed")
        if sd and DEVIATION not in self.bundle.network.outputs:
            remedy = "export it again" if self.bundle.network.latent_skip else "use --samples 8"
            raise BundleError(f"{self.bundle.folder}: gives no deviation of its own for --sd; {remedy}")
        with needing_memory(job.scans[0].given.scan.name):
            return self._make(job, job.task(target, self.bundle.network), sd, samples, seed)

    def _make(self, job: Job, task: Task, sd: bool, samples: int | None, seed: int) -> Synthesis:
        timings, noisy = Timings(job.timings), samples is not None
        with timings.of("prepare"):
            passes = job.passes(task, self.bundle.network)
        own_deviation, with_deviation = DEVIATION in self.bundle.network.outputs, sd or has_spread(samples)
        own_seed = seed_of(seed, task, job.scans[0].slices) if noisy and self.bundle.network.draw_steps else seed
        maps: list[np.ndarray] = []
        choices: list[Choice] = []
        for part, slices in passes:
            choice, made = self._compute(slices, part, samples, own_seed, job.grid.slice_mm, timings)
            with timings.of("network"):
                for whole, piece in zip(maps, made, strict=False):
                    np.copyto(whole, piece, where=slices.mask)
            maps, choices = maps or made, [*choices, choice]
        backend, passed_over, *_ = choices[0]
        (first, *further), graph = job.scans, backend.graph(passes[0].task, noisy)
        with timings.of("restore"):
            like, what = first.given.scan.image, made_from(task.target, job.sources)
            # The header holds 80 bytes.
            guess = ("; enhancement guessed" if samples == 1 else "; enhancement is a guess") * (
                task.target == ENHANCED
            )
            described = made_from(task.target, job.sources, samples) + guess
            image = image_like(like, job.grid.restore(maps[0], OUTPUT_FLOOR), described)
            deviation = image_like(like, job.grid.restore(maps[1], 0), f"SD of {what}") if with_deviation else None
            cube = least_certain_cube(maps[1], first.slices.mask, job.grid.slice_mm) if own_deviation else None
        least_certain = {"error": round(cube.error, 3), "ras_mm": job.grid.in_the_world(cube.centre)} if cube else None
        doubts, overlay = doubts_of(job, task, least_certain), self.bundle.overlay
        unadapted = [str(part) for part, _ in passes if overlay.name and part not in overlay.tasks]
        lacked = [f"the profile has no {name} task, so that ran as the model has it" for name in unadapted]
        notes = [*first.given.notes, *notes_of(job, task), *draw_notes(samples, self.bundle.network), *lacked]
        return Synthesis(
            image=image,
            deviation=deviation,
            input=first.given,
            others=tuple(placed.given for placed in further),
            model_files=self.bundle.files,
            placed_others=job.placed_others,
            source=first.identity.contrast,
            sources=job.sources,
            target=task.target,
            source_basis=first.identity.basis,
            source_probability=round(first.identity.probability, 3),
            backend=backend.name,
            precision=backend.precision,
            graph=graph.name,
            device=backend.device,
            model_hash=self.bundle.hash,
            profile=overlay.name,
            profile_hash=overlay.hash,
            adapted=task in overlay.tasks,
            steps=self.bundle.network.steps,
            samples=samples,
            seed=seed,
            agreement_db=self.bundle.measured(graph)["agreement_db"],
            probe_db=round(backend.prove(passes[0].task, noisy), 1),
            skull_stripped=job.skull_stripped,
            brain_ml=job.brain_ml,
            least_certain=least_certain,
            doubts=tuple(doubts),
            notes=tuple(dict.fromkeys([*doubts, *notes, *passed_over])),
            timings=timings,
        )

    def _compute(
        self, slices: Slices, task: Task, samples: int | None, seed: int, slice_mm: float, timings: Timings
    ) -> tuple[Choice, list[np.ndarray]]:
        while True:
            with timings.of("load"):
                choice = self._selector.choose(task, samples)
            try:
                with timings.of("network"):
                    return choice, image_and_deviation(choice.backend, slices, task, samples, seed, slice_mm)
            except PtrtError as error:
                self._selector.discard(choice.backend)
                if not isinstance(error, Closed):  # after another thread's failure, this one's scan is still sound
                    raise

    def close(self) -> None:
        self._closed.set()
        self._selector.close()

    def __enter__(self) -> "Synthesizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
