"""Image scores against their plain definitions, label scores against geometry, and the statistics."""

import math

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import phantom
from scipy import ndimage, stats
from skimage.metrics import structural_similarity

from ptrt.evaluation.boxplots import round_ticks
from ptrt.evaluation.labels import dice, hd95, label_scores, tissues
from ptrt.evaluation.metrics import Comparison, image_scores, mid_slice_scores
from ptrt.evaluation.statistics import friedman, holm, summarise, wilcoxon_holm
from ptrt.runtime.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")


def plain_scores(synthetic, real, tumour):
    """The definitions in docs/evaluation.md, in float64 and with no cropping."""
    real, brain = real.astype(float), real != 0
    synthetic = synthetic * np.linalg.lstsq(synthetic[brain, None].astype(float), real[brain], rcond=None)[0]

    def both(a, b, mask=None):
        mean, ssim = structural_similarity(a, b, data_range=1, full=True)
        error = (a - b) ** 2
        mean, error = (mean, error.mean()) if mask is None else (ssim[mask].mean(), error[mask].mean())
        return np.array([100 * mean, -10 * np.log10(max(error, 1e-12))])

    def frame(image):
        x, y = (np.arange(192) + (side - 192) // 2 for side in image.shape)
        return ndimage.map_coordinates(image, np.meshgrid(x, y, indexing="ij"), order=0)

    def section(z):
        return [np.clip(volume[..., z] / real[..., z].max(), 0, 1) for volume in (synthetic, real)]

    mid, widest = real.shape[2] // 2, (tumour & brain).sum(axis=(0, 1)).argmax()
    volumes = [np.clip(volume / np.percentile(real[brain], 99.9), 0, 1) for volume in (synthetic, real)]
    area = brain.sum(axis=(0, 1))
    kept = [z for z in range(len(area) - 1) if 4 * area[z] > area.max()]
    alike = [np.mean([both(frame(v[..., z]), frame(v[..., z + 1])) for z in kept], axis=0) for v in volumes]
    regions = {
        "mid": both(*map(frame, section(mid))),
        "mid_brain": both(*section(mid), brain[..., mid]),
        "slice_tumour": both(*section(widest), (tumour & brain)[..., widest]),
        "volume": both(*volumes),
        "brain": both(*volumes, brain),
        "tumour": both(*volumes, tumour & brain),
        "z_gap": (alike[0] - alike[1]) / [100, 1],
    }
    inside = ndimage.binary_erosion(brain, iterations=3)
    sharp = [np.hypot(np.gradient(v, axis=0), np.gradient(v, axis=1))[inside].mean() for v in volumes]
    scores = {f"{name}_{m}": v for name, pair in regions.items() for m, v in zip(("ssim", "psnr"), pair, strict=True)}
    return scores | {"detail": sharp[0] / sharp[1]}


@pytest.fixture(scope="module")
def scan():
    return np.asanyarray(phantom("t2", shape=(66, 78, 30), spacing=(2, 2, 4)).dataobj).astype(np.float32)


@given(
    seed=st.integers(0, 999),
    x=st.sampled_from([(0, 0), (1, 5), (9, 2), (3, 190), (100, 101), (175, 0)]),
    y=st.sampled_from([(0, 0), (2, 8), (13, 4)]),
    z=st.sampled_from([(0, 0), (1, 2), (8, 7), (4, 0)]),
    slab=st.sampled_from([1, 5000, 2**21]),
    haze=st.booleans(),
)
def test_cropping_and_slabs_change_no_score(seed, x, y, z, slab, haze):
    rng = np.random.default_rng(seed)
    block = ndimage.gaussian_filter(rng.uniform(1, 900, (20, 14, 9)), 0.7)
    real = np.pad(block, (x, y, z))
    synthetic = np.roll(np.pad(block + rng.normal(0, 60, block.shape), (x, y, z)), 1, axis=0) / 7
    synthetic += haze * rng.uniform(0, 3, real.shape)
    tumour = real > 480
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ptrt.runtime.imaging.comparison.SLAB_VOXELS", slab)
        scores = Comparison(synthetic, real, tumour).scores()
    assert scores == pytest.approx(plain_scores(synthetic, real, tumour), abs=2e-3)


def test_real_scans_score_as_the_reference_implementation_does(real_data):
    folder = real_data / "val" / "BraTS2021_00000"
    flair, t2 = (
        np.asanyarray(nib.as_closest_canonical(nib.load(folder / f"{folder.name}_{kind}.nii.gz")).dataobj)
        for kind in ("flair", "t2")
    )
    expected = {
        "mid_ssim": 68.6985,
        "mid_psnr": 18.8113,
        "brain_ssim": 35.0905,
        "brain_psnr": 14.9404,
        "z_gap_ssim": 0.0083,
        "z_gap_psnr": 5.2816,
        "detail": 0.6570,
    }
    assert image_scores(flair, t2) == pytest.approx(expected, abs=1e-4)


def test_a_rescaled_copy_is_perfect_and_the_inputs_are_untouched(scan):
    synthetic = scan / 64
    perfect = {"mid_ssim": 100, "mid_psnr": 120, "brain_ssim": 100, "brain_psnr": 120}
    assert image_scores(synthetic, scan) == pytest.approx(perfect | {"z_gap_ssim": 0, "z_gap_psnr": 0, "detail": 1})
    assert np.array_equal(synthetic, scan / 64)


def test_blur_lowers_detail_and_flicker_lowers_the_gap(scan):
    blurred = ndimage.gaussian_filter(scan, (1.5, 1.5, 0))
    scores = image_scores(blurred, scan)
    assert scores["detail"] < 0.75
    assert mid_slice_scores(blurred, scan) == {key: scores[key] for key in ("mid_ssim", "mid_psnr")}
    assert image_scores(scan * (1 + 0.4 * (np.arange(30) % 2)), scan)["z_gap_psnr"] < -1
    assert image_scores(ndimage.gaussian_filter(scan, (0, 0, 1.5)), scan)["z_gap_psnr"] > 1


def test_scores_with_nothing_to_measure_are_nan(scan):
    low = np.pad(scan, ((0, 0), (0, 0), (0, 60)))
    undefined = {key for key, value in Comparison(low, low).scores().items() if math.isnan(value)}
    assert undefined == {f"{r}_{m}" for r in ("mid", "mid_brain", "slice_tumour", "tumour") for m in ("ssim", "psnr")}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda v: (v[1:], v), "differ in shape"),
        (lambda v: (v[..., 9:15], v[..., 9:15]), "7 voxels or more"),
        (lambda v: (v, v * 0), "real scan is all zero"),
        (lambda v: (v * 0, v), "synthetic scan is all zero"),
        (lambda v: (np.where(v, v, np.nan), v), "synthetic scan holds NaN"),
        (lambda v: (v, np.where(v, v, np.inf)), "real scan holds NaN"),
        (lambda v: (v, -v), "negative nearly everywhere"),
    ],
)
def test_unusable_volumes_are_refused(scan, spoil, message):
    with pytest.raises(InputError, match=message):
        image_scores(*spoil(scan))


