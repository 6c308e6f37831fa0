"""`ptrt verify`: each back end's latency and accuracy against PyTorch, on scans or on the bundle's probe."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.backends.registry import BACKENDS, open_backend
from ptrt.runtime.bundle.agreement import REQUIRED_DB, Agreement, compare
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.probe import read_probe
from ptrt.runtime.bundle.profiles import open_bundle
from ptrt.runtime.core.errors import AccuracyError, BackendUnavailable
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.imaging.slices import Slices
from ptrt.runtime.synthesizer import Synthesizer

REPEATS = 3
ENOUGH_SECONDS = 2.0


class Case(NamedTuple):
    name: str
    task: Task
    slices: Slices
    expected: np.ndarray | None


@dataclass(frozen=True)
class Check:
    case: str
    task: Task
    backend: str
    precision: str
    milliseconds: float
    """Network time."""
    agreement: Agreement
    failure: str | None


def verify(
    scans: list[Path],
    model: Path | None,
    *,
    profile: Path | None = None,
    backend: str | None,
    source: str | None,
    target: str | None,
    settings: Callable[[str], Settings],
    notify: Callable[[str], None],
) -> Iterator[Check]:
    """`settings` gives a back end's settings for a precision. A back end named but unusable is refused."""
    bundle = open_bundle(model, profile)
    with ExitStack() as stack:
        backends = [stack.enter_context(opened) for opened in _open_all(bundle, backend, settings, notify)]
        cases = _scan_cases(scans, model, source, target, settings("fp32").threads)
        reference = None
        if scans and find_spec("torch"):
            reference = stack.enter_context(open_backend("torch", bundle, settings("fp32")))
        elif scans:
            notify("PyTorch is not installed, so latency is from your scans and accuracy from the bundle's probe")
        for case in cases if scans else (_probe_case(bundle, task) for task in bundle.network.tasks):
            if reference:
                yield (timed := _check(reference, case))[0]
                case = case._replace(expected=timed[1])
            for candidate in backends:
                if bundle.has(candidate.graph(case.task)) and not (reference and candidate.name == reference.name):
                    yield _check(candidate, _cropped_alike(case, reference, candidate) if reference else case)[0]


def _cropped_alike(case: Case, reference: Backend, candidate: Backend) -> Case:
    """GPUs crop whole batches, and the crop alone moves the answer by more than FP16 does."""
    windows = candidate.windows(case.slices)
    if windows == reference.windows(case.slices):
        return case
    return case._replace(expected=reference.run_unproven(case.slices, case.task, windows=windows))


def _open_all(
    bundle: Bundle, only: str | None, settings: Callable[[str], Settings], notify: Callable[[str], None]
) -> Iterator[Backend]:
    for name in [only] if only else reversed(BACKENDS):
        try:
            yield from (open_backend(name, bundle, settings(precision)) for precision in BACKENDS[name].kinds)
        except BackendUnavailable as error:
            if only:
                raise
            notify(f"{name} is not available: {error}")


def _scan_cases(
    scans: list[Path], model: Path | None, source: str | None, target: str | None, threads: int
) -> Iterator[Case]:
    with Synthesizer(model, threads=threads) as synthesizer:
        for scan in scans:
            job = synthesizer.prepare(read_source(scan), source=source)
            yield Case(scan.name, job.task(target, synthesizer.bundle.network), job.scans[0].slices, None)


def _probe_case(bundle: Bundle, task: Task) -> Case:
    return Case("probe", task, *read_probe(bundle, task, noisy=False)[:2])


def _check(backend: Backend, case: Case) -> tuple[Check, np.ndarray]:
    failure = None
    try:
        backend.prove(case.task)
    except AccuracyError as error:
        failure = str(error)
    seconds: list[float] = []
    while len(seconds) < REPEATS and (sum(seconds) < ENOUGH_SECONDS or (len(seconds) < 2 and backend.device != "CPU")):
        start = time.perf_counter()
        answer = backend.run_unproven(case.slices, case.task)
        seconds.append(time.perf_counter() - start)

    if case.expected is None and backend.name != "torch":
        agreement = _check(backend, _probe_case(backend.bundle, case.task))[0].agreement
    else:
        agreement = compare(answer if case.expected is None else case.expected, answer, case.slices.mask)
        if case.name != "probe" and agreement.decibels < REQUIRED_DB[backend.precision]:
            failure = f"below the {REQUIRED_DB[backend.precision]:.0f} dB that {backend.precision} must reach"
    milliseconds = 1000 * statistics.median_low(seconds)
    return Check(case.name, case.task, backend.name, backend.precision, milliseconds, agreement, failure), answer
