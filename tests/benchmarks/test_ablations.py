import json
from dataclasses import replace

import numpy as np
import pytest
from phantoms import phantom, write_subject

torch = pytest.importorskip("torch")

from scipy import stats  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ptrt.benchmarks import ablations, command, downstream, held_out, segmenter  # noqa: E402
from ptrt.benchmarks.baselines import adversarial_update  # noqa: E402
from ptrt.benchmarks.paired_results import paired_tests  # noqa: E402
from ptrt.benchmarks.variants import variants_of  # noqa: E402
from ptrt.evaluation.uncertainty import error_ranking  # noqa: E402
from ptrt.model.architecture import Levels  # noqa: E402
from ptrt.runtime.catalogue.subjects import find_subjects  # noqa: E402
from ptrt.runtime.core.errors import InputError  # noqa: E402
from ptrt.runtime.core.tasks import PAPER_TASKS  # noqa: E402
from ptrt.training.batches import Batch, Part  # noqa: E402
from ptrt.training.dice import Dice  # noqa: E402
from ptrt.training.presets import PRESETS  # noqa: E402

CPU = torch.device("cpu")
GEOMETRY = {"shape": (120, 148, 12), "spacing": (1, 1, 9)}
NARROW = replace(PRESETS["small"], patch=48, cpu_batch=3).with_architecture(
    encoder=Levels((8, 16), down=(0, 1), up=(0,)), denoiser=Levels((4,), down=(0,), up=()), guide_width=4
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("phantoms")
    for seed, part in enumerate(("train", "train", "val")):
        write_subject(root / part, f"s{seed}", seed, ("t1", "t2", "flair", "seg"), **GEOMETRY)
    return root


@pytest.fixture(scope="module")
def ablated(data):
    def broken(*_):
        raise RuntimeError("out of luck")

    variants = variants_of(NARROW)
    variants = {"broken": replace(variants["full"], loss=broken), **variants}
    return ablations.run_ablations(data, data / "out", variants, 2, CPU)


def test_every_variant_is_scored_though_one_fails(ablated):
    assert ablated["variants"]["broken"] == {"error": "RuntimeError: out of luck"}
    for name, variant in variants_of(NARROW).items():
        result = ablated["variants"][name]
        assert result["skipped"] == 0
        for task in PAPER_TASKS:
            assert 0 < result["scores"][task.key]["mid_ssim"][0] < 100
            assert ("sd_spearman" in result["scores"][task.key]) == variant.sampled


def test_steps_cost_arithmetic_and_no_weights(ablated):
    costs = [ablated["variants"][name] for name in ("1-step", "2-step", "full", "10-step")]
    assert len({cost["parameters"] for cost in costs}) == 1
    assert all(np.diff([cost["gflop"] for cost in costs]) > 0)


def test_saved_results_print_the_same_tables(ablated, data, capsys):
    with pytest.raises(SystemExit, match="3"):
        ablations.main(["--table", str(data / "out" / "ablations.json")])
    assert capsys.readouterr().out == (data / "out" / "ablations.md").read_text(encoding="utf-8")


def test_the_paired_unit_is_the_subject_and_not_the_task(ablated):
    results = json.loads(json.dumps(ablated))
    for variant in results["variants"].values():
        for scores in variant.get("scores", {}).values():
            scores.update({name: 3 * values for name, values in scores.items()})
    tests = ablations.ablation_tables(results).split("| Minus full |")[1]
    assert "/3, p 0.250" in tests
    assert "/9," not in tests


def test_a_rerun_repeats_its_variant_and_keeps_the_others(ablated, data):
    again = ablations.run_ablations(data, data / "out", {"regression": variants_of(NARROW)["regression"]}, 2, CPU)
    assert again["variants"].keys() == ablated["variants"].keys()
    assert again["variants"]["regression"]["scores"] == ablated["variants"]["regression"]["scores"]


def test_every_variant_has_about_the_full_models_capacity():
    networks = [v.network(v.recipe.architecture) for v in variants_of(PRESETS["small"]).values()]
    sizes = [sum(map(torch.numel, network.parameters())) for network in networks]
    assert min(sizes) > 0.9 * max(sizes)


def test_a_model_that_copies_its_source_scores_as_the_source(data):
    class Copy(torch.nn.Linear):
        def forward(self, stack, task):
            return stack[:, 2:3]

    case = held_out.load_cases(find_subjects(data / "val")[0], NARROW.architecture)[0]
    maps = held_out.predict(Copy(1, 1), NARROW.architecture, case)
    np.testing.assert_array_equal(maps[0], case.slices.centres())
    assert held_out.score(replace(case, real=case.source), maps)["mid_ssim"] > held_out.score(case, maps)["mid_ssim"]


class Replayable(TorchDispatchMode):
    """Refuses the operations that read from or write to the host, which a CUDA graph cannot hold."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(name in str(func) for name in ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"))
        return func(*args, **(kwargs or {}))


def test_pix2pix_updates_its_generator_with_no_host_round_trip():
    variant = variants_of(NARROW)["pix2pix"]
    generator = variant.optimiser(variant.network(NARROW.architecture), NARROW)
    before, update = generator.model.head.weight.clone(), adversarial_update(generator)
    stack, task = torch.rand(2, 5, 48, 48), torch.tensor(2)
    target, peak = stack[:, :1], torch.ones(2, 1, 1, 1)
    part = Part(Batch(stack, target, target > 0, peak, 0 * target, peak < 0, task), Dice(2, CPU))
    with Replayable():
        update([part, part])
    assert (generator.model.head.weight - before).abs().max().item() == pytest.approx(2e-4, rel=0.01)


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


def test_the_segmenter_trains_without_one_contrast_at_most(data):
    slices, model = (
        segmenter.LabelledSlices(find_subjects(data / "train"), CPU),
        segmenter.Segmenter(NARROW.architecture.encoder),
    )
    torch.manual_seed(0)
    with Replayable():
        stacks, regions = slices.draw(48)
        segmenter.segmentation_loss(model(stacks[:2]), regions[:2])
    absent = stacks.amax((1, 3, 4)) == 0
    assert set(absent.sum(1).tolist()) == {0, 1}
    assert absent.any(0).all()
    flair, lesion = stacks[~absent[:, 2], 1, 2], regions[~absent[:, 2], 0] > 0
    assert flair[lesion].mean() > 1.3  # the labels were flipped with the images


@pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")
def test_a_perfect_synthesis_segments_as_the_real_scan_does(data, tmp_path, capsys):
    subjects, weights = downstream.labelled_subjects(data / "train"), tmp_path / "segmenter.safetensors"
    trained = segmenter.train_segmenter(subjects, 120, CPU, levels=Levels((16,), down=(1,), up=()))
    weights.write_bytes(segmenter.pack_segmenter(*trained))

    def synthesise(path, task):
        """Perfect, but for a FLAIR that shows another subject's lesion."""
        assert path.name == f"s2_{task.sources[0]}.nii.gz"
        return phantom(task.target, 0 if task.target == "flair" else 2, **GEOMETRY)

    results = downstream.score_downstream(data, weights, synthesise, "cpu")
    scores = results["scores"]
    assert scores["all real"]["whole_dice"][0] > 60
    assert scores["T2 from T1"] == scores["T1 from FLAIR"] == scores["all real"]
    assert scores["FLAIR from T2"]["whole_dice"] < scores["all real"]["whole_dice"]
    assert scores["no FLAIR"] != scores["all real"]
    (tmp_path / "saved.json").write_text(json.dumps(results))
    with pytest.raises(SystemExit, match="0"):
        downstream.main(["table", str(tmp_path / "saved.json")])
    assert "| no FLAIR |" in capsys.readouterr().out


def test_bad_input_is_refused(tmp_path, capsys):
    (tmp_path / "train").mkdir()
    for main, arguments in (ablations.main, []), (downstream.main, ["train"]):
        with pytest.raises(SystemExit, match="2"):
            main([*arguments, str(tmp_path), "--out", str(tmp_path / "out")])
        assert "needs" in capsys.readouterr().err
    for arguments, message in (
        (["--table", str(tmp_path / "absent.json")], "not this benchmark's results"),
        ([str(tmp_path), "--variants", "full", "other", "--out", str(tmp_path / "out")], "no variant other"),
    ):
        with pytest.raises(SystemExit, match="2"):
            ablations.main(arguments)
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_list_option_takes_the_words_up_to_the_next_option():
    words = command.repeated_options(["a", "--list", "b", "c", "--one", "d", "e", "--list", "f"], ["--list"])
    assert " ".join(words) == "a --list b --list c --one d e --list f"
