"""Which scans a cohort gets, from which sources and under which names. Planning reads no voxels."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layouts import TINY, WHOLE, lay_out

from ptrt.runtime import BundleError, InputError, OutputError
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.masks import Masks
from ptrt.runtime.cohort import Cohort
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, PAPER_TASKS

ELSEWHERE = nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.diag([1, 1, 5, 1]))


@pytest.fixture(autouse=True)
def tasks(monkeypatch):
    """Sets the model's tasks, which are all of them at first."""
    bundle = Bundle()
    monkeypatch.setattr("ptrt.runtime.cohort.batch.open_bundle", lambda *_: bundle)

    def choose(tasks):
        bundle.network = replace(bundle.network, tasks=tasks)

    choose(ALL_TASKS)
    return choose


@pytest.fixture
def plan(tmp_path):
    return lambda names, **choices: Cohort(lay_out(tmp_path / "in", names), tmp_path / "out", **choices).plan


def made(plan):
    """Output to sources, without suffixes."""
    return {
        case.output(target).removesuffix(".nii.gz"): " ".join(scan.stem for scan in case.scans)
        for case in plan.cases
        for target in case.targets
    }


def gaps(plan):
    return [gap[:2] for gap in plan.unserved]


def masks(plan):
    return {case.scan.path.as_posix(): case.problem or (case.mask and case.mask.name) for case in plan.cases}


def test_each_lacking_contrast_comes_from_all_that_the_subject_has(plan):
    found = plan("a_t1 a_t2 b_t2 b_flair b_t1ce c_t1 c_flair d_t1ce e_t1 e_t2 e_flair")
    assert made(found) == {
        "a_flair": "a_t2 a_t1",
        "b_t1": "b_t2 b_flair b_t1ce",
        "c_t2": "c_t1 c_flair",
        **dict.fromkeys(["d_t1", "d_t2", "d_flair"], "d_t1ce"),
    }
    assert (found.without_t1c, found.unserved) == (["a", "c", "e"], [])


@pytest.mark.parametrize(
    ("choices", "expected", "unserved"),
    [
        ({"source": "t1", "target": "flair"}, {"a_flair": "a_t1"}, [("b", "flair")]),
        ({"source": "t1"}, {"a_t2": "a_t1"}, [("b", "t2")]),
        ({"target": "t2"}, {"a_t2": "a_t1 a_flair", "b_t2": "b_flair"}, []),
        ({"fill": "T1CE, t2"}, {"a_t1ce": "a_t1 a_t2 a_flair", "b_t1ce": "b_flair", "b_t2": "b_flair"}, []),
        ({"fill": ["t1c"], "source": "t2"}, {"a_t1ce": "a_t2"}, [("b", "t1c")]),
    ],
)
def test_named_tasks_run_for_everyone_and_fill_where_lacking(plan, choices, expected, unserved):
    found = plan("a_t1 a_t2 a_flair b_flair", **choices)
    assert (made(found), gaps(found)) == (expected, unserved)


def test_a_model_with_single_sources_says_what_it_leaves_out(plan, tasks):
    tasks(PAPER_TASKS[:2])
    found = plan("a_t1 a_flair b_t2")
    assert (made(found), gaps(found)) == ({"a_t2": "a_t1", "b_flair": "b_t2"}, [("b", "t1")])
    assert found.cases[0].left_out == (("a_flair.nii.gz", "the model has no T1+FLAIR->T2 task"),)
    for choices in {"target": "t1"}, {"source": "flair"}, {"fill": "t1c"}:
        with pytest.raises(BundleError, match="choose from T1->T2, T2->FLAIR"):
            plan("", **choices)


def test_each_scan_gets_the_mask_on_its_own_grid(plan, tmp_path):
    lay_out(tmp_path / "in", "a_t1 c_t1", ELSEWHERE)
    found = plan("a_flair a_flair_brain_mask b_t1 b_flair b_flair_brain_mask c_flair c_brain_mask")
    assert made(found) == {f"{name}_t2": f"{name}_t1 {name}_flair" for name in "abc"}
    assert [[mask and mask.name.removesuffix(".nii.gz") for mask in case.masks] for case in found.cases] == [
        [None, "a_flair_brain_mask"],
        ["b_flair_brain_mask", "b_flair_brain_mask"],
        [None, "c_brain_mask"],
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(CONTRASTS), st.booleans(), min_size=1))
def test_every_scan_is_used_whatever_its_grid(tmp_path_factory, grids):
    root, masks = tmp_path_factory.mktemp("exam"), lay_out(tmp_path_factory.mktemp("masks"), "a_mask")
    for contrast, elsewhere in grids.items():
        lay_out(root, f"a_{contrast}", ELSEWHERE if elsewhere else TINY)
    cases = Cohort(root, root / "out", fill=CONTRASTS, mask=masks).cases
    assert sorted(target for case in cases for target in case.targets) == sorted({*CONTRASTS} - grids.keys())
    for case in cases:
        assert sorted(scan.contrast for scan in case.scans) == sorted(grids) and not case.left_out


