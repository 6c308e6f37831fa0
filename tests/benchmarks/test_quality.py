"""The model card's table."""

import json

import nibabel as nib
import numpy as np
import pytest
from phantoms import write_subject

from ptrt.benchmarks import quality
from ptrt.benchmarks.quality_tables import quality_table, summary
from ptrt.evaluation.study import evaluate_folders
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import Task

GEOMETRY = {"shape": (120, 148, 12), "spacing": (1, 1, 9)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("quality")
    write_subject(root, "patient", 1, ("t1", "t2", "flair", "seg"), **GEOMETRY)
    write_subject(root, "volunteer", 2, ["t1"], **GEOMETRY)
    return root


def test_the_scores_are_those_of_synth_and_then_eval(data, synthesizer, tmp_path):
    task = Task(("t2", "t1"), "flair")
    scans = {contrast: data / f"patient/patient_{contrast}.nii.gz" for contrast in task.sources}
    synthesizer.run(scans.pop("t1"), others=scans, source="t1", target="flair").save(tmp_path / "patient_flair.nii")
    (case,) = evaluate_folders(data, [tmp_path]).cases
    found = quality.measure(synthesizer, data, [Task.from_key("t1+t2-flair")])["tasks"][task.key]
    assert {name: found["scores"][name][0] for name in case.scores} == pytest.approx(case.scores, abs=1e-3)
    assert found["summary"]["sd_spearman"] > 0


def test_a_subject_with_no_flair_gives_only_its_bright_region(data, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        quality.main([str(data), "--tasks", "t1-flair", "t1-t2", "--out", str(tmp_path), "--threads", "2"])
    tasks = json.loads((tmp_path / "quality.json").read_text())["tasks"]
    assert [entry["subjects"] for entry in tasks.values()] == [["patient", "volunteer"], ["patient"]]
    assert [name for name, values in tasks["t1-flair"]["scores"].items() if values[1] is not None] == [
        "doubted",
        "peak_deviation",
        "bright_ml",
    ]
    table = capsys.readouterr().out
    assert table == (tmp_path / "quality.md").read_text(encoding="utf-8")
    assert "| T1→FLAIR | 2 (1 with a real scan) |" in table


def test_a_refused_subject_is_named_and_fails_the_run(tmp_path, capsys):
    write_subject(tmp_path, "good", kinds=["t1"], **GEOMETRY)
    nib.save(nib.Nifti1Image(np.zeros((99, 99, 99), np.int16), np.eye(4)), tmp_path / "blank_t1.nii")
    with pytest.raises(SystemExit, match="3"):
        quality.main([str(tmp_path), "--threads", "1"])
    printed = capsys.readouterr()
    assert printed.out.startswith("| Task | n | Bright mL |")
    assert "left out of the table: 1" in printed.out
    assert "failed: t1-flair of blank" in printed.err


def test_a_task_that_cannot_be_scored_is_refused(data, synthesizer):
    for folder, key, message in (data, "t1-pd", "no task t1-pd"), (data / "volunteer", "t1-t2", "no subject has"):
        with pytest.raises(InputError, match=message):
            quality.measure(synthesizer, folder, [Task.from_key(key)])


def test_counts_are_totalled_and_shown_only_where_lesions_are_bright():
    scores = {"lesions": [3, None, 5], "lesions_kept": [1, None, 5], "bright_ml": [1, 2, 6], "detail": [0.5, None, 1]}
    entry = {"summary": summary(scores), "subjects": ["a", "b", "c"], "scores": scores}
    assert quality_table({"tasks": {"t2+t1-flair": entry, "t2-t1": entry}, "failed": [], "ran_on": []}).splitlines()[
        :4
    ] == [
        "| Task | n | Detail | Lesions kept | Bright mL |",
        "| --- | --- | --- | --- | --- |",
        "| T2+T1→FLAIR | 3 | 0.75 | 6 of 8 | 3.00 / 6.00 |",
        "| T2→T1 | 3 | 0.75 | - | - |",
    ]
