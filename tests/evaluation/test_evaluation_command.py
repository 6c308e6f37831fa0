"""`ptrt eval` from folders to report."""

import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom, write_subject
from PIL import Image
from scipy import ndimage

from ptrt.evaluation.lesions import lesion_scores
from ptrt.evaluation.metrics import Comparison
from ptrt.evaluation.pictures import worst_cases
from ptrt.evaluation.report import FILES, summary_lines, write_report
from ptrt.evaluation.study import evaluate_folders
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tables import write_csv
from ptrt.runtime.imaging.pictures import CAPTION_HEIGHT, picture_grid

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")

GEOMETRY = {"shape": (44, 52, 20), "spacing": (3, 3, 6)}
SUBJECTS = ["=1+1", "<b>&x", "c", "d", "e", "f"]
BLURS = {"sharp": 0.5, "soft": 1.0, "smeared": 2.0}


def voxels(kind, seed=0):
    return np.asanyarray(phantom(kind, seed, **GEOMETRY).dataobj).astype(np.float32)


def save(path, array, shift=0.0):
    affine = phantom(**GEOMETRY).affine
    affine[0, 3] += shift
    image = nib.Nifti1Image(array, affine)
    image.header["descrip"] = "Jane Doe"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Stored in another axis order than the real scans, which must not matter.
    nib.save(image.as_reoriented([[1, -1], [0, -1], [2, 1]]), path)


def blurred(seed, sigma):
    return ndimage.gaussian_filter(voxels("t2", seed), (sigma, sigma, 0)) / 300


