import json
from dataclasses import replace

import numpy as np
import pytest
from phantoms import write_subject

torch = pytest.importorskip("torch")

from scipy import ndimage, stats  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ptrt.benchmarks import ablations, command, draws, held_out  # noqa: E402
from ptrt.benchmarks.paired_results import paired_tests  # noqa: E402
from ptrt.benchmarks.rivals import selfrdb  # noqa: E402
from ptrt.benchmarks.rivals.adversarial import Game, adversarial_update  # noqa: E402
from ptrt.benchmarks.variants import common_recipe, variants_of  # noqa: E402
from ptrt.evaluation.uncertainty import error_ranking  # noqa: E402
from ptrt.model.architecture import Levels  # noqa: E402
from ptrt.model.prob_bbdm import ProbBBDM  # noqa: E402
from ptrt.runtime.core.errors import InputError  # noqa: E402
from ptrt.runtime.core.tasks import PAPER_TASKS  # noqa: E402
from ptrt.training.batches import Batch, Part  # noqa: E402
from ptrt.training.budget import Budget  # noqa: E402
from ptrt.training.dice import Dice  # noqa: E402
from ptrt.training.presets import PRESETS  # noqa: E402

CPU = torch.device("cpu")
GEOMETRY = {"shape": (120, 148, 12), "spacing": (1, 1, 9)}
NARROW = replace(PRESETS["small"], patch=48, cpu_batch=2).with_architecture(
    encoder=Levels((4, 8), down=(0, 1), up=(0,)), denoiser=Levels((4,), down=(0,), up=()), guide_width=4
)
VARIANTS = variants_of(NARROW, PAPER_TASKS[0], width=0.01)
RIVALS = [name for name, variant in VARIANTS.items() if isinstance(variant.lesson, Game)]


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    root = tmp_path_factory.mktemp("phantoms")
    for seed, part in enumerate(("train", "train", "val")):
        write_subject(root / part, f"s{seed}", seed, ("t1", "t2", "seg"), **GEOMETRY)
    return held_out.Trial(root, VARIANTS["full"].recipe, CPU, seed=0)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def ablated(trial, out):
    def broken(*_):
        raise RuntimeError("out of luck")

    # The paper's network cannot be made narrow, so it takes one step of its four.
    paper = replace(VARIANTS["paper"], recipe=VARIANTS["paper"].recipe.with_architecture(steps=1))
    variants = {"broken": replace(VARIANTS["full"], lesson=broken), **VARIANTS, "paper": paper}
    return ablations.run_ablations(trial, out, variants, Budget(2))


def test_every_variant_is_scored_though_one_fails(ablated):
    assert ablated["variants"]["broken"] == {"error": "RuntimeError: out of luck"}
    for name in VARIANTS:
        result = ablated["variants"][name]
        assert (result["skipped"], result["steps"]) == (0, 2), name
        assert 0 < result["scores"]["ssim"][0] < 100 and result["slice_ms"] > 0


def test_steps_cost_arithmetic_and_no_weights(ablated):
    costs = [ablated["variants"][name] for name in ("1-step", "2-step", "full", "10-step")]
    assert len({cost["parameters"] for cost in costs}) == 1
    assert all(np.diff([cost["gflop"] for cost in costs]) > 0)


def test_saved_results_print_the_same_tables(ablated, out, capsys):
    with pytest.raises(SystemExit, match="3"):
        ablations.main(["--table", str(out / "ablations.json")])
    assert capsys.readouterr().out == (out / "ablations.md").read_text(encoding="utf-8")


def test_a_rerun_repeats_its_variant_and_keeps_the_others_only_on_the_same_budget(ablated, trial, out, tmp_path):
    (tmp_path / "ablations.json").write_text(json.dumps(ablated))
    one = {"regression": VARIANTS["regression"]}
    again = ablations.run_ablations(trial, tmp_path, one, Budget(2))["variants"]
    assert again.keys() == ablated["variants"].keys()
    assert again["regression"]["scores"] == ablated["variants"]["regression"]["scores"]
    assert ablations.run_ablations(trial, tmp_path, one, Budget.of_minutes(1e-4))["variants"].keys() == one.keys()


def test_the_variants_have_about_as_many_weights():
    variants = variants_of(common_recipe(0.5), PAPER_TASKS[0], 0.5)
    del variants["paper"]  # at its narrowest, it has twice as many
    sizes = [sum(map(torch.numel, v.network(v.recipe.architecture).parameters())) for v in variants.values()]
    assert min(sizes) > 0.75 * max(sizes)


