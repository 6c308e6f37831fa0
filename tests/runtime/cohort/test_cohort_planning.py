"""Which scans a cohort gets, from which sources and under which names. Planning reads no voxels."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from ptrt.runtime import BundleError, InputError, OutputError
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.cohort import Cohort
from ptrt.runtime.core.tasks import PAPER_TASKS
from ptrt.runtime.formats.nifti_writing import image_like

TINY = nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4))
SYNTHETIC = image_like(TINY, TINY.get_fdata(), "T2 from T1")


def lay_out(root, names, image=TINY):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(image, root / (name if name.endswith((".nii", ".gz", ".hdr")) else f"{name}.nii.gz"))
    return root


@pytest.fixture
def plan(tmp_path):
    return lambda names, **choices: Cohort(lay_out(tmp_path / "in", names), tmp_path / "out", **choices).plan


def made(plan):
    """Output to source, without suffixes."""
    pairs = ((case.output(target), case.scan.path.name) for case in plan.cases for target in case.targets)
    return {output.removesuffix(".nii.gz"): source.removesuffix(".nii.gz") for output, source in pairs}


def masks(plan):
    return {case.scan.path.as_posix(): case.problem or (case.mask and case.mask.name) for case in plan.cases}


def test_each_lacking_contrast_comes_from_the_best_source(plan):
    assert made(plan("a_t1 a_t2 b_t2 b_flair c_t1 c_flair d_flair e_t1 e_t2 e_flair")) == {
        "a_flair": "a_t2",
        "b_t1": "b_t2",
        "c_t2": "c_t1",
        "d_t1": "d_flair",
        "d_t2": "d_flair",
    }


@pytest.mark.parametrize(
    ("choices", "expected", "unserved"),
    [
        ({"source": "t1", "target": "flair"}, {"a_flair": "a_t1"}, [("b", "flair")]),
        ({"source": "t1"}, {"a_t2": "a_t1"}, [("b", "t2")]),
        ({"target": "t2"}, {"a_t2": "a_t1", "b_t2": "b_flair"}, []),
    ],
)
def test_a_named_task_runs_even_where_the_target_exists(plan, choices, expected, unserved):
    found = plan("a_t1 a_t2 a_flair b_flair", **choices)
    assert (made(found), found.unserved) == (expected, unserved)


def test_only_the_models_own_tasks_are_planned(plan, monkeypatch):
    bundle = Bundle()
    bundle.network = replace(bundle.network, tasks=PAPER_TASKS[:2])
    monkeypatch.setattr("ptrt.runtime.cohort.batch.Bundle", lambda folder: bundle)
    found = plan("a_t1 a_flair b_t2")
    assert (made(found), found.unserved) == ({"a_t2": "a_t1", "b_flair": "b_t2"}, [("b", "t1")])
    for choices in {"target": "t1"}, {"source": "flair"}:
        with pytest.raises(BundleError, match="choose from T1->T2, T2->FLAIR"):
            plan("", **choices)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("HGG/Brats18_X_1/Brats18_X_1_t1", "HGG/Brats18_X_1/Brats18_X_1_t2 HGG/Brats18_X_1/Brats18_X_1_flair"),
        ("BraTS20_001/BraTS20_001_flair.nii", "BraTS20_001/BraTS20_001_t1 BraTS20_001/BraTS20_001_t2"),
        ("BraTS-GLI-00001-000-t2w", "BraTS-GLI-00001-000-t1n BraTS-GLI-00001-000-t2f"),
        ("BraTS-GLI-00001-000-t1n", "BraTS-GLI-00001-000-t2w BraTS-GLI-00001-000-t2f"),
        ("p1_T1w", "p1_T2w p1_FLAIR"),
        ("p1/T2", "p1/T1 p1/FLAIR"),
        ("t1/p1 t2/p1", "p1_flair"),
        ("pair_t1.hdr", "pair_t2 pair_flair"),
        ("scan7", "scan7_t1 scan7_t2 scan7_flair"),
    ],
)
def test_results_are_spelt_as_their_sources_are(plan, given, expected):
    found = plan(given)
    assert list(made(found)) == expected.split()
    assert len(found.cases) == 1


def test_other_images_are_never_sources(plan, tmp_path):
    lay_out(tmp_path / "in", "A/A_t2", SYNTHETIC)
    found = plan(
        "A/A_t1 A/A_t1ce A/A_seg A/A_adc A/._A_flair A/A_flair_synth A/W39_Segm B/B-t1c C/t1 C/t2 C/flair C/dwi "
        "t1ce/D synthetic/E_t1 derivatives/F_t1 .trash/G_t1"
    )
    assert made(found) == {"A/A_t2": "A_t1", "A/A_flair": "A_t1"}
    assert {name.removesuffix(".nii.gz"): reason for name, reason in found.ignored} == {
        **dict.fromkeys(["A/A_t2", "A/A_flair_synth", "synthetic/E_t1"], "synthetic"),
        **dict.fromkeys(["A/A_t1ce", "B/B-t1c", "t1ce/D"], "contrast-enhanced"),
        **dict.fromkeys(["A/A_seg", "A/W39_Segm"], "a mask or label map"),
        **dict.fromkeys(["A/A_adc", "C/dwi"], "another image of a subject whose scans are named"),
    }


def test_bids_fills_in_each_session_and_keeps_entities(plan):
    a, b = "sub-01/ses-a/anat/sub-01_ses-a", "sub-01/ses-b/anat/sub-01_ses-b"
    found = plan(
        f"{a}_run-1_T1w {a}_run-2_T1w {a}_acq-3d_FLAIR {a}_ce-gad_T1w {a}_ce-gad_T2w {a}_part-phase_T1w {a}_PDw "
        f"{b}_T1w {b}_acq-hi_desc-preproc_T2w {b}_desc-synth_FLAIR sub-01/ses-b/func/sub-01_ses-b_task-x_bold "
        "sourcedata/x_t1 derivatives/other/sub-02/anat/sub-02_T1w"
    )
    assert made(found) == {
        f"{a}_run-1_desc-synth_T2w": "sub-01_ses-a_run-1_T1w",
        f"{a}_run-2_desc-synth_T2w": "sub-01_ses-a_run-2_T1w",
        f"{b}_acq-hi_desc-synth_FLAIR": "sub-01_ses-b_acq-hi_desc-preproc_T2w",
    }
    assert len(found.ignored) == 5


def test_two_scans_for_one_result_fail_that_case_alone(plan):
    assert masks(plan("a_t1.nii a_t1.nii.gz b_t1", source="t1")) == {
        "a_t1.nii": "a_t1.nii.gz would also give a_t2.nii.gz; keep one of the two",
        "b_t1.nii.gz": None,
    }


def test_a_mask_beside_a_scan_must_say_brain_and_name_its_subject(plan):
    assert masks(plan("a_t1 a_brain_mask a_t1_brainmask a1_t1 b_t1 b_mask c/t1 c/brainmask d/t1")) == {
        "a_t1.nii.gz": "a_t1_brainmask.nii.gz",
        "a1_t1.nii.gz": None,
        "b_t1.nii.gz": None,
        "c/t1.nii.gz": "brainmask.nii.gz",
        "d/t1.nii.gz": None,
    }


def test_a_mask_folder_serves_only_subjects_that_it_names_beyond_doubt(plan, tmp_path):
    folder = lay_out(tmp_path / "masks", "a_mask x/b_mask b_mask mask")
    found = masks(plan("a/a_t1 x/b_t1 y/b_t1 c/t1", mask=folder))
    assert (found["a/a_t1.nii.gz"], found["x/b_t1.nii.gz"]) == ("a_mask.nii.gz", "b_mask.nii.gz")
    assert "no brain mask" in found["y/b_t1.nii.gz"] and "no brain mask" in found["c/t1.nii.gz"]
    with pytest.raises(InputError, match="a brain mask for each subject"):
        plan("", mask=folder / "mask.nii.gz")


def test_bids_masks_match_by_entities(plan, tmp_path):
    one, two = "sub-1/anat/sub-1", "sub-2/anat/sub-2"
    folder = lay_out(
        tmp_path / "in/derivatives/bet",
        f"{one}_desc-brain_mask {one}_run-2_desc-brain_mask {two}_space-MNI_desc-brain_mask {two}_label-lesion_mask",
    )
    first, second, other = masks(plan(f"{one}_run-1_T1w {one}_run-2_T1w {two}_T1w", mask=folder)).values()
    assert (first, second) == ("sub-1_desc-brain_mask.nii.gz", "sub-1_run-2_desc-brain_mask.nii.gz")
    assert "no brain mask" in other


@pytest.mark.parametrize("out", ["in", ".", "in/a", "link", "linking", "elsewhere"])
def test_an_output_folder_with_real_scans_is_refused(tmp_path, out):
    lay_out(tmp_path, "in/a/a_t1 in/b/b_t1 elsewhere/deep/z_t2")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    (tmp_path / "linking").mkdir()
    (tmp_path / "linking/a").symlink_to(tmp_path / "in/a")
    with pytest.raises(OutputError, match="kept apart from real ones"):
        Cohort(tmp_path / "in", tmp_path / out, overwrite=True)


@pytest.mark.parametrize("name", ["summary.csv", "summary.html", "dataset_description.json"])
def test_someone_elses_summary_or_dataset_is_refused(plan, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(OutputError, match="did not"):
        plan("a_t1", overwrite=True)


@pytest.mark.parametrize(
    ("names", "choices", "message"),
    [
        ("", {}, "no such folder"),
        ("a_seg", {}, "holds no real T1, T2 or FLAIR scan .left out: a mask"),
        ("a_t2", {"source": "t1"}, "no subject has a source for T1->T2"),
        ("a_t1", {"source": "t1", "target": "t1"}, "two different contrasts"),
        ("a_t1", {"samples": 1}, "samples must be"),
        ("a_t1", {"shard": (3, 2)}, "no shard 3/2"),
        ("a_t1", {"shard": (0, 0)}, "no shard 0/0"),
    ],
)
def test_refusals(plan, names, choices, message):
    with pytest.raises(InputError, match=message):
        plan(names, **choices)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_split_the_plan_evenly_whichever_way_they_are_counted(tmp_path, first):
    root = lay_out(tmp_path / "in", " ".join(f"{name}_t1" for name in "abcdefg"))
    shards = [Cohort(root, tmp_path / "out", shard=(first + index, 3)).cases for index in range(3)]
    assert sorted(map(len, shards)) == [2, 2, 3]
    assert sorted(case.scan.subject for shard in shards for case in shard) == list("abcdefg")