def read_csv(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("cohort")
    for seed, subject in enumerate(SUBJECTS):
        write_subject(root / "real", subject, seed, ("t2", "seg"), **GEOMETRY)
        for method, sigma in BLURS.items():
            save(root / method / f"{subject}_t2_synth.nii.gz", blurred(seed, sigma))
    return root


@pytest.fixture(scope="module")
def report(cohort, ptrt):
    done = ptrt("eval", cohort / "real", *(cohort / method for method in BLURS), "--worst", 1, cwd=cohort)
    assert "18 scored, 0 failed, 0 not paired" in done.stdout
    assert not done.stderr
    return cohort / "ptrt-eval"


def test_the_tables_hold_the_scores_and_tests(report):
    assert {path.name for path in report.iterdir()} == set(FILES)
    results = json.loads((report / "results.json").read_text())
    expected = Comparison(blurred(2, 1.0), voxels("t2", 2), voxels("seg", 2)).scores()
    expected |= lesion_scores(blurred(2, 1.0), voxels("t2", 2), voxels("seg", 2), phantom(**GEOMETRY).affine)
    assert (expected["lesions"], expected["lesions_kept"]) == (1, 1)
    for rows in results["cases"], read_csv(report / "scores.csv"):
        (row,) = (row for row in rows if (row["method"], row["subject"]) == ("soft", "c"))
        assert {score: float(row[score]) for score in expected} == pytest.approx(expected)
    means = {row["method"]: float(row["mean"]) for row in read_csv(report / "summary.csv") if row["score"] == "detail"}
    assert means["soft"] == pytest.approx(np.mean([c["detail"] for c in results["cases"] if c["method"] == "soft"]))
    overall, *pairwise = (row for row in read_csv(report / "tests.csv") if row["score"] == "brain_ssim")
    assert (overall["test"], float(overall["p"])) == ("friedman", pytest.approx(np.exp(-6)))
    assert [float(row["p_holm"]) for row in pairwise] == [3 * 2 / 64] * 3


def test_the_report_is_inert_self_contained_and_private(report, cohort):
    assert "'=1+1" in {row["subject"] for row in read_csv(report / "scores.csv")}
    page = (report / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;&amp;x" in page
    assert "<b>&x" not in page
    assert "<script" not in page
    assert page.count('<figure class="plot">') == 19
    assert "Bright lesions invented" in page
    assert all(link.startswith(("#", "data:image/png")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    for name in FILES:
        text = (report / name).read_text(encoding="utf-8")
        assert "Jane" not in text
        assert str(cohort) not in text


def test_a_report_is_replaced_only_on_request(cohort, tmp_path, ptrt):
    (tmp_path / "scores.csv").write_text("mine")
    arguments = "eval", cohort / "real", cohort / "soft", "--out", tmp_path
    assert "--overwrite" in ptrt(*arguments, status=2).stderr
    assert (tmp_path / "scores.csv").read_text() == "mine"
    ptrt(*arguments, "--overwrite")
    assert (len(read_csv(tmp_path / "scores.csv")), read_csv(tmp_path / "tests.csv")) == (6, [])


def test_bad_pairs_are_named_and_the_rest_scored(cohort, tmp_path, ptrt):
    folder = shutil.copytree(cohort / "soft", tmp_path / "gan")
    (folder / "c_t2_synth.nii.gz").write_bytes((folder / "c_t2_synth.nii.gz").read_bytes()[:2000])
    save(folder / "d_t2_synth.nii.gz", voxels("t2")[1:])
    save(folder / "e_t2_synth.nii.gz", voxels("t2"), shift=2)
    (folder / "f_t2_synth.nii.gz").rename(folder / "g_t2_synth.nii.gz")
    done = ptrt("eval", cohort / "real", folder, cohort / "sharp", "--out", tmp_path / "out", status=3)
    for expected in (
        "failed: gan/c_t2_synth.nii.gz: cannot be read",
        "failed: gan/d_t2_synth.nii.gz: not on the grid of real/d/d_t2.nii.gz (43x52x20 against 44x52x20 voxels)",
        "affines differ by up to 2 mm",
        "not paired: gan/g_t2_synth.nii.gz: no real scan of subject g",
        "not paired: real/f/f_t2.nii.gz: gan has no t2",
        "the tests use the 2 that all have",
    ):
        assert expected in done.stderr
    text = (tmp_path / "out/results.json").read_text()
    assert [len(json.loads(text)[key]) for key in ("cases", "failed", "unpaired")] == [8, 3, 2]
    assert str(tmp_path) not in text


def test_nothing_to_score_is_refused(cohort, tmp_path, ptrt):
    save(tmp_path / "gan/c.nii.gz", voxels("t1"))
    done = ptrt("eval", cohort / "real", "gan", cwd=tmp_path, status=2)
    assert done.stderr.count("\n") == 1
    assert "pass --contrast" in done.stderr
    assert not (tmp_path / "ptrt-eval").exists()
    assert len(evaluate_folders(cohort / "real", [tmp_path / "gan"], contrast="t2").cases) == 1
    for options in {"contrast": "pd"}, {"real_labels": "other"}:
        with pytest.raises(InputError, match="choose from"):
            evaluate_folders(cohort / "real", [tmp_path / "gan"], **options)
    with pytest.raises(InputError, match="no such folder"):
        evaluate_folders(cohort / "real", [tmp_path / "absent"])


def test_copies_of_real_scans_do_not_flatter_a_method(cohort, tmp_path):
    save(tmp_path / "c_t2.nii.gz", voxels("t2", 2))
    study = evaluate_folders(cohort / "real", [tmp_path])
    assert (study.cases[0].scores["brain_psnr"], study.notes[0].reason) == (120, "is a copy of the real scan")
    save(tmp_path / "d_t2.nii.gz", blurred(3, 1) - 3)
    study = evaluate_folders(cohort / "real", [tmp_path])
    assert [case.pair.subject for case in study.cases] == ["d"]
    assert "left out" in study.unpaired[-1].reason
    assert "negative values" in study.notes[0].reason


def test_unusable_real_labels_cost_only_the_tumour_scores(tmp_path):
    write_subject(tmp_path / "real", "a", kinds=["t2"], **GEOMETRY)
    save(tmp_path / "real/a/a_seg.nii.gz", voxels("seg")[1:])
    save(tmp_path / "gan/a_t2.nii.gz", blurred(0, 1))
    study = evaluate_folders(tmp_path / "real", [tmp_path / "gan"])
    assert study.notes[0].reason.startswith("no tumour scores: real/a/a_seg.nii.gz: not on the grid")
    write_report(study, tmp_path / "out")
    assert json.loads((tmp_path / "out/results.json").read_text())["cases"][0]["tumour_ssim"] is None
    assert read_csv(tmp_path / "out/scores.csv")[0]["tumour_ssim"] == ""


def test_nnunet_output_is_scored_in_its_own_numbering(cohort, tmp_path):
    for seed, subject in enumerate(SUBJECTS):
        save(tmp_path / "nnunet" / f"{subject}.nii.gz", np.roll(voxels("seg", seed) / 2, 1, axis=0).astype(np.uint8))
    study = evaluate_folders(cohort / "real", [tmp_path / "nnunet"], synthetic_labels="nnunet")
    assert not study.notes
    assert {(c.scores["whole_hd95"], c.scores["core_dice"], c.scores["core_hd95"]) for c in study.cases} == {
        (3, 100, 0)
    }
    assert summary_lines(study)[1].split()[3:] == ["100.00", "100.00", "3.00", "0.00", "0.00"]
    write_report(study, tmp_path / "out", worst=2)
    assert (tmp_path / "out/report.html").read_text(encoding="utf-8").count("<img") == 4
    assert "look swapped" in evaluate_folders(cohort / "real", [tmp_path / "nnunet"]).notes[0].reason


def test_the_worst_case_is_drawn_with_the_patients_left_on_the_left(cohort, tmp_path):
    folder = shutil.copytree(cohort / "sharp", tmp_path / "gan")
    spoiled = voxels("t2", 4)
    spoiled[22:, 26:] = 0  # right and front
    save(folder / "e_t2_synth.nii.gz", spoiled)
    (strip,) = worst_cases(evaluate_folders(cohort / "real", [folder]), 1)["t2"]
    assert (strip.subject, strip.slice) == ("e", voxels("seg", 4).sum(axis=(0, 1)).argmax())
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(strip.panels[1].uri.partition(",")[2]))))
    preview = picture_grid([[spoiled[..., strip.slice].T]], [""], zoom=1)
    for drawn in picture, np.asarray(Image.open(io.BytesIO(preview)))[CAPTION_HEIGHT:]:
        assert not drawn[:22, -19:].any()
        assert drawn[:22, :19].any()
        assert drawn[-22:, -19:].any()


@pytest.mark.parametrize("word", ["t1c", "t1ce"])
def test_t1c_is_a_contrast_of_its_own(tmp_path, word):
    for name, kind in ("real/a_t1", "t1"), ("real/a_t1ce", "t2"), ("gan/a", "t2"):
        save(tmp_path / f"{name}.nii.gz", voxels(kind))
    study = evaluate_folders(tmp_path / "real", [tmp_path / "gan"], contrast=word)
    assert [(case.pair.contrast, case.scores["brain_psnr"]) for case in study.cases] == [("t1c", 120)]


def test_csv_text_never_becomes_a_formula(tmp_path):
    cells = [
        "=A1",
        "+1",
        "-x",
        "@a",
        " =A1",
        "\t1",
        "a=b",
        'a,"b"\nc',
        Path("=p"),
        np.float32(-1.5),
        np.nan,
        None,
        "\udcff",
    ]
    write_csv(tmp_path / "t.csv", ["=head", "absent"], ({"=head": cell} for cell in cells))
    text = (tmp_path / "t.csv").read_bytes().decode()
    assert [row[0] for row in csv.reader(io.StringIO(text, newline=""))] == [
        *("'=head", "'=A1", "'+1", "'-x", "'@a", "' =A1", "'\t1", "a=b", 'a,"b"\nc', "'=p", "-1.5", "", "", "\\udcff")
    ]
