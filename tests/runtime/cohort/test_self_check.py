"""`ptrt batch` scores itself on the subjects who have the contrast that it makes."""

import re

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom, write_subject

from ptrt.evaluation.metrics import mid_slice_scores
from ptrt.runtime.cohort import Cohort, worker

pytestmark = pytest.mark.plain_install

SMALL = {"shape": (132, 156, 15), "spacing": (1, 1, 7)}


@pytest.fixture
def study(tmp_path):
    root = tmp_path / "my study"
    write_subject(root, "A", 0, ("t1",), **SMALL)
    for seed, name in enumerate("BCD", 1):
        write_subject(root, name, seed, ("t1", "t2"), **SMALL)
    return root


def test_a_few_real_scans_are_scored_once_and_shown_and_no_image_is_left(study, tmp_path, synthesizer, monkeypatch):
    outcome = Cohort(study, tmp_path / "out", fill="t2").run()
    (check,) = outcome.measured
    assert (check.task.key, [record.others for record in check.records]) == (
        "t1-t2",
        [["B/B_t2.nii.gz"], ["C/C_t2.nii.gz"]],
    )
    made = synthesizer.run(study / "B/B_t1.nii.gz").image.get_fdata()
    expected = mid_slice_scores(made, phantom("t2", 1, **SMALL).get_fdata())["mid_ssim"]
    assert check.records[0].report["ssim"] == pytest.approx(expected, abs=3)

    assert [path.name for path in (tmp_path / "out").rglob("*.nii.gz")] == ["A_t2.nii.gz"]
    assert [record.output for record in outcome.made] == [record.output for record in outcome.records]
    page = (tmp_path / "out/summary.html").read_text()
    assert page.count('<figure class="check">\n<img') == 2 and f"SSIM {check.ssim:.1f}" in page
    monkeypatch.setattr(worker, "Synthesizer", None)
    assert Cohort(study, tmp_path / "out", fill="t2").run().measured == [check]


def test_low_scores_give_the_command_to_run_and_a_bad_real_scan_fails_nothing(study, tmp_path, ptrt):
    real = nib.load(study / "B/B_t2.nii.gz")
    shading = np.linspace(0.6, 1.4, real.shape[0])[:, None, None]
    nib.save(nib.Nifti1Image(real.get_fdata() * shading, real.affine), study / "B/B_t2.nii.gz")
    damaged = study / "C/C_t2.nii.gz"
    damaged.write_bytes(damaged.read_bytes()[:5000])
    (study / "D/D_t2.nii.gz").rename(tmp_path / "D_t2.nii.gz")
    printed = ptrt("batch", study.name, "out", "--fill", "t2", cwd=tmp_path).stdout
    assert (
        "Made 2, kept 0, failed 0" in printed
        and "Not scored: C/C_t2" in printed
        and "T1->T2 against 1 real scan: SSIM" in printed
    )
    assert "`ptrt adapt 'my study' --out our-site.profile`" in printed
    page = (tmp_path / "out/summary.html").read_text()
    assert "ptrt adapt IN_DIR" in page and re.search(r"could not be compared.*C_t2.*truncated", page, re.DOTALL)


def test_a_scan_that_cannot_be_scored_gives_way_to_the_next_and_fewer_sources_will_do(study, tmp_path):
    nib.save(phantom("flair", 0, **SMALL), study / "A/A_flair.nii.gz")
    (study / "B/B_t2.nii.gz").write_bytes((study / "B/B_t2.nii.gz").read_bytes()[:5000])
    outcome = Cohort(study, tmp_path / "out", fill="t2").run()
    assert (outcome.made[0].report["sources"], outcome.unscored) == (("t1", "flair"), [])
    assert [(check.task.key, [one.source[0] for one in check.records]) for check in outcome.measured] == [
        ("t1-t2", ["C", "D"])
    ]


def test_a_z_scored_real_scan_is_not_scored(study, tmp_path):
    real = nib.load(study / "B/B_t2.nii.gz")
    voxels = real.get_fdata()
    nib.save(nib.Nifti1Image((voxels - voxels[voxels > 0].mean()) * (voxels > 0), real.affine), real.get_filename())
    (check,) = Cohort(study, tmp_path / "out", fill="t2").run().measured
    assert [record.others for record in check.records] == [["C/C_t2.nii.gz"], ["D/D_t2.nii.gz"]]
