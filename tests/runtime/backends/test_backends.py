"""The contract that every back end keeps. Those that cannot run on this machine are skipped."""

import numpy as np
import pytest
from phantoms import phantom

from ptrt.runtime import BackendUnavailable, PtrtError
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cpu.backend import CpuBackend
from ptrt.runtime.backends.registry import BACKENDS, open_backend
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.checks.verification import verify
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.brain import find_brain
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.grid import Grid
from ptrt.runtime.imaging.slices import Window, joined

pytestmark = pytest.mark.plain_install

TASK = Task(("t1",), "t2")
PATHS = [
    pytest.param((name, precision), id=f"{name}-{precision}", marks=[pytest.mark.gpu] * entry.on_gpu)
    for name, entry in BACKENDS.items()
    for precision in entry.kinds
]


def opened(path, bundle=None, batch=None):
    try:
        return open_backend(path[0], Bundle(bundle), Settings(path[1], threads=2, batch=batch))
    except BackendUnavailable as error:
        pytest.skip(str(error))


def prepared(image, bundle=None):
    scan = read_scan(image)
    return Grid(scan, brain := find_brain(scan), Bundle(bundle).network).slices(brain)


@pytest.fixture(scope="module", params=PATHS)
def backend(request):
    with opened(request.param) as backend:
        yield backend


@pytest.fixture(scope="module")
def reference():
    """Export holds this graph to 70 dB of PyTorch, and it runs where PyTorch is not installed."""
    with opened(("cpu", "fp32")) as backend:
        yield backend


@pytest.fixture(scope="module")
def scans():
    return [prepared(phantom("t1", seed, (132, 156, 22), (1, 1, mm))) for seed, mm in ((0, 5), (1, 2))]


def agreement(expected, found, slices):
    return compare(expected, found, slices.mask).decibels


def test_answers_the_probe_for_every_task(backend):
    for task in (task for task in backend.network.tasks if backend.bundle.has(backend.graph(task))):
        assert backend.prove(task) >= backend.bundle.measured(backend.graph(task))["probe_db"] - 3 or (
            backend.prove(task) >= REQUIRED_DB[backend.precision]
        )


@pytest.mark.parametrize("draw", [None, Draw(3, 1, 8)], ids=["default", "sampled"])
def test_agrees_with_pytorch_on_a_real_scan(backend, real_data, draw):
    slices = prepared(real_data / "val/BraTS2021_00000/BraTS2021_00000_t1.nii.gz").select(slice(20, 120, 10))
    with opened(("torch", "fp32")) as pytorch:
        expected = pytorch.run(slices, TASK, draw)
    assert agreement(expected, backend.run(slices, TASK, draw), slices) >= REQUIRED_DB[backend.precision]


def test_cropping_spoils_no_slice_even_at_the_brain_s_ends(backend, reference, real_data):
    """Cropping to the slice's own tissue would cost 20% here."""
    slices = prepared(real_data / "val/BraTS2021_00000/BraTS2021_00000_t1.nii.gz")
    ends = slices.select(np.r_[:8, -8:0, 70])
    whole = reference.run_unproven(ends, TASK, windows=Window(*map(slice, (0, 0, 0), ends.mask.shape)).split(1))
    errors = (backend.run(ends, TASK) - whole) / whole[ends.mask].max()
    found = np.array([np.sqrt(np.mean(error[brain] ** 2)) for error, brain in zip(errors, ends.mask, strict=True)])
    assert found.max() < 0.02


