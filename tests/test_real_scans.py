"""The bundled model on real scans, which PTRT_TEST_DATA and PTRT_TEST_FORMATS name."""

import re
from contextlib import closing
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from ptrt.runtime import InputError
from ptrt.runtime.backends.selection import Selector
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, Task, without_agent
from ptrt.runtime.doubts import doubts_of
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.brain import brain_within, find_brain
from ptrt.runtime.imaging.exam import Exam
from ptrt.runtime.imaging.slices import joined

CARD = Path(__file__).parents[1] / "docs/model-card.md"


def path_of(folder, contrast):
    return folder / f"{folder.name}_{contrast}.nii.gz"


def nameless(path):
    image = nib.load(path)
    return nib.Nifti1Image(np.asarray(image.dataobj), image.affine)


def fitted_psnr(made, real):
    brain = real > 0
    return compare(real, made * (made * real)[brain].sum() / (made**2)[brain].sum(), brain).decibels


@pytest.fixture(scope="module")
def subject(real_data):
    return real_data / "val/BraTS2021_00000"


def card_ssim():
    """The first figure of each task's first row in the model card."""
    rows = re.findall(r"^\| ([\w+]+)→(\w+) \| ([\d.]+)", CARD.read_text(), re.MULTILINE)
    return {
        Task.of(sources.lower().split("+"), target.lower()): float(ssim) for sources, target, ssim in reversed(rows)
    }


