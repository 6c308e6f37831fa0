import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from ptrt.model import bridge  # noqa: E402
from ptrt.model.prob_bbdm import ProbBBDM, kl_divergence  # noqa: E402
from ptrt.training.presets import PRESETS  # noqa: E402


def images(count, seed=0):
    return torch.randn(count, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def long_form(state, estimate, source, m_t, m_s, variance, eta, noise):
    """BBDM's p_sample, term by term."""
    d_t, d_s = (2 * variance * m * (1 - m) for m in (m_t, m_s))
    sigma2 = (d_t - d_s * (1 - m_t) ** 2 / (1 - m_s) ** 2) * d_s / d_t
    residual = state - (1 - m_t) * estimate - m_t * source
    mean = (1 - m_s) * estimate + m_s * source + math.sqrt((d_s - sigma2) / d_t) * residual
    return mean + eta * math.sqrt(sigma2) * noise


@given(st.floats(0.01, 0.999), st.floats(0.02, 0.98), st.floats(0.001, 2), st.booleans(), st.integers(0, 99))
def test_the_step_equals_the_long_form(time, share, variance, noisy, seed):
    state, estimate, source, noise = images(4, seed)
    found = bridge.reverse_step(state, estimate, time, time * share, variance, noise if noisy else None)
    expected = long_form(state, estimate, source, time, time * share, variance, noisy, noise)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("steps", [1, 2, 4, 10])
def test_a_perfect_denoiser_walks_the_bridge_to_the_target(steps):
    source, target = images(2)
    visited = []

    def predict(state, time):
        visited.append(time)
        torch.testing.assert_close(state, (1 - time) * target + time * source)
        return target

    assert torch.equal(bridge.sample(predict, source, bridge.bridge_times(steps), 1.0)[-1], target)
    assert visited == pytest.approx([1 - step / steps for step in range(steps)])


def test_noisy_steps_keep_the_forward_process_s_variance():
    torch.manual_seed(0)
    zero, variances = torch.zeros(200_000), {}

    def predict(state, time):
        variances[time] = float(state.var())
        return zero

    bridge.sample(predict, zero, bridge.bridge_times(4), 0.5, list(torch.randn(3, len(zero))))
    for time, found in variances.items():
        forward = bridge.diffuse(zero, zero, torch.tensor(time), 0.5, torch.randn_like(zero))
        assert found == pytest.approx(time * (1 - time), abs=0.003) == float(forward.var())


def test_the_kl_term_is_that_of_two_gaussians():
    shift, log_ratio, log_prior = images(3)
    normal, prior = torch.distributions.Normal, log_prior.exp()
    expected = torch.distributions.kl_divergence(normal(shift * prior, prior * log_ratio.exp()), normal(0, prior))
    torch.testing.assert_close(kl_divergence(shift, log_ratio), expected)


def test_the_paper_preset_is_as_large_as_bbdm():
    with torch.device("meta"):
        denoiser = ProbBBDM(PRESETS["paper"].architecture).denoiser
    assert sum(parameter.numel() for parameter in denoiser.parameters()) == pytest.approx(237_094_787, rel=0.001)
