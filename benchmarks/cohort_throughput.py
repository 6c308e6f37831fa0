"""Time per scan of a whole cohort against its slowest stage, and memory over the run. Linux only.

python -m ptrt.benchmarks.cohort_throughput SCANS --threads 2
"""

import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ptrt.benchmarks import command
from ptrt.runtime import Synthesizer
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.runtime.cohort import Cohort
from ptrt.runtime.cohort.records import stamp
from ptrt.runtime.cohort.worker import thumbnail
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import write_json
from ptrt.runtime.core.tasks import DEFAULT_TARGET, contrast_named
from ptrt.runtime.formats.names import scan_suffix

STAGES = {
    "reading": ("read", "prepare", "classify"),
    "inference": ("network",),
    "writing": ("restore", "write", "thumbnail", "hash"),
}


def link_cohort(scans: list[Path], folder: Path, source: str, count: int) -> list[Path]:
    """Returns the scan behind each subject."""
    chosen = [scan for _, scan in zip(range(count), cycle(scans))]
    for index, scan in enumerate(chosen):
        subject = folder / f"case{index:04}"
        subject.mkdir(parents=True)
        (subject / f"{subject.name}_{source}{scan_suffix(scan)}").symlink_to(scan.resolve())
    return chosen


def stages_alone(scans: list[Path], scratch: Path, source: str, settings: dict[str, Any]) -> dict[str, float]:
    """Mean seconds of each stage when nothing overlaps it, over the same mix of scans as the cohort."""
    timings = {}
    with Synthesizer(**settings) as synthesizer:
        synthesizer.run(scans[0], source=source)  # loads and proves the graph
        for scan in dict.fromkeys(scans):
            result = synthesizer.run(scan, source=source)
            [written] = result.save(scratch / "alone.nii.gz", overwrite=True)
            with result.timings.of("thumbnail"):
                thumbnail(result)
            with result.timings.of("hash"):
                stamp(scan), stamp(written)
            timings[scan] = result.timings
    return {
        stage: statistics.mean(sum(timings[scan][part] for part in parts) for scan in scans)
        for stage, parts in STAGES.items()
    }


@contextmanager
def watching_memory() -> Iterator[list[float]]:
    """Resident megabytes, every 20 ms."""
    samples: list[float] = []
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.02):
            samples.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        over.set()
        watcher.join()


def nifti_scans(folder: Path, source: str) -> list[Path]:
    scans = [subject.scans[source] for subject in find_subjects(folder) if source in subject.scans]
    scans = [scan for scan in scans if scan_suffix(scan) in (".nii", ".nii.gz")]  # one link stands for one file
    if not scans:
        raise InputError(f"{folder}: holds no NIfTI scan named as {source}; give BraTS or BIDS names")
    return scans


def measure(folder: Path, source: str, count: int, settings: dict[str, Any]) -> dict[str, Any]:
    scans = nifti_scans(folder, source)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        chosen = link_cohort(scans, scratch / "in", source, count)
        with watching_memory() as memory:
            start = time.perf_counter()
            outcome = Cohort(scratch / "in", scratch / "out", source=source, **settings).run()
            seconds = time.perf_counter() - start
        if outcome.failed:
            raise InputError(f"{folder}: a scan failed ({outcome.failed[0].reason}); leave it out")
        stages = stages_alone(chosen, scratch, source, settings)  # second, so that it adds nothing to the memory
    report = outcome.made[0].report
    fifths = [memory[len(memory) * part // 5 : len(memory) * (part + 1) // 5] for part in range(5)]
    return {
        "scans": len(outcome.made),
        "task": f"{source}-{DEFAULT_TARGET[source]}",
        **{key: report[key] for key in ("backend", "precision", "device", "model_hash")},
        "threads": settings["threads"],
        "seconds_per_scan": seconds / count,
        "stage_seconds": stages,
        "ratio_to_slowest_stage": seconds / count / max(stages.values()),
        "peak_mb_by_fifth": [round(max(part)) for part in fifths if part],
    }


def throughput(
    folder: Annotated[Path, Argument(metavar="SCANS", help="Real scans with BraTS or BIDS names.")],
    scans: Annotated[int, Option(min=1, help="The size of the cohort.")] = 100,
    source: Annotated[str, Option("--from")] = "t1",
    threads: Annotated[int, Option(min=1)] = 2,
    model: command.Model = None,
    backend: str = "auto",
    precision: str | None = None,
    json: Path | None = None,
) -> None:
    """Time a cohort against its slowest stage."""
    settings = {"model": model, "backend": backend, "precision": precision, "threads": threads}
    found = measure(folder, contrast_named(source) or source, scans, settings)
    print("{scans} scans, {task}, {backend} {precision} on {device}, {threads} threads".format(**found))
    for stage, seconds in found["stage_seconds"].items():
        print(f"{stage + ' alone':16}{seconds:.3f} s")
    print("per scan        {seconds_per_scan:.3f} s, {ratio_to_slowest_stage:.2f}x the slowest stage".format(**found))
    print(f"peak memory     {', '.join(map(str, found['peak_mb_by_fifth']))} MB, by fifth of the run")
    if json:
        write_json(json, found)


def main(arguments: list[str] | None = None) -> None:
    command.run(throughput, arguments=arguments)


if __name__ == "__main__":
    main()
