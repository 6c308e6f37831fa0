"""The noise behind `--samples`, and what the bundled model makes of it."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from fake_gpu import random_slices
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import phantom

from ptrt.runtime import Bundle, Synthesizer
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.runtime.core.choices import MAX_SAMPLES
from ptrt.runtime.core.tasks import PAPER_TASKS
from ptrt.runtime.imaging.draws import LATENT_LIMIT, Draw
from ptrt.runtime.imaging.slices import Window

NETWORK = Bundle().network
SLICES = random_slices(1, count=6, sides=(64, 64))
WHOLE = Window(slice(0, 6), slice(0, 64), slice(0, 64))


def noise_of(draw, window=WHOLE, network=NETWORK, slices=SLICES):
    noise = np.full((window.shape[0], network.noise_planes, *window.shape[1:]), np.nan, np.float32)
    draw.fill(noise, slices, window, network)
    return noise


@pytest.mark.parametrize("count", [2, 3, 8, MAX_SAMPLES])
def test_stratified_draws_give_each_pixel_a_mean_of_0_and_a_deviation_of_1(count):
    older = replace(NETWORK, draw_steps=0)
    noise = np.stack([noise_of(Draw(5, number, count), network=older) for number in range(count)])
    inside = noise.transpose(0, 2, 1, 3, 4)[:, :, SLICES.mask]
    np.testing.assert_allclose(inside.mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(inside.std(axis=0, ddof=1), 1, atol=1e-5)
    latent, bridge = inside[0, :2]
    assert abs(np.corrcoef([latent[1:], latent[:-1], bridge[1:]]) - np.eye(3)).max() < 0.1


@settings(max_examples=20)
@given(seed=st.integers(0, 2**70), pair=st.integers(0, 127), mm=st.floats(0.5, 6), corner=st.integers(0, 4))
def test_a_draw_has_one_latent_and_the_same_noise_in_any_window(seed, pair, mm, corner):
    draw = Draw(seed, 2 * pair, slice_mm=mm)
    noise, part = noise_of(draw), Window(slice(corner, 6), slice(8 * corner, 48), slice(8, 64 - 8 * corner))
    np.testing.assert_array_equal(noise_of(draw, part), noise[part.z, :, part.y, part.x])
    np.testing.assert_array_equal(noise_of(draw._replace(number=2 * pair + 1)), -noise)
    assert not noise.swapaxes(0, 1)[:, ~SLICES.mask].any()
    for y, x in np.ndindex(2, 2):
        (value,) = np.unique(noise[:, -1, y::2, x::2][SLICES.mask[:, y::2, x::2]])
        assert abs(value) <= LATENT_LIMIT


@pytest.mark.parametrize(("mm", "shared"), [(0.5, 0.89), (1, 0.67), (2, 0.17), (5, 0)])
def test_thin_slices_share_their_noise_and_thick_ones_do_not(mm, shared):
    noise = noise_of(Draw(0, 0, slice_mm=mm), slices=replace(SLICES, mask=np.ones_like(SLICES.mask)))[:, :-1]
    np.testing.assert_allclose(noise.std(axis=(2, 3)), 1, atol=0.05)
    neighbours = np.corrcoef(noise.reshape(len(noise), -1)).diagonal(1)
    np.testing.assert_allclose(neighbours, shared, atol=0.05)


def test_one_draw_is_one_file_that_says_so_and_repeats_with_its_seed(ptrt, synthesizer, tmp_path):
    phantom("t1").to_filename(tmp_path / "t1.nii")
    ptrt("synth", "t1.nii", "drawn.nii", "--samples", 1, "--seed", 3, cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"t1.nii", "drawn.nii"}
    written = nib.load(tmp_path / "drawn.nii")
    assert b"T2 draw from T1" in written.header["descrip"].item()
    same, other = (synthesizer.run(tmp_path / "t1.nii", samples=1, seed=seed, sd=True) for seed in (3, 4))
    np.testing.assert_array_equal(written.get_fdata(), same.image.get_fdata())
    assert not np.array_equal(written.get_fdata(), other.image.get_fdata())
    default = synthesizer.run(tmp_path / "t1.nii", sd=True)
    np.testing.assert_allclose(same.deviation.get_fdata(), default.deviation.get_fdata(), rtol=1e-3)


def test_two_contrasts_and_two_subjects_do_not_share_their_texture(synthesizer):
    def texture(subject, target):
        default, drawn = (
            synthesizer.run(phantom("t1", subject), source="t1", target=target, samples=n) for n in (None, 1)
        )
        assert "is invented" in drawn.notes[-1] and "is invented" not in str(default.notes)
        other = synthesizer.run(phantom("t1", subject), source="t1", target=target, samples=1, seed=1)
        return np.diff(drawn.image.get_fdata() - other.image.get_fdata(), axis=0).ravel()

    assert abs(np.corrcoef([texture(0, "t2"), texture(0, "flair"), texture(1, "t2")]) - np.eye(3)).max() < 0.3


def test_the_longest_description_keeps_its_warning(synthesizer):
    t1, *others = (phantom(name, shape=(132, 156, 12), spacing=(1, 1, 9)) for name in ("t1", "t2", "flair"))
    made = synthesizer.run(
        t1, others=dict(zip(("t2", "flair"), others, strict=True)), source="t1", target="t1c", samples=1
    )
    assert (
        made.image.header["descrip"].item().endswith(b"draw from T1+T2+FLAIR; enhancement guessed; not for diagnosis")
    )


def test_a_few_samples_have_about_the_default_image_and_its_deviation(synthesizer):
    default, drawn = (synthesizer.run(phantom("t1"), source="t1", **asked) for asked in ({"sd": True}, {"samples": 4}))
    brain = default.image.get_fdata() > 0
    assert compare(default.image.get_fdata(), drawn.image.get_fdata(), brain).decibels > 28
    assert 0.86 < np.median(drawn.deviation.get_fdata()[brain] / default.deviation.get_fdata()[brain]) < 1.3


def test_a_draw_is_sharper_than_the_default_image_and_nearly_as_faithful(real_data, synthesizer):
    pytest.importorskip("surface_distance")
    from ptrt.benchmarks.quality import subject_scores

    subject = find_subjects(real_data / "val")[3]
    default, drawn = (subject_scores(synthesizer, subject, PAPER_TASKS[0], samples) for samples in (None, 1))
    assert default["detail"] + 0.1 < drawn["detail"] < 1.2
    assert drawn["mid_ssim"] > default["mid_ssim"] - 4
    assert -0.036 < drawn["z_gap_ssim"] < default["z_gap_ssim"]


def test_the_deviation_ranks_the_real_error_better_than_an_edge_detector(real_data):
    pytest.importorskip("surface_distance")
    from ptrt.benchmarks.quality import subject_scores

    subject = find_subjects(real_data / "val")[0]
    with Synthesizer(backend="cpu") as synthesizer:
        for task in PAPER_TASKS[:2]:
            scores = subject_scores(synthesizer, subject, task)
            assert scores["sd_spearman"] > max(0.3, scores["gradient_spearman"])