def test_a_contrast_that_lies_there_unread_is_not_made(plan):
    found = plan("a_t1 a_t2.mnc b_t1 b_t2.nrrd b_flair c_t1.PAR")
    assert made(found) == {"a_flair": "a_t1"}
    assert gaps(found) == [("a", "t2"), ("c", "t1"), ("c", "t2"), ("c", "flair")]
    assert "a_t2.mnc is one, but is not used: ptrt does not read MINC" in found.unserved[0].reason
    assert [name for name, _ in found.cases[0].left_out] == ["a_t2.mnc"]


@pytest.mark.parametrize(
    "names",
    [
        "A/A_t1 A/A_series7",
        "A/foo_t1 A/bar_t2",
        "A/x1_t1_se A/x2_t1_se A/x3_t2_tse",
        "A_5_t1_se A_7_t2_tse B_t1 B_t2",
        "A_t1 A_hires_t2 B_t1 B_t2",
        "x/A_t1 y/A_t2",
        "A/s1/t1 A/s2/t2",
        "A/scan1 A/scan2",
        "P_pre_T1 P_pre_T2 P_post_T1",
    ],
)
def test_a_contrast_that_may_lie_there_is_not_made(plan, names):
    found = plan(names, fill="t2")
    assert not found.cases and found.unserved
    assert all("may be one" in gap.reason and "; " in gap.reason for gap in found.unserved)
    assert plan(names, target="t2").cases


@pytest.mark.parametrize(
    "names",
    [
        "a_t1 b_t2",
        "A/t1 B/t2",
        "site/A/A_t1 site/B/B_t2",
        "site/a_t1 site/b_t1 site/b_t2",
        "A/A_visit1_t1 A/A_visit2_t2",
        "A/visit1/A_t1 A/visit2/A_t2",
        "x/sub-1_T1w x/sub-2_T2w",
        "A/A_t1 A/A_lesion",
        " ".join(f"c/c_{at}_{('t1_se', 't2_tse')[at % 2]}" for at in range(8)),
    ],
)
def test_subjects_that_are_plainly_apart_are_filled_in(plan, names):
    found = plan(names)
    assert found.cases and not found.unserved


def test_a_silent_series_holds_back_only_what_its_timing_allows(plan, tmp_path):
    pytest.importorskip("pydicom")
    from dicom_series import T2_TAGS, write_exam

    write_exam(tmp_path / "in/A", {"a": (TINY, T2_TAGS), "b": (TINY, {"ScanningSequence": "RM"})})
    found = plan("")
    assert (made(found), gaps(found)) == ({"A/flair": "a"}, [("A", "t1")])


@pytest.mark.parametrize(("folder", "line"), [("in", "A/t1_se_10.nii.gz"), ("out", "*/*_10.*")])
def test_a_tie_fails_until_one_scan_is_listed(plan, tmp_path, folder, line):
    [case] = plan("A/t1_se_10 A/t1_se_2 A/t2_tse_3").cases
    assert "is a T1, and so is A/t1_se_2.nii.gz; list the one to leave out in ptrt-ignore.txt" in case.problem
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / "ptrt-ignore.txt").write_text(f"{line}\n")
    found = plan("")
    assert (made(found), found.cases[0].problem) == ({"A/flair": "t2_tse_3 t1_se_2"}, None)
    assert not plan("", layout="nnunet").cases[0].problem


def test_a_slab_does_not_give_the_grid(plan, tmp_path):
    lay_out(lay_out(tmp_path / "in", "a_t1 b_t1 b_t2", WHOLE), "a_t2", WHOLE.slicer[:, :, :2])
    assert made(plan("")) == {"a_flair": "a_t1 a_t2", "b_flair": "b_t2 b_t1"}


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
        ("A_T2_FLAIR", "A_T1 A_T2"),
        ("A-t1c", "A-t1n A-t2w A-t2f"),
        ("A_T1_post", "A_t1 A_t2 A_flair"),
        ("sub-1_ce-gad_T1w", "sub-1_T1w sub-1_T2w sub-1_FLAIR"),
        ("P/5_t1_mprage_sag", "P/t2 P/flair"),
        ("scan7", "scan7_t1 scan7_t2 scan7_flair"),
    ],
)
def test_results_are_spelt_as_their_sources_are(plan, given, expected):
    found = plan(given)
    assert list(made(found)) == expected.split()
    assert len(found.cases) == 1


