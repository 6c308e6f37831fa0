"""A cohort's use of the machine: memory, the model, and failures that are no scan's fault."""

import json
import sys
import weakref

import pytest
from cohorts import TASK, put

from ptrt.runtime import BackendUnavailable, BundleError, OutputError, Synthesizer
from ptrt.runtime.cohort import Cohort
from ptrt.runtime.core.errors import OutOfMemory


@pytest.mark.parametrize("place", ["prepare", "finish"])
@pytest.mark.parametrize("error", [MemoryError, OutOfMemory])
def test_running_out_of_memory_fails_one_case(root, out, monkeypatch, place, error):
    put(root / "b_t1.nii.gz")
    real, errors = getattr(Synthesizer, place), iter([error("no room")])

    def once(*arguments, **options):
        for raised in errors:
            raise raised
        return real(*arguments, **options)

    monkeypatch.setattr(Synthesizer, place, once)
    outcome = Cohort(root, out, **TASK).run()
    assert (len(outcome.made), [record.reason[:17] for record in outcome.failed]) == (1, ["ran out of memory"])


@pytest.mark.parametrize(
    ("place", "raised", "expected"),
    [
        ("ptrt.runtime.backends.selection.Selector.choose", BackendUnavailable("no GPU"), BackendUnavailable),
        ("ptrt.runtime.backends.selection.Selector.choose", BundleError("damaged"), BundleError),
        ("ptrt.runtime.cohort.worker.write_nifti", OSError(28, "No space left on device"), OutputError),
    ],
)
def test_a_failure_of_the_machine_stops_the_run(root, out, monkeypatch, place, raised, expected):
    calls = []

    def broken(*arguments, **options):
        calls.append(1)
        raise raised

    for index in range(30):
        (root / f"b{index}_t1.nii.gz").symlink_to(root / "a_t1.nii.gz")
    monkeypatch.setattr(place, broken)
    with pytest.raises(expected):
        Cohort(root, out, **TASK, threads=2).run()
    assert len(calls) < 10
    assert not [path for path in out.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_the_model_loads_once_and_few_scans_are_held_at_a_time(root, out, monkeypatch):
    for index in range(7):
        (root / f"b{index}_t1.nii.gz").symlink_to(root / "a_t1.nii.gz")
    held, counts, models, prepare = weakref.WeakSet(), [], set(), Synthesizer.prepare

    def counting(self, *arguments, **options):
        job = prepare(self, *arguments, **options)
        held.add(job.grid), counts.append(len(held)), models.add(self)
        return job

    monkeypatch.setattr(Synthesizer, "prepare", counting)
    steps = []
    Cohort(root, out, **TASK, threads=2).run(progress=lambda finished, total, _: steps.append((finished, total)))
    assert 2 <= max(counts) <= 3 and len(models) == 1
    assert steps == [(finished, 8) for finished in range(9)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_throughput_benchmark_runs(root, tmp_path):
    from ptrt.benchmarks.cohort_throughput import main

    with pytest.raises(SystemExit, match="0"):
        main([str(root), "--scans", "3", "--json", str(tmp_path / "found.json")])
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["scans"], list(found["stage_seconds"])) == (3, ["reading", "inference", "writing"])
    assert min(found["peak_mb_by_fifth"]) > 20
