"""All of the downstream test but nnU-Net itself, which has an environment of its own."""

import json
import sys

import nibabel as nib
import numpy as np
import pytest
from phantoms import write_subject

pytest.importorskip("surface_distance")

from ptrt.benchmarks import downstream, nnunet
from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.runtime.formats.volumes import is_synthetic

GEOMETRY = {"shape": (132, 156, 12), "spacing": (1, 1, 9)}


def voxels(path):
    return nib.load(path).get_fdata()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("phantoms")
    for seed, part in enumerate(("train", "val")):
        write_subject(root / part, f"s{seed}", seed, (*CONTRASTS, "seg"), **GEOMETRY)
    return root


def test_the_training_set_has_the_channels_in_the_order_of_batch(data, tmp_path):
    (subject,) = downstream.labelled_subjects(data / "train")
    nnunet.write_training_set([subject], tmp_path)
    dataset = json.loads((tmp_path / "dataset.json").read_text())
    assert list(dataset["channel_names"].values()) == ["T1", "T1c", "T2", "FLAIR"]
    assert list(dataset["labels"]) == ["background", "whole", "core", "enhancing"]
    assert (tmp_path / "imagesTr/case0000_0002.nii.gz").read_bytes() == subject.scans["t2"].read_bytes()
    np.testing.assert_array_equal(voxels(tmp_path / "labelsTr/case0000.nii.gz") > 0, voxels(subject.scans["seg"]) > 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")
def test_each_condition_replaces_one_channel_and_is_scored_by_its_own_labels(data, tmp_path, capsys):
    (subject,), given = downstream.labelled_subjects(data / "val"), []

    def segment(folders):
        """Perfect, unless the FLAIR is blank."""
        given.extend([folder / f"case0000_000{at}.nii.gz" for at in range(4)] for folder in folders)
        truth = nib.load(subject.scans["seg"])
        for folder, files in zip(folders, given, strict=True):
            labels = np.asarray(truth.dataobj) * voxels(files[3]).any()
            nib.Nifti1Image(labels, truth.affine).to_filename(folder / "case0000.nii.gz")
        return folders

    results = downstream.score_downstream([subject], tmp_path, segment)
    files = dict(zip(results["scores"], given, strict=True))
    real = list(map(voxels, files["all real"]))
    for at, contrast in enumerate(CONTRASTS):
        made, blank, copied = (files[name] for name in downstream.conditions(contrast))
        for others in (made, blank, copied):
            assert [np.array_equal(voxels(f), r) for f, r in zip(others, real, strict=True)] == [
                n != at for n in range(4)
            ]
        assert is_synthetic(nib.load(made[at])) and not voxels(blank[at]).any()
        np.testing.assert_array_equal(voxels(copied[at]), real[at ^ 1])
    assert {name for name, scores in results["scores"].items() if scores["whole_dice"] != [100]} == {"FLAIR blank"}

    training = dict.fromkeys(("nnunet", "parameters", "minutes", "steps", "batch", "device", "subjects"), 1)
    (tmp_path / "saved.json").write_text(json.dumps({"segmenter": training, **results}))
    with pytest.raises(SystemExit, match="0"):
        downstream.main(["table", str(tmp_path / "saved.json")])
    assert "| T2 a copy of FLAIR | 100.0" in capsys.readouterr().out


def test_what_is_missing_is_named_before_anything_is_written(data, tmp_path, capsys):
    (tmp_path / "train").mkdir()
    for job, folder, python, message in (
        ("train", tmp_path, sys.executable, "needs a subject"),
        ("train", data, tmp_path / "absent", "is no Python that has nnU-Net"),
        ("score", data, sys.executable, "holds no trained segmenter"),
    ):
        with pytest.raises(SystemExit, match="2"):
            downstream.main([job, str(folder), "--out", str(tmp_path / "out"), "--python", str(python)])
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