def cube(corner=(5, 5, 5)):
    mask = np.zeros((30, 30, 30), bool)
    mask[tuple(slice(start, start + 10) for start in corner)] = True
    return mask


@given(axis=st.integers(0, 2), shift=st.integers(0, 9), spacing=st.tuples(*[st.sampled_from([0.5, 1, 3])] * 3))
def test_a_shifted_cube_is_as_far_as_its_shift_in_millimetres(axis, shift, spacing):
    moved = np.roll(cube(), shift, axis)
    assert dice(moved, cube()) == pytest.approx(100 - 10 * shift)
    assert hd95(moved, cube(), spacing) == hd95(cube(), moved, spacing) == pytest.approx(shift * spacing[axis])


def test_hd95_passes_over_a_stray_voxel():
    stray = cube()
    stray[29, 29, 29] = True
    assert hd95(stray, cube(), (1, 1, 1)) == 0


def test_empty_masks():
    empty = np.zeros((30, 30, 30), bool)
    assert (dice(empty, empty), hd95(empty, empty, (1, 2, 2))) == (100, 0)
    for masks in (empty, cube()), (cube(), empty):
        assert (dice(*masks), hd95(*masks, (1, 2, 2))) == (0, 90)


def test_brats_regions_with_either_enhancing_label():
    real = cube() * 2
    real[5:9][real[5:9] > 0], real[5:6][real[5:6] > 0] = 1, 4
    assert label_scores(np.where(real == 4, 3, real), real, (1, 1, 1))["mean_dice"] == 100
    scores = label_scores(np.where(real == 4, 2, real).astype(float), real, (1, 1, 1))
    assert [scores[f"{region}_dice"] for region in ("whole", "core", "enhancing")] == pytest.approx([100, 600 / 7, 0])
    assert [scores[f"{region}_hd95"] for region in ("whole", "core")] == [0, 1]
    assert tissues(np.array([0, 1, 2, 3]), "nnunet").tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize("values", [[0, 5], [0, 0.5], [-1, 1], [0, math.nan], [3, 4]])
