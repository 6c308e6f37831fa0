"""Further contrasts of one subject: what they add, and which are refused."""

import json
from io import BytesIO
from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import AXIS_ORDERS, coarse, phantom, tissue_map
from PIL import Image
from scipy import ndimage

from ptrt.runtime import InputError, OutputError
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, Task
from ptrt.runtime.formats.sources import read_source

pytestmark = pytest.mark.plain_install

GEOMETRY = (132, 156, 14), (1, 1, 8)
SCANS = {contrast: phantom(contrast, 0, *GEOMETRY) for contrast in CONTRASTS}
BRAIN = SCANS["t1"].get_fdata() > 0

BLOTCHES = 1000 + 3000 * ndimage.gaussian_filter(np.random.default_rng(7).normal(size=BRAIN.shape), (3, 3, 0))


def changed(contrast, change):
    return nib.Nifti1Image(change(SCANS[contrast].get_fdata(dtype="f4").copy()), SCANS[contrast].affine)


def slab(contrast, start, stop):
    return changed(contrast, lambda voxels: voxels * np.isin(np.arange(14), range(start, stop)))


@pytest.fixture(scope="module")
def t2_from(synthesizer):
    def run(first, **others):
        return synthesizer.run(SCANS[first], source=first, target="t2", others=others)

    return run


@pytest.fixture(scope="module")
def expected(t2_from):
    return t2_from("t1", flair=SCANS["flair"]).image.get_fdata()


@given(task=st.sampled_from(ALL_TASKS), order=st.randoms())
def test_a_task_is_the_same_whatever_the_order_of_its_sources(task, order):
    assert Task.of(order.sample(task.sources, len(task.sources)), task.target) == Task.from_key(task.key) == task


def test_the_default_target_is_never_a_source_and_never_t1c():
    default = Bundle().network.default_target
    assert [default(sources) for sources in (["t1"], ["t1c"], ["t1", "t2"], ["flair", "t1"])] == [
        "t2",
        "t2",
        "flair",
        "t2",
    ]
    assert default(["t1", "t2", "flair"]) is None
    assert len(set(ALL_TASKS)) == 28


def test_the_order_of_the_scans_changes_nothing(t2_from):
    orders = list(permutations(("t1", "flair", "t1c")))[::2]
    results = [t2_from(first, **{other: SCANS[other] for other in others}) for first, *others in orders]
    assert [result.sources for result in results] == orders
    assert {result.graph.split(".")[0] for result in results} == {"t1+flair+t1c-t2"}
    assert all(np.array_equal(result.image.dataobj, results[0].image.dataobj) for result in results)


def test_a_lesion_that_only_the_flair_shows_reaches_the_t2(t2_from, expected):
    x, y, z = np.ogrid[: BRAIN.shape[0], : BRAIN.shape[1], : BRAIN.shape[2]]
    spot = (np.hypot(x - 95, y - 100) < 4) & (z == 7) & (tissue_map(0, *GEOMETRY) == 3)
    assert spot.sum() > 30
    made = t2_from("t1", flair=changed("flair", lambda voxels: voxels * (1 + 0.8 * spot))).image.get_fdata()
    assert made[spot].mean() > 1.15 * expected[spot].mean()


def test_storage_gain_and_a_skull_of_a_further_source_change_nothing(t2_from, expected):
    skull = np.random.default_rng(0).rayleigh(30, BRAIN.shape) + 3000 * ndimage.binary_dilation(BRAIN, iterations=5)
    for flair in (
        SCANS["flair"].as_reoriented(AXIS_ORDERS[29]),
        changed("flair", lambda v: np.where(BRAIN, 4 * v, skull.astype("f4"))),
    ):
        assert np.array_equal(t2_from("t1", flair=flair).image.dataobj, expected)


def test_where_the_leading_source_ends_the_others_make_the_rest(t2_from, expected):
    lower = np.arange(BRAIN.shape[2]) < 8
    result = t2_from("flair", t1=changed("t1", lambda voxels: voxels * lower))
    made = result.image.get_fdata()
    assert np.array_equal(made > 0, BRAIN)
    assert np.array_equal(made[..., 8:], t2_from("flair").image.get_fdata()[..., 8:])
    assert compare(expected, made, BRAIN & (np.arange(BRAIN.shape[2]) < 7)).decibels > 28
    assert any("the T1 covers 6" in note for note in result.notes)