def test_verify_judges_a_back_end_on_its_own_crops(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    phantom("t1", shape=(132, 156, 18), spacing=(1, 1, 6)).to_filename(tmp_path / "scan.nii")

    monkeypatch.setattr(CpuBackend, "best_batch", 6)
    choices = {"backend": "cpu", "source": "t1", "target": None, "settings": Settings, "notify": print}
    checks = {(check.backend, check.precision): check for check in verify([tmp_path / "scan.nii"], None, **choices)}
    assert checks["cpu", "fp32"].agreement.decibels > 100


def test_batch_size_changes_neither_the_result_nor_the_draw(backend, scans):
    slices = scans[1].select(slice(8, 13))
    together = [Window(slice(0, 5), *map(slice, (0, 0), slices.mask.shape[1:]))]
    with opened((backend.name, backend.precision), batch=5) as other:
        for draw in (None, Draw(7, 0), Draw(7, 2, 5)):
            answers = (other.run_unproven(slices, TASK, draw, windows) for windows in (together, together[0].split(1)))
            assert agreement(*answers, slices) >= 70


def test_several_sources_and_the_deviation_agree_with_the_float_graph(backend, reference):
    task = Task(("t1", "flair", "t1c"), "t2")
    first, *further = (prepared(phantom(source, 2, (132, 156, 18), (1, 1, 6))) for source in task.sources)
    slices = joined(first, further, first.mask).select(slice(7, 10))
    expected, found = reference.run_with_deviation(slices, task), backend.run_with_deviation(slices, task)
    assert np.array_equal(found[0], backend.run(slices, task))
    assert agreement(expected[0], found[0], slices) >= min(40, REQUIRED_DB[backend.precision])
    assert agreement(expected[1], found[1], slices) >= 25


def test_scans_run_back_to_back_leave_nothing_stale(backend, reference, scans):
    first = [backend.run(slices, TASK) for slices in scans]
    kept = [answer.copy() for answer in first]
    other_job = scans[0], Task(("t1",), "flair"), Draw(0, 0)
    other = backend.run(*other_job)
    for slices, answer, copy in reversed(list(zip(scans, first, kept, strict=True))):
        assert np.array_equal(backend.run(slices, TASK), copy)
        assert np.array_equal(answer, copy)
        expected = reference.run_unproven(slices, TASK, windows=backend.windows(slices))  # only precision differs
        assert agreement(expected, answer, slices) >= REQUIRED_DB[backend.precision]
    assert np.array_equal(backend.run(*other_job), other)


def test_a_result_s_memory_is_reused_only_when_every_view_of_it_is_gone(backend, scans):
    view = backend.run(scans[0], TASK)[5:, ::2].T
    kept = view.copy()
    for _ in range(3):
        backend.run(scans[1], TASK)
    assert np.array_equal(view, kept)


def test_reused_memory_is_zero_outside_the_windows(backend, scans):
    slices = scans[0].select(slice(None))
    backend.run(slices, TASK)[:] = 7
    slices.mask[4] = False
    answer = backend.run(slices, TASK)
    for window in backend.windows(slices):
        answer[window] = 0
    assert not answer.any()


def test_a_seed_gives_the_same_draw_everywhere(backend, reference, scans):
    slices = scans[0].select(slice(8, 11))
    drawn = backend.run(slices, TASK, Draw(5, 2))
    same, other = (agreement(reference.run(slices, TASK, Draw(seed, 2)), drawn, slices) for seed in (5, 6))
    assert same > other + 6


def test_draws_that_share_the_encoder_equal_those_made_one_by_one(backend, scans):
    slices, draws = scans[0].select(slice(8, 11)), [Draw(3, number, 3) for number in range(3)]
    together = np.zeros((len(draws), *slices.mask.shape), np.float32)
    backend.run_draws(slices, TASK, draws, lambda window, number, made: np.copyto(together[number][window], made[0]))
    for draw, image in zip(draws, together, strict=True):
        np.testing.assert_array_equal(image[slices.mask], backend.run(slices, TASK, draw)[slices.mask])


def test_a_lone_slice_equals_the_same_slice_among_others(backend, scans):
    if backend.best_batch > 1:
        pytest.skip("a batch shares its crop")
    lone, pair = scans[0].select(slice(9, 10)), scans[0].select(slice(9, 11))
    assert agreement(backend.run(pair, TASK)[:1], backend.run(lone, TASK), lone) > 100


def test_a_result_that_is_not_finite_is_an_error(backend, scans):
    if backend.precision == "int8":
        pytest.skip("integers are always finite")
    slices = scans[0].select(slice(10, 12))
    slices.planes[0, 2, 60:70, 60:70] = np.nan
    with pytest.raises(PtrtError, match="not finite"):
        backend.run(slices, TASK)


@pytest.mark.parametrize("path", [path for path in PATHS if "int8" not in path.id])
def test_runs_the_paper_preset(path, request):
    opened(path).close()
    bundle = request.getfixturevalue("paper_bundle")
    slices = prepared(phantom("t1"), bundle).select(slice(12, 15))
    with opened(path, bundle) as backend, opened(("torch", "fp32"), bundle) as pytorch:
        assert slices.mask.shape[1:] == (192, 192)
        for draw in (None, Draw(1, 0)):
            found = agreement(pytorch.run(slices, TASK, draw), backend.run(slices, TASK, draw), slices)
            assert found >= REQUIRED_DB[path[1]]
