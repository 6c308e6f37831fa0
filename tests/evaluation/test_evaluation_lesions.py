"""Lesions kept and invented, on brains with planted ones, and what may serve as ground truth."""

import math
from functools import cache

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import phantom
from scipy import ndimage

from ptrt.evaluation.lesions import bright_ml, lesion_scores
from ptrt.evaluation.loading import read_volume
from ptrt.evaluation.truth import Truth
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.filters import dilated, eroded

GEOMETRY = {"shape": (72, 86, 64), "spacing": (2, 2, 2)}
AFFINE = np.diag([2, 2, 2, 1.0])
WHITE_MATTER = [(23, 43, 32), (48, 43, 32), (36, 25, 32)]


@cache
def brain(kind="flair", seed=1):
    return np.asanyarray(phantom(kind, seed, **GEOMETRY).dataobj).astype(np.float32)


def ball(centre, radius=1.8):
    return radius >= np.linalg.norm(np.indices(GEOMETRY["shape"]).T - centre, axis=-1).T


def planted(volume, *contrasts):
    volume = volume.copy()
    for centre, contrast in zip(WHITE_MATTER, contrasts, strict=False):
        volume[ball(centre)] *= 1 + contrast
    return volume


def counts(synthetic, real, labels=None):
    scores = lesion_scores(synthetic, real, labels, AFFINE)
    return [scores[name] for name in ("lesions", "lesions_kept", "lesions_invented")]


def test_a_lesion_is_kept_with_half_of_its_contrast_and_counted_only_if_visible():
    flat, labels = 700.0 * (brain() > 0), sum(map(ball, WHITE_MATTER))
    real = planted(flat, 0.6, 0.6, 0.09)
    assert counts(planted(flat, 0.31, 0.29, 0.9) / 7, real, labels) == [2, 1, 0]
    assert counts(flat, real, labels) == [2, 0, 0]
    assert counts(real, real, 0 * labels) == [0, 0, 0]
    assert np.isnan(counts(real, real)[:2]).all()


@pytest.mark.parametrize(("voxels", "counted"), [(9, 0), (10, 1)])
def test_ten_cubic_millimetres_are_enough(voxels, counted):
    flat = np.pad(np.ones((30, 20, 20)), 1)
    spot = np.zeros_like(flat)
    spot[10 : 10 + voxels, 10, 10] = 1
    assert lesion_scores(flat, flat + spot, spot, np.eye(4))["lesions"] == counted
    assert lesion_scores(flat + spot, flat, None, np.eye(4))["lesions_invented"] == counted


@pytest.mark.parametrize("kind", ["flair", "t2"])
def test_planted_lesions_are_invented_unless_the_real_scan_shows_or_labels_them(kind):
    real, shading = brain(kind), np.linspace(0.7, 1.3, 72)[:, None, None]
    made = planted(real, 1.2, 1.2, 1.2) * shading / 50
    assert counts(made, real)[2] == 3
    assert counts(made, planted(real, 0.3))[2] == 2
    assert counts(made, real, ball(WHITE_MATTER[0]) | ball(WHITE_MATTER[1]))[2] == 1


def test_a_large_mass_is_one_invention():
    real = brain()
    assert counts(np.where(ball((36, 43, 24), 8), 1500, real), real)[2] == 1


@settings(max_examples=8)
@given(
    kind=st.sampled_from(["t1", "t2", "flair"]),
    gamma=st.floats(0.7, 1.6),
    blur=st.floats(0, 1),
    shift=st.integers(-1, 1),
    gain=st.floats(0.01, 100),
)
def test_blur_shift_and_other_contrast_invent_nothing(kind, gamma, blur, shift, gain):
    real = brain(kind)
    made = gain * np.roll(ndimage.gaussian_filter(real**gamma, blur), shift, 0) * (real > 0)
    assert counts(made, real, brain("seg"))[2] == 0


