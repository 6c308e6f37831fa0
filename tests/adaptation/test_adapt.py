"""`ptrt adapt`, on generated brains whose contrast the bundled model does not draw."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from fake_gpu import FakeGpu, onnx_network
from fake_tensorrt import FakeTensorRT
from phantoms import phantom, write_subject

torch = pytest.importorskip("torch")

from safetensors import safe_open  # noqa: E402

from ptrt.adaptation import adapter, judging, learning  # noqa: E402
from ptrt.adaptation.judging import Judge, Scores  # noqa: E402
from ptrt.adaptation.site import read_site  # noqa: E402
from ptrt.evaluation.metrics import mid_slice_scores  # noqa: E402
from ptrt.runtime import Bundle, BundleError, Graph, InputError, OutputError, Synthesizer, Task  # noqa: E402
from ptrt.runtime.backends.base import Settings  # noqa: E402
from ptrt.runtime.backends.cuda import tensorrt  # noqa: E402
from ptrt.runtime.backends.reference import load_torch_model  # noqa: E402
from ptrt.runtime.bundle.profiles import open_bundle  # noqa: E402
from ptrt.runtime.cohort import Cohort  # noqa: E402

TASK = Task(("t1",), "t2")
SMALL = {"shape": (132, 156, 15), "spacing": (1, 1, 7)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_subject(tmp_path_factory.mktemp("site"), "Jane-Roe", 0, ("t1", "t2")).parent


@pytest.fixture(scope="module")
def adapted(site, tmp_path_factory):
    """The profile, and what was printed. So few steps may lose a lesion, so only SSIM decides here."""
    out, said = tmp_path_factory.mktemp("profile") / "our-site.profile", []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scores, "shortfall", lambda after, before: None if after.ssim > before.ssim else "no nearer")
        for name in ("SCORED_SLICES", "PLANTED_SLICES", "LESION_SLICES"):
            patch.setattr(judging, name, 2)
        patch.setattr(adapter, "CALIBRATION_SLICES", 3)
        adapter.adapt(site, out, steps=12, threads=1, say=said.append)
    return out, "\n".join(said)


def test_a_profile_improves_another_subject_in_int8_and_is_named(adapted, synthesizer):
    profile, said = adapted
    assert "slabs held out" in said and "T1->T2" in said and adapter.picture_path(profile).stat().st_size > 10_000
    source, real = phantom("t1", 7, **SMALL), phantom("t2", 7, **SMALL).get_fdata()
    with Synthesizer(profile=profile, backend="cpu") as own:
        before, after = (one.run(source, source="t1") for one in (synthesizer, own))
        other = own.run(source, source="t1", target="flair")
    scores = [mid_slice_scores(result.image.get_fdata(), real)["mid_ssim"] for result in (before, after)]
    assert scores[1] > scores[0] + 1
    assert (after.profile, after.adapted, after.graph, before.profile) == (profile.name, True, before.graph, None)
    assert not other.adapted and any("has no T1->FLAIR task" in note for note in other.notes)
    assert other.to_bytes() == synthesizer.run(source, source="t1", target="flair").to_bytes()


@pytest.mark.parametrize("path", [("cpu", "int8"), ("onnx-cpu", "int8"), ("cpu", "fp32")], ids="-".join)
@pytest.mark.parametrize("samples", [None, 2])
def test_every_back_end_follows_pytorch_s_profile(adapted, path, samples):
    source = phantom("t1", 7, shape=(132, 156, 6), spacing=(1, 1, 9))

    def made(backend, precision):
        with Synthesizer(profile=adapted[0], backend=backend, precision=precision) as synthesizer:
            return synthesizer.run(source, source="t1", samples=samples).image.get_fdata()

    expected = made("torch", "fp32")
    assert np.sqrt(np.mean((made(*path) - expected)[expected > 0] ** 2)) < 0.02 * expected.max()


@pytest.mark.parametrize(("rtx", "precision", "builds"), [(False, "fp16", 1), (False, "int8", 2), (True, "fp16", 2)])
def test_tensorrt_refits_its_engine_or_else_builds_the_profile_s_own(
    adapted, tmp_path, monkeypatch, rtx, precision, builds
):
    trt = FakeTensorRT(None, rtx=rtx, network_of=onnx_network)
    monkeypatch.setattr(tensorrt, "load_library", lambda: trt.library)
    for profile in (adapted[0], None, adapted[0]):
        trt.gpu = FakeGpu()
        with tensorrt.TensorRTBackend(
            open_bundle(None, profile), Settings(precision, batch=2, engines=tmp_path), trt.gpu
        ) as gpu:
            assert gpu.prove(TASK) > 35
    assert len(trt.builds) == builds


def test_it_is_one_small_file_that_names_its_bundle_and_no_patient(adapted, site):
    content = adapted[0].read_bytes()
    assert len(content) < 700_000 and b"Jane" not in content and site.name.encode() not in content
    with safe_open(adapted[0], "np") as stored:
        assert json.loads(stored.metadata()["ptrt_profile"])["bundle"] == Bundle().hash
    own, plain = (bundle.measured(Graph(TASK, "fused")) for bundle in (open_bundle(None, adapted[0]), Bundle()))
    assert own["agreement_db"] >= 40 and own["float_layers"] == plain["float_layers"]


def test_a_changed_profile_makes_a_cohort_redo_its_cases(adapted, tmp_path):
    write_subject(tmp_path / "in", "A", 3, ("t1",), **SMALL)
    renamed = shutil.copy(adapted[0], tmp_path / "renamed.profile")
    runs = [
        Cohort(tmp_path / "in", tmp_path / "out", fill="t2", profile=one).run() for one in (None, adapted[0], renamed)
    ]
    assert [len(outcome.made) for outcome in runs] == [1, 1, 0]
    assert (tmp_path / "out/summary.csv").read_text().rstrip().endswith("our-site.profile")


def test_mislabelled_and_foreign_scans_are_named_and_left_out(tmp_path):
    for seed, name in enumerate("ABC"):
        write_subject(tmp_path, name, seed, ("t1", "t2"))
    nib.save(phantom("t1", 0), tmp_path / "A/A_flair.nii.gz")
    nib.save(phantom("flair", 5), tmp_path / "B/B_flair.nii.gz")
    (tmp_path / "C/C_t1.nii.gz").rename(tmp_path / "C/C_flair.nii.gz")
    nib.save(phantom("seg", 1, **SMALL), tmp_path / "B/B_seg.nii.gz")
    said = []
    found = read_site(tmp_path, Bundle(), 1, said.append)
    assert all(any(f"{name}_flair" in line for line in said) for name in "ABC") and any(
        "B_seg" in line for line in said
    )
    assert {task.key for task in found.tasks} == {"t1-t2", "t2-t1"} and sorted(found.pool.names) == ["A", "B"]


@pytest.mark.parametrize("names", [["A"], ["A", "B_ses-1", "B_ses-2"]], ids=["slabs", "patients"])
def test_no_slice_both_teaches_and_judges(tmp_path, names):
    for seed, name in enumerate(names):
        write_subject(tmp_path, name, seed, ("t1", "t2"), **SMALL)
    found = read_site(tmp_path, Bundle(), 1, print)
    teaching, judging_ = found.pool.odds > 0, found.held_out[TASK]
    assert teaching.any() and judging_.any() and not (teaching & judging_).any()
    if len(names) > 1:
        sides = [{found.pool.names[slot][0] for slot in side.nonzero()[:, 0]} for side in (teaching, judging_)]
        assert sorted(map(sorted, sides)) == [["A"], ["B"]]


def test_rows_that_erase_lesions_are_not_kept_even_if_ssim_rises(real_data):
    bundle = Bundle()
    found, model, task = (
        read_site(real_data / "external", bundle, 1, print),
        load_torch_model(bundle),
        Task(("flair",), "t2"),
    )
    torch.manual_seed(0)
    judge, rows = Judge(found, learning.site_sampler(found, model), task), learning.rows_of(model, task)
    before = judge.scores(bundle, rows)[0]
    assert judge.planted > 30 and judge.real > 15 and before.planted_kept > judge.planted / 2
    rows["encoder.mean.task_weight"] -= 0.7 * (model.encoder.mean.weight.numpy() + rows["encoder.mean.task_weight"])
    faint = judge.scores(bundle, rows)[0]._replace(ssim=before.ssim + 1, psnr=before.psnr + 1)
    assert faint.shortfall(before) == "loses lesions"
    better = before._replace(ssim=before.ssim + 1)
    assert [one.shortfall(before) for one in (before, better, better._replace(invented=before.invented + 9))] == [
        "no nearer the real scans",
        None,
        "invents lesions",
    ]


def test_refusals_write_nothing(site, tmp_path, adapted, ptrt, paper_bundle):
    write_subject(tmp_path / "lone", "A", 0, ("t1",), **SMALL)
    assert "two real contrasts" in ptrt("adapt", tmp_path / "lone", "--out", tmp_path / "p", status=2).stderr
    with pytest.raises(InputError, match="no such folder"):
        adapter.adapt(tmp_path / "absent", tmp_path / "p")
    with pytest.raises(OutputError, match="--overwrite"):
        adapter.adapt(site, adapted[0])
    with pytest.raises(OutputError, match="is not a profile, so it is not replaced"):
        adapter.adapt(site, next(site.rglob("*_t1.nii.gz")), overwrite=True)
    with pytest.raises(BundleError, match="takes no profile"):
        adapter.adapt(site, tmp_path / "p", model=paper_bundle)
    with pytest.raises(BundleError, match="was made for the model"):
        Synthesizer(paper_bundle, profile=adapted[0])
    assert [path.name for path in tmp_path.iterdir()] == ["lone"]