def test_a_slab_given_first_gives_the_whole_brain_or_says_that_its_grid_cannot(synthesizer, t2_from):
    lower, options = slab("t1", 0, 8), {"others": {"flair": SCANS["flair"]}}
    made = synthesizer.run(lower, source="t1", **options).image.get_fdata()
    assert np.array_equal(made > 0, BRAIN)
    assert np.array_equal(made[..., 8:], t2_from("flair").image.get_fdata()[..., 8:])
    notes = synthesizer.run(lower.slicer[:, :, :8], source="t1", **options).notes
    assert any("the result's grid holds only 6" in note for note in notes)


def test_in_a_set_with_one_mask_a_first_scan_that_alone_is_out_of_line_is_the_one_moved(synthesizer):
    t1c = coarse("t1c").get_fdata()
    shifted = nib.Nifti1Image(np.roll(t1c, 2, 0).clip(min=1) * (t1c > 0), coarse("t1c").affine)
    others = [(contrast, read_source(coarse(contrast))) for contrast in ("t1", "flair")]
    job = synthesizer.prepare(read_source(shifted), source="t1c", others=others)
    assert [len(placed.moves) for placed in job.scans] == [1, 0, 0]


def test_where_a_further_source_ends_the_rest_is_made_without_it(t2_from, expected):
    made = t2_from("t1", flair=slab("flair", 0, 8)).image.get_fdata()
    assert np.array_equal(made[..., 8:], t2_from("t1").image.get_fdata()[..., 8:])
    assert compare(expected, made, BRAIN & (np.arange(14) < 7)).decibels > 28


def test_a_part_that_was_masked_out_of_a_further_source_is_made_without_it(t2_from):
    bite = np.pad(np.ones((40, 40, 3), bool), [(0, 92), (60, 56), (5, 6)])
    result = t2_from("t1", flair=changed("flair", lambda voxels: np.where(bite, np.nan, voxels)))
    inner = ndimage.binary_erosion(bite, np.ones((9, 9, 1)))
    assert np.array_equal(result.image.get_fdata()[inner], t2_from("t1").image.get_fdata()[inner])
    assert any("the FLAIR covers 9" in note for note in result.notes)


@settings(max_examples=8)
@given(flair_ends=st.integers(6, 14), t1c_starts=st.integers(0, 8))
def test_each_part_is_made_once_and_by_no_source_that_lacks_much_of_it(synthesizer, flair_ends, t1c_starts):
    scans = {"flair": slab("flair", 0, flair_ends), "t1c": slab("t1c", t1c_starts, 14)}
    others = [(contrast, read_source(scan)) for contrast, scan in scans.items()]
    job = synthesizer.prepare(read_source(SCANS["t1"]), source="t1", others=others)
    passes = job.passes(Task.of(job.sources, "t2"), synthesizer.bundle.network)
    whole, *shown = (placed.slices.mask for placed in job.scans)
    assert np.array_equal(sum(slices.mask.astype(int) for _, slices in passes), whole)
    for contrast, mask in zip(scans, shown, strict=True):
        used = sum(slices.mask for task, slices in passes if contrast in task.sources) > 0
        assert not (mask > used).any() and (used > mask).sum() <= 0.01 * whole.sum()


@pytest.mark.parametrize("damaged", ["t1", "flair"])
def test_a_region_of_nan_is_refused_and_one_of_zeros_is_a_doubt(synthesizer, damaged):
    def run(value):
        block = np.pad(np.ones((20, 20, 3), bool), [(30, 82), (60, 76), (5, 6)])
        scans = SCANS | {damaged: changed(damaged, lambda voxels: np.where(block, np.float32(value), voxels))}
        return synthesizer.run(scans["t1"], source="t1", others={"flair": scans["flair"]})

    with pytest.raises(InputError, match=r"about (8|9|10) mL inside the brain is NaN"):
        run(np.nan)
    [doubt] = [doubt for doubt in run(0).doubts if "inside the brain is blank" in doubt]
    assert doubt.startswith(f"the {damaged.upper()}: about ")


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({"t1": SCANS["t1c"]}, "give each contrast once"),
        ({"t1c": SCANS["t1"]}, "is the same image"),
        ({"t2": SCANS["t2"]}, "is already T2"),
        ({"ct": SCANS["t2"]}, "no contrast 'ct'"),
        ({"flair": changed("flair", lambda voxels: voxels * (np.arange(14) == 7))}, "covers only"),
        ({"flair": changed("flair", lambda voxels: (BLOTCHES * BRAIN).astype("f4"))}, "does not line up"),
        ({"flair": changed("flair", np.sign)}, "mask or label map"),
        (dict.fromkeys(("t1c", "t2", "flair"), SCANS["t2"]), "at most 3"),
    ],
)
def test_sources_that_cannot_go_together_are_refused(t2_from, others, cause):
    with pytest.raises(InputError, match=cause):
        t2_from("t1", **others)