def test_cortex_is_no_invention_even_where_the_real_scan_hardly_shows_it():
    made = brain()
    parts = ndimage.label(made > 800)[0]
    cortex = parts == np.bincount(parts[parts > 0]).argmax()
    assert counts(made, np.where(cortex, 720, made), brain("seg"))[2] == 0


def test_the_largest_bright_region_is_in_millilitres():
    volume = np.pad(np.full((20, 20, 20), 100), 15)
    volume[16:21, 16:21, 16:21], volume[21:24, 21:24, 21:24], volume[26:34, 26:34, 26:34] = 151, 900, 150
    assert bright_ml(volume, np.diag([-1, 2, 4, 1])) == pytest.approx(1)  # a shared corner joins nothing
    assert bright_ml(0 * volume, AFFINE) == 0


@given(seed=st.integers(0, 999), steps=st.integers(1, 4))
def test_dilation_and_erosion_are_scipys(seed, steps):
    values = np.random.default_rng(seed).random((11, 14, 12))
    assert np.array_equal(dilated(values > 0.99, steps), ndimage.binary_dilation(values > 0.99, iterations=steps))
    assert np.array_equal(eroded(values > 0.01, steps), ndimage.binary_erosion(values > 0.01, iterations=steps))


def test_real_lesions_count_as_the_reference_implementation_counts_them(real_data):
    folder = real_data / "external/MS-Ljubljana-patient07"
    flair, t2, labels = (read_volume(folder / f"{folder.name}_{kind}.nii.gz") for kind in ("flair", "t2", "seg"))
    truth = Truth(flair, labels.voxels)
    assert truth.lesion_scores(t2.voxels) | {"lesions_invented": 0} == pytest.approx(
        {"lesions": 26, "lesions_kept": 25, "lesions_invented": 0, "bright_ml": 123.015}
    )
    assert list(truth.lesion_scores(flair.voxels).values())[:3] == [26, 26, 0]


def depth_outside():
    return ndimage.distance_transform_edt(brain() == 0, GEOMETRY["spacing"])


@pytest.mark.parametrize(
    ("outside", "message"),
    [
        (lambda depth: np.select([depth <= 6, depth <= 12], [30, 1200]), "shows a skull"),
        (lambda depth: 1400 * (depth <= 4), "(is a rim|more than a brain)"),
        (lambda depth: np.random.default_rng(0).rayleigh(30, depth.shape), "background is not zero"),
    ],
)
def test_a_real_scan_with_more_than_a_brain_is_no_truth_as_it_is(tmp_path, outside, message):
    for folder, voxels in ("real", np.where(brain() > 0, brain(), outside(depth_outside()))), ("made", brain()):
        (tmp_path / folder).mkdir()
        nib.save(nib.Nifti1Image(voxels.astype(np.float32), AFFINE), tmp_path / folder / "a_flair.nii")
    with pytest.raises(InputError, match=f"real/a_flair.nii: .*{message}"):
        Truth(read_volume(tmp_path / "real/a_flair.nii")).compare(read_volume(tmp_path / "made/a_flair.nii").voxels)


def test_a_real_head_is_refused_and_no_real_brain_is(real_data):
    with pytest.raises(InputError, match="would be scored as brain"):
        Truth(read_volume(min(real_data.glob("head/*/*_t2.nii.gz"))))
    for path in real_data.glob("val/*/*_flair.nii.gz"):
        Truth(read_volume(path))


def test_measuring_the_real_scan_once_changes_no_score(tmp_path):
    nib.save(phantom("flair", 1, **GEOMETRY), tmp_path / "a.nii")
    real = read_volume(tmp_path / "a.nii")
    shared = Truth(real, brain("seg"))
    for made in brain("t1"), brain("t2") + 5:
        scores = shared.compare(made).scores()
        assert scores == pytest.approx(Truth(real, brain("seg")).compare(made).scores(), abs=1e-5)
        assert not any(map(math.isnan, scores.values()))
