"""The per-scan function: read, prepare, infer and write. A single machine, shards and Dask all run this one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import Nifti1Image
from PIL import Image

from ptrt.runtime.cohort import bids, self_check
from ptrt.runtime.cohort.aligned import aligned_job, real_channel
from ptrt.runtime.cohort.outputs import dicom_folder, real_image
from ptrt.runtime.cohort.planning import Case
from ptrt.runtime.cohort.records import (
    CHECKED,
    DONE,
    FAILED,
    SKIPPED,
    Record,
    Stamp,
    input_files,
    pending_record,
    stamp,
)
from ptrt.runtime.cohort.request import ModelChoice, Request, code_hash
from ptrt.runtime.cohort.store import Occupied, Store, Writer, bytes_writer
from ptrt.runtime.core.errors import BackendUnavailable, BundleError, InputError, OutOfMemory, PtrtError
from ptrt.runtime.core.tasks import Task, display
from ptrt.runtime.formats.nifti_writing import write_nifti
from ptrt.runtime.imaging.pictures import scan_picture
from ptrt.runtime.job import Job
from ptrt.runtime.synthesis import Synthesis, Timings
from ptrt.runtime.synthesizer import Synthesizer

MOST_SCANS_AT_ONCE = 8
_NO_MEMORY = "ran out of memory; run the same command again, with more memory or fewer --threads"


class Worker:
    """One loaded model. Threads that call `process` take turns at it, and read and write while they wait."""

    def __init__(self, model: ModelChoice, notify: Callable[[str], None]) -> None:
        if model.code != code_hash():
            raise BackendUnavailable("a worker has another version of ptrt than the run; install the same on each")
        self._synthesizer = Synthesizer(
            model.folder,
            profile=model.profile,
            backend=model.backend,
            precision=model.precision,
            threads=model.threads,
            engines=model.engines,
            notify=notify,
            scans=model.scans,
        )
        if ((bundle := self._synthesizer.bundle).hash, bundle.overlay.hash) != (model.hash, model.profile_hash):
            self._synthesizer.close()
            changed = bundle.folder if bundle.hash != model.hash else model.profile
            raise BundleError(f"{changed}: is not the model that the run began with; copy it")
        # One each to read, infer and write. More cores need more, to keep a GPU fed.
        self.scans_at_once = min(max(3, self._synthesizer.threads), MOST_SCANS_AT_ONCE)
        self._room = threading.Semaphore(self.scans_at_once)
        self._turn = threading.Lock()  # so that the network's time does not count the wait for it

    def process(self, request: Request, case: Case) -> list[Record]:
        """A record for each target. A bad case gives failed records; a bad machine, disk or bundle raises."""
        with self._room:
            try:
                job, inputs = self._read(request, case)
            except InputError as error:
                return fail(request, case, str(error))
            except (OutOfMemory, MemoryError):
                return fail(request, case, _NO_MEMORY)
            except PtrtError:
                raise
            except Exception as error:  # whatever one odd file sets off must not cost the rest of the cohort
                return fail(request, case, f"{type(error).__name__} while reading it ({error}); check the file")
            records = []
            for target in case.targets:
                try:
                    records.append(self._make(request, case, target, job, inputs))
                except (Occupied, InputError) as error:
                    records += fail(request, replace(case, targets=(target,)), str(error))
                except (OutOfMemory, MemoryError):
                    records += fail(request, replace(case, targets=(target,)), _NO_MEMORY)
            return records

    def close(self) -> None:
        with self._turn:
            self._synthesizer.close()

    def _read(self, request: Request, case: Case) -> tuple[Job, list[Stamp]]:
        if case.problem:
            raise InputError(case.problem)
        timings = Timings()
        with timings.of("read"):
            # Stamped first, so that a file which changes meanwhile is redone next time.
            inputs = [stamp(path) for path in input_files(request, case)]
        if case.channels or case.is_check:
            return aligned_job(self._synthesizer, request.root, case, timings), inputs
        with timings.of("read"):
            given, *further = (scan.read(request.root, mask) for scan, mask in zip(case.scans, case.masks, strict=True))
        others = [(None, source) for source in further]
        return self._synthesizer.prepare(given, others=others, source=request.source, timings=timings), inputs

    def _make(self, request: Request, case: Case, target: str, job: Job, inputs: list[Stamp]) -> Record:
        store, record = Store(request), replace(pending_record(request, case, target), inputs=inputs)
        if case.is_check:
            job, real = self_check.without_target(job, target)
            with self._turn:
                result = self._synthesizer.finish(job, target=target)
            scores, png = self_check.compared(job, result, real)
            record = _done(request, record, result.doubts, result.report() | scores)
            return store.publish(replace(record, status=CHECKED), {}, _as_jpeg(png))
        if case.real(target):
            scan, doubts, report = real_channel(job, target)
            write = partial(_write_image, Timings(), real_image(scan, display(target)))
            picture = _jpeg({f"real {display(target)}": scan.voxels}, scan.affine)
            return store.publish(_done(request, record, doubts, report), {record.output: write}, picture)
        if reason := self._why_skipped(job, target):
            return store.publish(replace(record, status=SKIPPED, reason=reason), {})
        store.check_free(record.output, [record.output])  # before the network's time is spent
        with self._turn:
            result = self._synthesizer.finish(
                job, target=target, sd=request.sd, samples=request.samples, seed=request.seed
            )
        with result.timings.of("thumbnail"):
            picture = thumbnail(result)
        files = _files(case, result)
        if request.dicom:
            files[dicom_folder(record.output)] = lambda folder: result.save(folder / "synthetic")
        return store.publish(_done(request, record, result.doubts, result.report()), files, picture)

    def _why_skipped(self, job: Job, target: str) -> str | None:
        """Only the image told this scan's contrast, so the plan could not know."""
        seen = f"the image is {display(job.sources[0])}"
        if target in job.sources:
            return seen
        task = Task.of(job.sources, target)
        return None if task in self._synthesizer.bundle.network.tasks else f"{seen}, and the model has no {task} task"