def test_bids_fills_in_each_session_and_keeps_entities(plan):
    a, b, c = "sub-01/ses-a/anat/sub-01_ses-a", "sub-01/ses-b/anat/sub-01_ses-b", "sub-02/anat/sub-02"
    found = plan(
        f"{a}_run-1_T1w {a}_run-2_T1w {a}_run-1_FLAIR {a}_run-2_FLAIR {a}_part-phase_T1w {a}_PDw "
        f"{b}_T1w {b}_ce-gad_T1w {b}_acq-hi_desc-preproc_T2w {b}_desc-synth_FLAIR {c}_acq-gad_run-1_T1w "
        "sub-01/ses-b/func/sub-01_ses-b_task-x_bold sourcedata/x_t1 derivatives/other/sub-02/anat/sub-02_T1w",
        fill="t1c,t2,flair",
    )
    runs = {run: f"sub-01_ses-a_run-{run}_T1w sub-01_ses-a_run-{run}_FLAIR" for run in (1, 2)}
    assert made(found) == {
        **{f"{a}_run-{run}_desc-synth_T2w": sources for run, sources in runs.items()},
        **{f"{a}_ce-synth_run-{run}_desc-synth_T1w": sources for run, sources in runs.items()},
        f"{b}_acq-hi_desc-synth_FLAIR": "sub-01_ses-b_acq-hi_desc-preproc_T2w sub-01_ses-b_T1w sub-01_ses-b_ce-gad_T1w",
        **{f"{c}_run-1_desc-synth_{suffix}": "sub-02_acq-gad_run-1_T1w" for suffix in ("T2w", "FLAIR")},
    }
    assert len(found.ignored) == 4


def test_each_scan_meets_only_its_own_subject_s_masks(plan, monkeypatch):
    fit, tried = Masks._fit, []
    monkeypatch.setattr(Masks, "_fit", lambda *arguments: tried.append(1) or fit(*arguments))
    found = plan(" ".join(f"s{index}_t1 s{index}_brain_mask" for index in range(30)))
    assert len({case.mask for case in found.cases}) == 30 and len(tried) <= 60


def test_two_scans_for_one_result_fail_that_case_alone(plan):
    assert masks(plan("a_t1.nii a_t1.nii.gz b_t1", source="t1")) == {
        "a_t1.nii": "a_t1.nii.gz would also give a_t2.nii.gz; "
        "list one in ptrt-ignore.txt, in the input or output folder",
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


def test_a_mask_may_be_named_after_its_subject_s_folder(plan, tmp_path):
    folder = lay_out(tmp_path / "masks", "A_mask visit_mask t1_mask")
    found = masks(plan("A/t1 B/t1 x/visit/t1 y/visit/t1", mask=folder))
    assert found.pop("A/t1.nii.gz") == "A_mask.nii.gz"
    assert ["no brain mask" in reason for reason in found.values()] == [True] * 3


def test_a_mask_is_either_used_or_listed_as_not_used(plan, tmp_path):
    lay_out(tmp_path / "in", "a_t1").joinpath("ptrt-ignore.txt").write_text("b_brain_mask.nii.gz")
    found = plan("a_brain_mask b_t1 b_brain_mask")
    assert masks(found) == {"a_t1.nii.gz": "a_brain_mask.nii.gz", "b_t1.nii.gz": None}
    assert found.ignored == [("b_brain_mask.nii.gz", "listed in ptrt-ignore.txt")]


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
        ("a_seg", {}, "holds no real T1, T1c, T2 or FLAIR scan .left out: a mask"),
        ("a_t2", {"source": "t1"}, "no subject has a source for T2 .a: it has no T1"),
        ("a_t1", {"source": "t1", "target": "t1"}, "two different contrasts"),
        ("a_t1", {"fill": "t2,adc"}, "no contrast 'adc'"),
        ("a_t1", {"fill": ""}, "names no contrast"),
        ("a_t1", {"fill": "t2", "target": "t2"}, "choose one"),
        ("a_t1", {"samples": 0}, "samples must be"),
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
    assert sorted(case.scan.stem[0] for shard in shards for case in shard) == list("abcdefg")
