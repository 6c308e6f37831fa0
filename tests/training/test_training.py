import json
from itertools import product

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom, write_subject

torch = pytest.importorskip("torch")

from skimage.metrics import structural_similarity  # noqa: E402

from ptrt.model.checkpoint import load_model, unpack  # noqa: E402
from ptrt.model.prob_bbdm import ProbBBDM  # noqa: E402
from ptrt.runtime import InputError, OutputError  # noqa: E402
from ptrt.runtime.backends.weights import load_weights  # noqa: E402
from ptrt.runtime.catalogue.subjects import find_subjects  # noqa: E402
from ptrt.runtime.core.network import Network  # noqa: E402
from ptrt.runtime.core.tasks import ALL_TASKS  # noqa: E402
from ptrt.runtime.formats.volumes import read_scan  # noqa: E402
from ptrt.runtime.imaging.brain import find_brain  # noqa: E402
from ptrt.runtime.imaging.grid import Grid  # noqa: E402
from ptrt.training import losses, pool  # noqa: E402
from ptrt.training.batches import Sampler  # noqa: E402
from ptrt.training.budget import Budget  # noqa: E402
from ptrt.training.loop import train  # noqa: E402
from ptrt.training.optimiser import Optimiser  # noqa: E402
from ptrt.training.presets import PRESETS  # noqa: E402
from ptrt.training.subjects import DEPTH, load_block, split_subjects  # noqa: E402

CPU, TINY = torch.device("cpu"), PRESETS["small"].scaled(0.1)


def test_the_paper_s_split_is_by_subject_whatever_the_year_s_names(tmp_path):
    for number in range(1250):
        name, words = (f"BraTS2021_{number}", "_t1 _t2 _flair _t1ce _seg")
        if number % 2:
            name, words = f"BraTS-GLI-{number}-000", "-t1n -t2w -t2f -t1c -seg"
        (folder := tmp_path / "HGG" / name).mkdir(parents=True)
        for word in words.split():
            (folder / f"{name}{word}.nii.gz").touch()
    (tmp_path / "lonely_t1.nii.gz").touch()
    (tmp_path / "._hidden_t1.nii.gz").touch()
    split = split_subjects(tmp_path, PRESETS["paper"].split, list(ALL_TASKS))
    assert [len(part) for part in vars(split).values()] == [1000, 200, 50, 1]
    assert len({subject.name for part in vars(split).values() for subject in part}) == 1251


def test_a_patient_s_sessions_stay_on_one_side_and_a_resumed_run_keeps_its_split(tmp_path):
    for patient, session, suffix in product(range(10), "ab", ("T1w", "T2w")):
        (folder := tmp_path / f"sub-{patient}/ses-{session}/anat").mkdir(parents=True, exist_ok=True)
        (folder / f"sub-{patient}_ses-{session}_{suffix}.nii.gz").touch()
    split = split_subjects(tmp_path, (0.2, 0.1), list(ALL_TASKS))
    patients = [{subject.name.split("_")[0] for subject in part} for part in vars(split).values()]
    assert ([len(part) for part in patients], len(split.training)) == ([7, 2, 1, 0], 14)
    names = {part: [subject.name for subject in subjects] for part, subjects in vars(split).items()}
    assert split_subjects(tmp_path, (0.5, 0), list(ALL_TASKS), names) == split


def test_contrasts_on_different_grids_are_aligned_for_training(tmp_path):
    folder = write_subject(tmp_path, "a", kinds=("t1", "t2"), shape=(132, 156, 56), spacing=(1, 1, 2))
    before, t2 = load_block(find_subjects(tmp_path)[0], DEPTH).planes, nib.load(folder / "a_t2.nii.gz")
    nib.save(nib.Nifti1Image(np.asarray(t2.dataobj), t2.affine + 6 * np.eye(4, k=3)), folder / "a_t2.nii.gz")
    after = load_block(find_subjects(tmp_path)[0], DEPTH).planes
    assert 0 < np.abs(after - before)[:, 2][before[:, 2] > 0].mean(dtype=float) < 0.02


def test_a_subject_in_both_train_and_val_is_refused(tmp_path):
    for part in ("train", "val"):
        write_subject(tmp_path / part, "a", shape=(8, 8, 8))
    with pytest.raises(InputError, match="in both"):
        split_subjects(tmp_path, (0.1, 0), list(ALL_TASKS))


def test_mirrored_storage_gives_the_same_slices(tmp_path):
    folder = write_subject(tmp_path, "a")
    before = load_block(find_subjects(tmp_path)[0], DEPTH).planes
    nib.save(phantom("t2").as_reoriented([[0, -1], [1, -1], [2, 1]]), folder / "a_t2.nii.gz")
    assert np.array_equal(load_block(find_subjects(tmp_path)[0], DEPTH).planes, before)