def _done(request: Request, record: Record, doubts: Sequence[str], report: dict[str, Any]) -> Record:
    doubted, notes = ([request.shorten(text) for text in texts] for texts in (doubts, report["notes"]))
    return replace(record, status=DONE, doubts=doubted, report=report | {"doubts": doubted, "notes": notes})


def fail(request: Request, case: Case, reason: str) -> list[Record]:
    reason = request.shorten(reason).removeprefix(f"{case.scan.path.as_posix()}: ")
    records = (pending_record(request, case, target) for target in case.targets)
    return [Store(request).publish(replace(record, status=FAILED, reason=reason), {}) for record in records]


def thumbnail(result: Synthesis) -> bytes:
    scan = result.input.scan
    volumes = {f"real {display(result.source)}": scan.voxels}
    volumes[f"synth. {display(result.target)}"] = np.asarray(result.image.dataobj)
    return _jpeg(volumes, scan.affine)


def _jpeg(volumes: dict[str, np.ndarray], affine: np.ndarray) -> bytes:
    return _as_jpeg(scan_picture(volumes, affine, zoom=0.75))


def _as_jpeg(png: bytes) -> bytes:
    """A third of the size, since one page holds a whole cohort's."""
    encoded = BytesIO()
    Image.open(BytesIO(png)).save(encoded, "JPEG", quality=80)
    return encoded.getvalue()


def _files(case: Case, result: Synthesis) -> dict[str, Writer]:
    files: dict[str, Writer] = {}
    for name, image in zip(case.names[result.target], (result.image, result.deviation), strict=True):
        if image is not None:
            if case.is_bids:
                sidecar = bids.sidecar([scan.path for scan in case.scans], result, deviation=image is result.deviation)
                files[bids.sidecar_name(name)] = bytes_writer(sidecar)
            files[name] = partial(_write_image, result.timings, image)
    return files


def _write_image(timings: Timings, image: Nifti1Image, path: Path) -> None:
    with timings.of("write"):
        write_nifti(image, path, compress=True)