def test_other_labels_are_refused(values):
    with pytest.raises(InputError, match="label"):
        tissues(np.array(values))


def test_methods_that_always_rank_alike():
    base = np.arange(8.0)
    methods = {"a": base, "b": base + 1, "c": base * 2 + 3}
    test = friedman(methods)
    assert (test.n, test.statistic, test.p) == pytest.approx((8, 16, math.exp(-8)))
    assert test.mean_ranks == {"a": 1, "b": 2, "c": 3}
    tests = wilcoxon_holm(methods)
    assert [(t.first, t.second, t.median_difference) for t in tests] == [
        ("a", "b", -1),
        ("a", "c", -6.5),
        ("b", "c", -5.5),
    ]
    assert {(t.p, t.p_holm) for t in tests} == {(2 / 256, 6 / 256)}
    assert [(t.first, t.second, t.p_holm) for t in wilcoxon_holm(methods, "c")] == [("c", m, 4 / 256) for m in "ab"]


@given(seed=st.integers(0, 999), n=st.sampled_from([2, 7, 30, 50, 51, 200]))
def test_wilcoxon_is_scipys_without_ties(seed, n):
    a, b = np.random.default_rng(seed).normal(size=(2, n))
    (test,) = wilcoxon_holm({"a": a, "b": b})
    assert (test.statistic, test.p) == pytest.approx(tuple(stats.wilcoxon(a, b)))


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=9))
def test_wilcoxon_is_exact_with_ties_and_zeros(differences):
    moved = np.array([d for d in differences if d])
    ranks = stats.rankdata(np.abs(moved))
    signs = 1 - 2 * (np.arange(2**moved.size)[:, None] >> np.arange(moved.size) & 1)
    expected = np.mean(np.abs(signs @ ranks) >= abs(np.sign(moved) @ ranks))
    assert wilcoxon_holm({"a": differences, "b": [0] * len(differences)})[0].p == pytest.approx(expected)


def test_ties_gaps_and_too_little_data():
    same = dict.fromkeys("abc", (1, 2, 3, 4)) | {"d": (1, 2, math.nan, 4)}
    assert (friedman(same).n, friedman(same).p) == (3, 1)
    assert {test.p_holm for test in wilcoxon_holm(same)} == {1}
    for test, methods in (friedman, {"a": [1, 2], "b": [2, 3]}), (wilcoxon_holm, {"a": [1], "b": [2]}):
        with pytest.raises(ValueError, match="or more"):
            test(methods)


def test_holm_and_summaries():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert holm([0.6, 0.7]) == [1, 1]
    summary = summarise([1, 3, math.nan, 5])
    assert (summary.n, summary.mean, summary.sd, summary.q1, summary.max) == (3, 3, 2, 2, 5)


@given(low=st.floats(-400, 400), span=st.floats(0, 400))
def test_ticks_cover_the_values(low, span):
    ticks = round_ticks(low, low + span)
    assert 2 <= len(ticks) <= 8
    assert ticks[0] - 1e-9 <= low <= low + span <= ticks[-1] + 1e-9
