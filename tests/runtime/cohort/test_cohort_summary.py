"""What a cohort's summary tells, and what it keeps to itself."""

import json
import re

import nibabel as nib
import numpy as np
from cohorts import TASK, put, table

from ptrt.runtime.cohort import Cohort
from ptrt.runtime.cohort.summary import SUPERSEDED


def test_the_summary_tells_of_guesses_and_of_what_is_left_out_or_not_made(root, out):
    (root / "a_t2.mnc").touch()
    outcome = Cohort(root, out, fill="t1c,t2").run()
    assert [gap[:2] for gap in outcome.lacking] == [("a", "t2")]
    made, lacking = table(out)
    assert (made["output"], made["from"], lacking["status"], lacking["to"]) == ("a_t1ce.nii.gz", "t1", "lacking", "t2")
    page = (out / "summary.html").read_text()
    for column, text in ("notes", "is a guess"), ("left_out", "ptrt does not read MINC"):
        assert text in made[column] and text in page
    assert "<b>a</b>: T2; a_t2.mnc is one" in page
    assert list(json.loads((out / "ptrt-records/a_t1ce.json").read_text())["left_out"]) == ["a_t2.mnc"]


def test_the_summary_puts_trouble_first_and_gives_nothing_away(root, out, tmp_path, seen):
    seen.update(t1=0.9, t2=0.05, flair=0.05)
    odd = nib.load(put(root / "z<script>_t1.nii.gz"))
    odd.set_qform(np.eye(4), 1)
    nib.save(odd, root / "z<script>_t1.nii.gz")
    (root / "=<i>bad_t1.nii.gz").write_text("not a scan")
    Cohort(root, out, **TASK).run()
    assert [(row["status"], row["source"], row["doubts"]) for row in table(out)] == [
        ("failed", "'=<i>bad_t1.nii.gz", ""),
        ("done", "z<script>_t1.nii.gz", "the qform and sform disagree; using the sform"),
        ("done", "a_t1.nii.gz", ""),
    ]
    page = (out / "summary.html").read_text()
    assert page.index("=&lt;i&gt;bad") < page.index("z&lt;script&gt;_t2") < page.index("<b>a_t2</b>")
    assert "<script" not in page and "<i>" not in page
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/jpeg"] * 2
    for path in (out / "summary.html", out / "summary.csv", *out.rglob("*.json")):
        assert "Jane" not in path.read_text() and str(tmp_path) not in path.read_text()

    (root / "=<i>bad_t1.nii.gz").unlink(), (root / "z<script>_t1.nii.gz").unlink()
    Cohort(root, out, source="t1", target="flair").run()
    assert [row["output"] for row in table(out)] == ["z<script>_t2.nii.gz", "a_flair.nii.gz", "a_t2.nii.gz"]


def test_a_result_that_outlasts_a_failure_and_its_input_is_still_listed(root, out):
    put(root / "b_t1.nii.gz")
    Cohort(root, out, **TASK).run()
    (root / "b_t1.nii.gz").write_bytes(b"damaged")
    assert len(Cohort(root, out, **TASK).run().failed) == 1
    (root / "b_t1.nii.gz").unlink()
    Cohort(root, out, **TASK).run()
    assert "b_t2.nii.gz,b_t1.nii.gz" in (listed := (out / "summary.csv").read_text()) and "an earlier result" in listed
    (out / "b_t2.nii.gz").unlink()
    assert [record.output for record in Cohort(root, out, **TASK).run().records] == ["a_t2.nii.gz"]


def test_a_result_whose_source_was_replaced_is_doubted_once_it_is_no_longer_planned(root, out):
    Cohort(root, out, fill="t2").run()
    put(root / "a_t2.nii.gz", "t2")
    assert SUPERSEDED not in Cohort(root, out, fill="t2").run().records[0].doubts
    put(root / "a_t1.nii.gz", seed=1)
    outcome = Cohort(root, out, fill="t2").run()
    assert SUPERSEDED in outcome.records[0].doubts