def test_the_tasks_score_within_half_a_point_of_the_card(real_data):
    """On the middle slice alone, which is all that this score looks at."""
    pytest.importorskip("surface_distance")
    from ptrt.evaluation.metrics import mid_slice_scores

    def volume(plane):
        return np.pad(plane.T[..., None], [(0, 0), (0, 0), (3, 3)])

    def middle_slices(subject):
        scans = {contrast: read_scan(subject.scans[contrast]) for contrast in CONTRASTS}
        exam = Exam(scans["t1"], bundle.network)
        at, grid = np.array([155 // 2 - exam.brain.box[0].start]), exam.grid
        brains = {contrast: brain_within(scan, exam.brain) for contrast, scan in scans.items()}
        return {name: (grid.slices(b).select(at), grid.on_canvas(b.values())[at[0]]) for name, b in brains.items()}

    # The card registers some sources onto a T1c that comes first, which a lone slice cannot repeat.
    tasks = [task for task in ALL_TASKS if len(task.sources) == 1 or "t1" in task.sources or "t1c" not in task.sources]
    bundle, scores = Bundle(), {task: [] for task in tasks}
    middles = list(map(middle_slices, find_subjects(real_data / "val")))
    with closing(Selector(bundle, "cpu", None, 1, None, print)) as selector:
        for task, middle in product(tasks, middles):
            first, *further = (middle[source][0] for source in task.sources)
            made = selector.choose(task).backend.run(joined(first, further, first.mask), task)
            pair = made[0].clip(min=1e-3) * first.mask[0], middle[task.target][1]
            scores[task].append(mid_slice_scores(*map(volume, pair))["mid_ssim"])
    card = card_ssim()
    assert {task: np.mean(scores[task]) for task in tasks} == pytest.approx({t: card[t] for t in tasks}, abs=0.5)


def test_lesions_are_kept_and_a_healthy_brain_gains_none(synthesizer, real_data):
    pytest.importorskip("surface_distance")
    from ptrt.benchmarks.quality import subject_scores

    (patient,) = find_subjects(real_data / "external")
    for task, least in ((Task(("t1", "flair"), "t2"), 16), (Task(("t2", "t1"), "flair"), 14)):
        assert subject_scores(synthesizer, patient, task)["lesions_kept"] >= least
    healthy = next(subject for subject in find_subjects(real_data / "heads") if subject.name.startswith("IXI162"))
    assert subject_scores(synthesizer, healthy, Task(("t1",), "flair"))["bright_ml"] <= 1


def test_contrasts_are_read_from_the_image_and_other_sequences_are_refused(synthesizer, real_data):
    parts = ("val", "external", "head", "heads")
    subjects = [subject for part in parts for subject in find_subjects(real_data / part)]
    scans = [
        (contrast, subject.scans[contrast])
        for subject in subjects
        for contrast in CONTRASTS
        if contrast in subject.scans
    ]
    doubted = refused_without_a_name = 0
    for contrast, path in scans:
        named = synthesizer.prepare(read_source(path))
        doubted += bool(doubts_of(named, named.task(None, synthesizer.bundle.network), None))
        try:
            job = synthesizer.prepare(read_source(nameless(path)))
        except InputError:
            refused_without_a_name += 1
        else:
            raw = path.parts[-3] in ("head", "heads")
            assert (without_agent(job.sources[0]), job.skull_stripped) == (without_agent(contrast), raw)
    assert max(doubted, refused_without_a_name) <= len(scans) / 20
    for path in (real_data / "other").iterdir():
        with pytest.raises(InputError):
            synthesizer.prepare(read_source(nameless(path)))


def test_a_name_that_the_image_contradicts_is_refused(synthesizer, subject, tmp_path):
    (tmp_path / "case_t1.nii.gz").symlink_to(path_of(subject, "t2"))
    with pytest.raises(InputError, match="name says T1, but the image looks like T2"):
        synthesizer.run(tmp_path / "case_t1.nii.gz")


@pytest.mark.parametrize("spacing", [(0.7, 0.7, 0.7), (2, 2, 2), (1, 1, 5), (5, 1, 1), (1.3, 4, 1.3)])
def test_resampled_scans_lose_under_a_decibel(spacing, synthesizer, subject):
    def regridded(image):
        voxels = image.get_fdata(dtype=np.float32)[40:200, 30:225]
        blurred = ndimage.uniform_filter(voxels, [max(1, round(mm)) for mm in spacing])
        zoomed = ndimage.zoom(blurred, 1 / np.array(spacing), order=1, grid_mode=True, mode="nearest")
        return nib.Nifti1Image(zoomed * (zoomed > 1), image.affine @ np.diag([*spacing, 1]))

    t1, t2 = (nib.load(path_of(subject, contrast)) for contrast in ("t1", "t2"))
    native = fitted_psnr(synthesizer.run(t1).image.get_fdata(), t2.get_fdata())
    assert (
        fitted_psnr(synthesizer.run(regridded(t1), source="t1").image.get_fdata(), regridded(t2).get_fdata())
        > native - 1
    )


@pytest.mark.parametrize("cut", [np.s_[:, :, 60:90], np.s_[:, :, 75:78], np.s_[:, 120:], np.s_[70:170]])
def test_partial_coverage_keeps_every_voxel(cut, synthesizer, subject):
    t1, t2 = (nib.load(path_of(subject, contrast)) for contrast in ("t1", "t2"))
    made, real = synthesizer.run(t1.slicer[cut], source="t1").image.get_fdata(), t2.get_fdata()[cut]
    assert np.array_equal(made > 0, t1.get_fdata()[cut] > 0)
    assert fitted_psnr(made, real) > fitted_psnr(synthesizer.run(t1).image.get_fdata()[cut], real) - 1


@pytest.mark.parametrize("z_scored", [False, True])
def test_spline_ringing_is_not_tissue(z_scored, subject):
    t1 = nib.load(path_of(subject, "t1"))
    voxels = t1.get_fdata(dtype=np.float32)
    rung = ndimage.shift((voxels - z_scored * voxels[voxels > 0].mean()) * (voxels > 0), 0.4, order=3)
    brain = find_brain(read_scan(nib.Nifti1Image(rung, t1.affine)))
    assert not brain.stripped
    assert brain.mask.sum() == pytest.approx(np.count_nonzero(t1.dataobj), rel=0.08)


def test_a_mask_in_another_axis_order_cuts_the_skull_away(synthesizer, subject):
    t1 = nib.load(path_of(subject, "t1"))
    voxels = t1.get_fdata(dtype=np.float32)
    head = nib.Nifti1Image(np.where(voxels > 0, voxels, np.random.default_rng(0).uniform(1, 900, t1.shape)), t1.affine)
    mask = nib.Nifti1Image((voxels > 0).astype(np.uint8), t1.affine).as_reoriented([[2, -1], [0, 1], [1, 1]])
    assert np.array_equal(synthesizer.run(head, mask=mask).image.dataobj, synthesizer.run(t1).image.dataobj)


def test_a_dicom_series_gives_what_its_nifti_gives(ptrt, synthesizer, subject, tmp_path):
    pytest.importorskip("pydicom")
    from dicom_series import write_classic_series

    from ptrt.runtime.formats.dicom.reading import read_series

    t1 = nib.load(path_of(subject, "t1")).slicer[:, :, ::4]
    write_classic_series(t1, tmp_path / "series")
    ptrt("synth", tmp_path / "series", tmp_path / "made", "--backend", "cpu")
    made, expected = read_series(tmp_path / "made").image, synthesizer.run(t1).image
    made, expected = nib.as_closest_canonical(made), nib.as_closest_canonical(expected)
    assert np.allclose(made.affine, expected.affine, atol=1e-3)
    assert np.abs(made.get_fdata() - expected.get_fdata()).max() <= 0.5


def test_public_pairs_and_mirrored_files(synthesizer, format_samples):
    def run(name):
        return nib.as_closest_canonical(synthesizer.run(format_samples / "nifti" / name, source="t1").image).get_fdata()

    assert np.array_equal(run("air.hdr.gz"), run("air.img.gz"))
    assert np.array_equal(run("air.hdr.gz"), run("air2.hdr.gz"))
    with pytest.raises(InputError, match="series of volumes"):
        run("5D_small.nii")
    assert np.array_equal(run("avg152T1_LR_nifti.nii.gz"), run("avg152T1_RL_nifti.nii.gz"))
