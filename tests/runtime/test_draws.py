"""The noise behind `--samples`, and what the bundled model makes of it."""

import numpy as np
import pytest
from fake_gpu import random_slices
from phantoms import phantom

from ptrt.runtime import Synthesizer
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.runtime.core.choices import MAX_SAMPLES
from ptrt.runtime.core.tasks import PAPER_TASKS
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Window


@pytest.mark.parametrize("count", [2, 3, 8, MAX_SAMPLES])
def test_stratified_draws_give_each_pixel_a_mean_of_0_and_a_deviation_of_1(count):
    slices, window = random_slices(1, count=2, sides=(64, 64)), Window(slice(0, 2), slice(0, 64), slice(0, 64))
    noise = np.empty((count, 2, 4, 64, 64), np.float32)
    for number in range(count):
        Draw(5, number, count).fill(noise[number], slices, window, brain_only=True)
    inside = noise.transpose(0, 2, 1, 3, 4)[:, :, slices.mask]
    np.testing.assert_allclose(inside.mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(inside.std(axis=0, ddof=1), 1, atol=1e-5)
    latent, bridge = inside[0, :2]
    assert abs(np.corrcoef([latent[1:], latent[:-1], bridge[1:]]) - np.eye(3)).max() < 0.1


def test_the_mean_of_a_few_samples_is_close_to_the_default_image(synthesizer):
    default, mean = (synthesizer.run(phantom("t1"), source="t1", samples=n).image.get_fdata() for n in (None, 4))
    assert compare(default, mean, default > 0).decibels > 38


def test_the_deviation_ranks_the_real_error_better_than_an_edge_detector(real_data):
    pytest.importorskip("surface_distance")
    from ptrt.benchmarks.quality import subject_scores

    subject = find_subjects(real_data / "val")[0]
    with Synthesizer(backend="cpu") as synthesizer:
        for task in PAPER_TASKS[:2]:
            scores = subject_scores(synthesizer, subject, task)
            assert scores["sd_spearman"] > max(0.3, scores["gradient_spearman"])