def test_a_model_that_copies_its_source_is_given_the_middle_slice(trial):
    class Copy(torch.nn.Linear):
        def forward(self, stack, task):
            return stack[:, stack.shape[1] // 2, None]

    (example,) = trial.examples()
    for context in (1, 5):
        images = held_out.default_images(Copy(1, 1), replace(NARROW.architecture, context_slices=context), example)
        np.testing.assert_array_equal(images, example.slices.centres())
    perfect = held_out.score(example, 7 * example.real)
    assert (perfect["ssim"], perfect["detail"]) == pytest.approx((100, 1), abs=0.01)
    assert held_out.score(example, images)["ssim"] < 90


class Replayable(TorchDispatchMode):
    """Refuses the operations that read from or write to the host, which a CUDA graph cannot hold."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(name in str(func) for name in ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_updates_every_weight_with_no_host_round_trip(name):
    torch.manual_seed(0)
    variant = VARIANTS[name]
    generator = variant.optimiser(variant.network(variant.recipe.architecture), variant.recipe)
    generator.set_rate(1.0)
    update = adversarial_update(generator, variant.lesson)
    before = [parameter.clone() for parameter in generator.parameters]
    stack, target, peak = torch.rand(2, 5, 48, 48), torch.rand(2, 1, 48, 48), torch.ones(2, 1, 1, 1)
    part = Part(Batch(stack, target, target > 0, peak, 0 * target, peak < 0, torch.tensor(0)), Dice(2, CPU))
    with Replayable():
        update([part, part])
    assert not any(map(torch.equal, before, generator.parameters))


def test_selfrdb_s_steps_keep_the_forward_bridge_s_spread_and_end_at_the_estimate():
    torch.manual_seed(0)
    model, source, target = (
        selfrdb.SelfRDB(NARROW.architecture),
        torch.full((40_000,), 0.5),
        torch.full((40_000,), -1.0),
    )
    state = model.diffuse(target, source, torch.tensor(selfrdb.STEPS), torch.randn(40_000))
    for step in map(torch.tensor, range(selfrdb.STEPS, 0, -1)):
        state = model.step_back(state, target, source, step, torch.randn(40_000))
        expected = model.diffuse(target, source, step - 1, torch.randn(40_000))
        np.testing.assert_allclose(torch.std_mean(state), torch.std_mean(expected), atol=0.03)
    assert torch.equal(state, target)


def test_every_kind_of_draw_is_scored_and_white_noise_is_unlike_a_scan(trial):
    torch.manual_seed(0)
    results = draws.run_draws(ProbBBDM(trial.recipe.architecture), trial, Budget(2))
    scores = {name: variant["scores"] for name, variant in results["variants"].items()}
    assert list(scores) == ["default image", "white noise", "full", "1-step", "no-kl"]
    assert scores["default image"]["spread"] == [0] and scores["white noise"]["spread"][0] > 0
    assert scores["white noise"]["detail"] > scores["default image"]["detail"]
    assert "| no-kl |" in draws.draw_tables(json.loads(json.dumps(results, allow_nan=False)))


@pytest.mark.parametrize("count", [2, 8])
def test_draws_that_vary_as_the_real_scan_does_have_a_spread_of_one(trial, count):
    example = trial.examples()[0]
    own, *others = np.random.default_rng(0).standard_normal((1 + count, *example.real.shape), np.float32)
    made = example.real + 0.02 * example.real.max() * (np.array(others) - own) * (example.real > 0)
    assert draws.draw_scores(example, made)["spread"] == pytest.approx(1, abs=0.02)


def test_crps_is_least_for_the_true_spread_and_the_spectrum_gap_measures_gain_and_blur():
    rng = np.random.default_rng(0)
    real, noise = rng.standard_normal(50_000), rng.standard_normal((4, 50_000))
    narrow, right, wide = (draws.crps(spread * noise, real) for spread in (0.6, 1, 1.6))
    assert right == pytest.approx(np.pi**-0.5, abs=0.01) and right < min(narrow, wide)
    scan = 10 + rng.standard_normal((3, 64, 64))
    assert draws.spectrum_gap(2 * scan, scan) == pytest.approx(6.02, abs=0.01)
    assert draws.spectrum_gap(20 - scan, scan) < 0.01 < 3 < draws.spectrum_gap(ndimage.gaussian_filter(scan, 1), scan)


def test_paired_tests_subtract_the_reference_and_correct_for_the_family():
    full = np.arange(8.0)
    table = paired_tests({"ssim": {"full": full, "better": full + 1, "worse": full - 2}}, "full")
    assert "| better | +1.00, 8/8, p 0.008 (0.016) |" in table
    assert "| worse | -2.00, 0/8, p 0.008 (0.016) |" in table
    assert "Friedman" in table
    assert paired_tests({"ssim": {"full": [1.0], "other": [2.0]}}, "full") == ""


def test_error_ranking_is_spearman_inside_the_brain_whatever_the_gain():
    rng = np.random.default_rng(0)
    real = np.pad(rng.uniform(50, 100, (16, 16, 16)), 3)
    deviation, source = rng.uniform(0, 5, (2, *real.shape))
    synthetic, brain = real + deviation * rng.standard_normal(real.shape), real > 0
    scores = error_ranking(7 * synthetic, deviation, real, source)
    gain = np.linalg.lstsq(synthetic[brain][:, None], real[brain], rcond=None)[0]
    expected = stats.spearmanr(deviation[brain], abs(gain * synthetic - real)[brain])[0]
    assert scores["sd_spearman"] == pytest.approx(expected)
    assert abs(scores["gradient_spearman"]) < 0.1 < expected
    assert np.isnan(error_ranking(synthetic, 0 * deviation, real, source)["sd_spearman"])
    with pytest.raises(InputError, match="shape"):
        error_ranking(synthetic[1:], deviation, real, source)


def test_bad_input_is_refused(tmp_path, capsys):
    (tmp_path / "train").mkdir()
    given = [str(tmp_path), "--out", str(tmp_path / "out")]
    for main, arguments, message in (
        (ablations.main, given, "needs"),
        (draws.main, given, "needs"),
        (ablations.main, ["--table", str(tmp_path / "absent.json")], "not this benchmark's results"),
        (ablations.main, [*given, "--variants", "full", "other"], "no variant other"),
        (ablations.main, [*given, "--task", "t1+t2-flair"], "one source"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_list_option_takes_the_words_up_to_the_next_option():
    words = command.repeated_options(["a", "--list", "b", "c", "--one", "d", "e", "--list", "f"], ["--list"])
    assert " ".join(words) == "a --list b --list c --one d e --list f"
