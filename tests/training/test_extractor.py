"""The extractor's training command goes on from the shipped networks, and writes ones that the runtime accepts."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom, write_subject
from typer.testing import CliRunner

pytest.importorskip("torch")

from ptrt.runtime.imaging.extractor import networks
from ptrt.training.extractor.__main__ import app

GRID = {"shape": (76, 90, 70), "spacing": (2, 2, 2)}


def test_training_goes_on_from_the_shipped_weights(tmp_path, monkeypatch):
    write_subject(tmp_path / "brains", "A", kinds=("t1", "seg"), **GRID)
    folder, brain = write_subject(tmp_path / "heads", "B", kinds=("t2",), **GRID), phantom("t2", **GRID)
    nib.save(nib.Nifti1Image((brain.get_fdata() > 0).astype("u1"), brain.affine), folder / "B_t2_brain_mask.nii.gz")
    shown = networks.probe_input("surveyor")
    before = networks.run("surveyor", shown)

    folders = [tmp_path / "heads", tmp_path / "brains", "--start", networks.SHIPPED, "--out", tmp_path / "out"]
    done = CliRunner().invoke(app, ["train", *map(str, folders), "--minutes", "0.001"], catch_exceptions=False)
    assert "surveyor: step 1," in done.output

    monkeypatch.setattr(networks, "SHIPPED", tmp_path / "out")
    assert 0 < np.abs(networks.run("surveyor", shown) - before).mean() < 0.3
    for name in ("outliner", "compass"):
        assert np.isfinite(networks.run(name, networks.probe_input(name))).all()