def test_t1c_is_made_only_when_asked_and_says_that_it_is_a_guess(synthesizer):
    options = {"source": "t1", "others": {contrast: SCANS[contrast] for contrast in ("t2", "flair")}}
    with pytest.raises(InputError, match="--to t1c"):
        synthesizer.run(SCANS["t1"], **options)
    result = synthesizer.run(SCANS["t1"], target="T1ce", **options)
    description = b"ptrt synthetic T1c from T1+T2+FLAIR; enhancement is a guess; not for diagnosis"
    assert (result.target, result.image.header["descrip"]) == ("t1c", description)
    assert any("is a guess" in note for note in result.report()["notes"])


def test_the_deviation_comes_from_the_same_pass(synthesizer, expected):
    result = synthesizer.run(SCANS["t1"], source="t1", others=[("flair", SCANS["flair"])], sd=True)
    assert np.array_equal(result.image.dataobj, expected)
    drawn = synthesizer.run(SCANS["t1"], source="t1", others=[("flair", SCANS["flair"])], samples=3).deviation
    own, drawn = result.deviation.get_fdata(), drawn.get_fdata()
    assert np.array_equal(own > 0, BRAIN)
    assert np.median(own[BRAIN] / drawn[BRAIN]) == pytest.approx(1, abs=0.25)
    with pytest.raises(InputError, match="choose one"):
        synthesizer.run(SCANS["t1"], source="t1", sd=True, samples=2)


def test_the_command_takes_further_scans_by_name_or_by_word(ptrt, tmp_path, t2_from):
    for contrast, name in (("t1", "t1.nii.gz"), ("flair", "a=b_flair.nii.gz"), ("t1c", "third.nii")):
        nib.save(SCANS[contrast], tmp_path / name)
    others = ("--with", "a=b_flair.nii.gz", "--with", "T1ce=third.nii", "--backend", "cpu")
    extras = ("--sd", "--report", "r.json", "--preview", "p.png")
    assert "T1 + FLAIR + T1c -> T2" in ptrt("synth", "t1.nii.gz", "t2.nii.gz", *others, *extras, cwd=tmp_path).stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["source"], report["sources"]) == ("t1", ["t1", "flair", "t1c"])
    by_api = t2_from("t1", flair=SCANS["flair"], t1c=SCANS["t1c"]).image
    assert np.array_equal(nib.load(tmp_path / "t2.nii.gz").dataobj, by_api.dataobj)
    assert nib.load(tmp_path / "t2_sd.nii.gz").shape == BRAIN.shape
    assert "pass --to flair" in ptrt("synth", "t1.nii.gz", "flair.nii.gz", status=2, cwd=tmp_path).stderr


def test_zeros_that_pad_a_source_with_another_background_are_not_tissue(t2_from):
    lower = np.arange(BRAIN.shape[2]) < 8
    padded = changed("flair", lambda voxels: (voxels - 5000) * lower)
    assert any("the FLAIR covers 6" in note for note in t2_from("t1", flair=padded).notes)


def test_a_preview_shows_a_source_of_another_grid_as_it_was_placed(t2_from):
    results = [t2_from("t1", flair=flair) for flair in (SCANS["flair"], SCANS["flair"].slicer[4:, 3:])]
    pictures = [np.asarray(Image.open(BytesIO(result.preview())), float) for result in results]
    assert np.abs(pictures[0] - pictures[1]).mean() < 2


def test_no_output_replaces_a_further_source_or_its_sidecar(t2_from, tmp_path):
    nib.save(SCANS["flair"], flair := tmp_path / "flair.nii")
    (sidecar := tmp_path / "flair.json").write_text("{}")
    result, before = t2_from("t1", flair=flair), flair.read_bytes()
    for places in ({"path": flair}, *({"path": tmp_path / "t2.nii", "report": taken} for taken in (flair, sidecar))):
        with pytest.raises(OutputError, match="also an input"):
            result.save(**places, overwrite=True)
    assert (flair.read_bytes(), len(list(tmp_path.iterdir()))) == (before, 2)
