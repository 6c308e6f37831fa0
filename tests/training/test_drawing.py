"""The drawer, its losses, and training it alone."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from ptrt.model.checkpoint import load_model, pack_model  # noqa: E402
from ptrt.model.layers import Condition, fold, unfold  # noqa: E402
from ptrt.model.prob_bbdm import ProbBBDM  # noqa: E402
from ptrt.runtime.core.errors import InputError  # noqa: E402
from ptrt.training import draws_only, realism  # noqa: E402
from ptrt.training.presets import PRESETS  # noqa: E402

SHAPE = PRESETS["small"].scaled(0.25).with_architecture(tasks=("t1-t2",)).architecture
TASK = torch.tensor(0)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return ProbBBDM(SHAPE).requires_grad_(False)


def test_an_untrained_draw_is_the_default_image_plus_noise_of_its_deviation(model):
    stack, noise = torch.rand(2, 5, 32, 32), torch.zeros(2, SHAPE.noise_planes, 32, 32)
    noise[:, 0].normal_()
    default, deviation = model.outputs(stack, TASK, with_deviation=True)
    torch.testing.assert_close(model(stack, TASK, noise), default + deviation * noise[:, :1])


def test_gains_are_enlarged_bilinearly(model):
    gains = torch.randn(1, 4, 8, 8)
    expected = functional.interpolate(gains.sum(1, keepdim=True), scale_factor=2, mode="bilinear")
    found = unfold(model.drawer.enlarge(gains, Condition(TASK)))
    torch.testing.assert_close(found[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])


def test_the_posterior_finds_the_latent_that_made_the_target(model):
    gains = torch.eye(4).view(1, 4, 2, 2).repeat_interleave(16, 2).repeat_interleave(16, 3)
    default, latent = torch.ones(1, 4, 32, 32), torch.tensor([1.5, -1, 0.5, 0]).view(1, 4, 1, 1)
    noise = [*[0 * default] * SHAPE.draw_steps, latent.expand_as(default)]
    target = model.drawer(default, default, gains, None, noise, Condition(TASK))
    mean, log_deviation = model.drawer.posterior(gains, default, target)
    torch.testing.assert_close(mean / (1 - (2 * log_deviation).exp()), latent, atol=0.1, rtol=0)


def test_the_losses_prefer_the_real_texture_to_none_too_much_and_a_grid():
    torch.manual_seed(0)
    smooth = torch.full((4, 1, 48, 48), 0.5)
    target, first, second = (0.03 * torch.randn_like(smooth) for _ in range(3))
    none, real, double = (
        realism.unlikeness(smooth + n * first, smooth + n * second, smooth + target) for n in range(3)
    )
    assert real < min(none, double)
    grid = unfold(fold(smooth) + 0.03 * torch.tensor([1.0, -1, -1, 1]).view(4, 1, 1))
    assert realism.grid_pattern(grid, smooth) > 5 * realism.grid_pattern(smooth + first, smooth)


def test_training_the_draws_changes_nothing_else(phantom_cohort, tmp_path):
    older = ProbBBDM(PRESETS["small"].scaled(0.25).with_architecture(tasks=("t1-t2",), draw_steps=0).architecture)
    (tmp_path / "older").write_bytes(pack_model(older, {"steps": 7}))
    draws_only.main(tmp_path / "older", phantom_cohort, tmp_path / "newer", minutes=0.02, device="cpu")
    (newer, provenance), stack = load_model(str(tmp_path / "newer")), torch.rand(1, 5, 32, 32)
    with torch.no_grad():
        assert all(map(torch.equal, *(one.outputs(stack, TASK, with_deviation=True) for one in (older, newer))))
    assert provenance["steps"] == 7 and provenance["draw_training_steps"] > 1
    assert newer.drawer.denoiser.head.weight.any() and not newer.drawer.enlarge.task_bias.any()


def test_the_paper_s_network_has_no_such_draws():
    with pytest.raises(InputError, match="only `small` and `base`"):
        draws_only.draw_recipe(ProbBBDM(PRESETS["paper"].scaled(0.01).architecture))