def test_training_and_inference_see_the_same_input(tmp_path):
    folder = write_subject(tmp_path, "a", shape=(132, 156, 56), spacing=(1, 1, 2))
    sampler = Sampler(pool.Pool(find_subjects(tmp_path), DEPTH, CPU), TINY)
    trained_on = (
        sampler.plain(*torch.tensor([[0], [DEPTH // 2]]), TINY.architecture.tasks.index("t1-t2")).stack[0].numpy()
    )
    scan = read_scan(folder / "a_t1.nii.gz")
    stacks = Grid(scan, brain := find_brain(scan), Network((), 4, 8, 5, 2.0, True)).slices(brain).stacks
    twins = [stack[stack > 0] for stack in stacks if (stack > 0).sum() == (trained_on > 0).sum()]
    assert min(np.abs(twin - trained_on[trained_on > 0]).max() for twin in twins) < 0.002


def test_a_cohort_too_large_for_the_pool_rotates_through_it(phantom_cohort, monkeypatch):
    monkeypatch.setattr(pool, "CPU_POOL_BYTES", 40e6)
    rotating, seen = pool.Pool(find_subjects(phantom_cohort), DEPTH, CPU), set()
    for step in range(3, 63, 10):  # as on a GPU, which is looked at every ten steps, after a resume at step 3
        seen.update(rotating.levels[:, 0, 1].tolist())
        rotating._loading[0][1].result()
        rotating.refresh(step)
    rotating.close()
    assert (rotating.planes.nbytes <= 40e6, len(seen)) == (True, 5)


def test_a_run_resumes_where_it_stopped(phantom_cohort, tmp_path):
    def go(recipe, **budget):
        train(phantom_cohort, tmp_path, recipe, device="cpu", say=lambda line: None, **budget)
        return unpack(str(tmp_path / "resume.safetensors"))[0], load_model(str(tmp_path / "checkpoint.safetensors"))[1]

    first, _ = go(TINY, steps=4)
    with pytest.raises(OutputError, match="--resume"):
        go(TINY, steps=1)
    with pytest.raises(InputError, match="finished"):
        go(None)
    second, provenance = go(None, steps=1)
    assert provenance["steps"] == 5
    assert len(provenance["validation"]) == 9, "the tasks among T1, T2 and FLAIR, which is all that the cohort has"
    assert 0 < (first["0"] - second["0"]).norm() < 0.02 * first["0"].norm()
    assert [json.loads(line)["steps"] for line in (tmp_path / "log.jsonl").read_text().splitlines()] == [4, 5]
    assert (tmp_path / "samples.png").read_bytes().startswith(b"\x89PNG")


def test_fine_tuning_starts_from_the_named_task_s_own_weights(phantom_cohort, tmp_path, ptrt):
    options = ("--fine-tune", "bundled", "--from", "flair", "--steps", 1, "--device", "cpu", "--threads", 1)
    ptrt("train", phantom_cohort, "--out", "run", *options, cwd=tmp_path)
    (tuned, provenance), (bundled, origin) = load_weights(tmp_path / "run"), load_weights(None)
    assert provenance["started_from"] == origin
    stack, task = 0.8 + 0.4 * torch.rand(1, 5, 32, 32), bundled.architecture.tasks.index("flair-t1")
    assert torch.allclose(tuned(stack, torch.tensor(0)), bundled(stack, torch.tensor(task)), atol=0.02)

    with pytest.raises(InputError, match="another shape"):
        train(phantom_cohort, tmp_path / "other", TINY, start_from=tmp_path / "run", steps=1, say=lambda line: None)
    assert not (tmp_path / "other").exists()


def test_a_non_finite_step_is_counted_and_spoils_nothing():
    optimiser = Optimiser(model := ProbBBDM(TINY.architecture), TINY)
    optimiser.set_rate(1)
    optimiser.step(lambda: model(torch.full((1, 5, 16, 16), torch.nan), torch.tensor(0)).sum())
    assert optimiser.skipped == 1
    assert all(tensor.isfinite().all() for tensor in optimiser.tensors().values())


def test_budgets_and_rates():
    assert Budget(1000, second_limit=60, steps=10, seconds=45).spent == 0.75
    assert Budget(1000, steps=600).rate_share("muon") == pytest.approx(0.5)
    plateau = Budget(1000)
    for ssim in (70, 80, 79, 80, 78, 79):
        plateau.note_validation(ssim)
    assert plateau.rate_share("adam") == 0.5


def test_the_loss_s_ssim_is_scikit_image_s():
    a, b = np.random.default_rng(0).random((2, 40, 40)).cumsum(1) / 30
    found = losses.ssim_map(*(torch.from_numpy(image)[None, None] for image in (a, b))).mean()
    assert float(found) == pytest.approx(structural_similarity(a, b, data_range=1), abs=1e-9)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_trains_as_a_cuda_graph(preset, phantom_cohort, tmp_path):
    train(phantom_cohort, tmp_path, PRESETS[preset].scaled(0.25), steps=60, device="cuda", say=lambda line: None)
    provenance = load_model(str(tmp_path / "checkpoint.safetensors"))[1]
    assert (provenance["steps"], provenance["skipped"]) == (60, 0)
    assert provenance["validation"]["t1-t2"]["ssim"] > 50
