"""A cohort's results as BIDS tools and `ptrt eval` read them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cohorts import TASK, put
from layouts import lay_out

from ptrt.runtime.cohort import Cohort


@pytest.fixture(scope="module")
def derivative(tmp_path_factory):
    root = tmp_path_factory.mktemp("bids")
    (root / "dataset_description.json").write_text('{"Name": "phantoms", "BIDSVersion": "1.10.0"}')
    for name in ("sub-01/ses-a/anat/sub-01_ses-a_run-1", "sub-02/ses-a/anat/sub-02_ses-a_acq-x_space-study_res-2"):
        put(root / f"{name}_T1w.nii.gz"), put(root / f"{name}_T2w.nii.gz", "t2")
    Cohort(root, root / "derivatives/ptrt", **TASK, samples=2, seed=4).run()
    Cohort(root, root / "derivatives/ptrt", fill="t1c").run()
    return root / "derivatives/ptrt"


def test_a_bids_sidecar_leads_back_to_its_source(derivative):
    folder = derivative / "sub-01/ses-a/anat"
    assert sorted(path.name.removeprefix("sub-01_ses-a_run-1_") for path in folder.glob("*T2w*")) == [
        f"desc-{kind}_T2w.{suffix}" for kind in ("synth", "synthsd") for suffix in ("json", "nii.gz")
    ]
    guess = json.loads((folder / "sub-01_ses-a_ce-synth_run-1_desc-synth_T1w.json").read_text())
    assert "is a guess" in guess["Description"] and [uri[-10:-7] for uri in guess["Sources"]] == ["T1w", "T2w"]
    sidecar = json.loads((folder / "sub-01_ses-a_run-1_desc-synth_T2w.json").read_text())
    assert sidecar["Sources"] == ["bids:source:sub-01/ses-a/anat/sub-01_ses-a_run-1_T1w.nii.gz"]
    assert (sidecar["Synthesis"]["Samples"], sidecar["Synthesis"]["Seed"]) == (2, 4)
    assert json.loads((derivative / "dataset_description.json").read_text())["DatasetLinks"] == {"source": "../.."}


def test_the_bids_validator_accepts_the_derivative(derivative, tmp_path):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    validator = shutil.which("bids-validator-deno", path=search)
    if validator is None:
        pytest.skip("needs bids-validator-deno")

    def validate(folder):
        environment = {**os.environ, "PATH": search, "DENO_NO_UPDATE_CHECK": "1"}
        done = subprocess.run([validator, folder, "--json"], capture_output=True, text=True, env=environment)
        found = json.loads(done.stdout)
        return {issue["code"] for issue in found["issues"]["issues"] if issue["severity"] == "error"}, found["summary"]

    errors, summary = validate(derivative)
    assert (errors, sorted(summary["subjects"])) == (set(), ["01", "02"])
    broken = shutil.copytree(derivative, tmp_path / "broken")  # to show that it applies the rules of derivatives
    next(broken.glob("sub-01/*/anat/*.json")).write_text("{}")
    assert "SIDECAR_KEY_REQUIRED" in validate(broken)[0]


def test_results_pair_in_eval(derivative):
    pytest.importorskip("skimage")
    from ptrt.evaluation.pairing import pair_folders

    pairing = pair_folders(derivative.parents[1], [derivative])
    assert ([pair.contrast for pair in pairing.pairs], pairing.failed) == (["t2", "t2"], [])
    assert all("ce-synth" in remark.file for remark in pairing.unpaired)


@pytest.mark.parametrize(
    ("names", "target"),
    [
        ("A_T1 A_T2_FLAIR", "flair"),
        ("P/5_t1_mprage P/7_t2_tse", "t2"),
        ("P/raw_bet/t1_bet_raw P/raw_bet/t2_bet_raw", "t2"),
        ("A/A_301_T1W_3D A/A_501_FLAIR", "flair"),
        ("P_T2 P_pre_T1", "t1"),
        ("A/T1/NIFTI/A_T1 A/T2/NIFTI/A_T2", "t2"),
        ("imagesTr/c_1_0000 imagesTr/c_1_0001", "t2"),
        ("sub-1/anat/sub-1_T1w sub-1/anat/sub-1_acq-gad_T1w", "t1c"),
    ],
)
def test_eval_finds_the_real_scan_of_each_planned_result(tmp_path, out, names, target):
    pytest.importorskip("skimage")
    from ptrt.evaluation.pairing import pair_folders

    root = lay_out(tmp_path / "in", names)
    (root / "dataset.json").write_text('{"channel_names": {"0": "T1", "1": "T2"}}')
    [case] = Cohort(root, out, target=target).cases
    [pair] = pair_folders(root, [lay_out(out, case.output(target))]).pairs
    assert (pair.real.shown, pair.contrast) == (f"in/{names.split()[1]}.nii.gz", target)
