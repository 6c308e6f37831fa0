"""The manual's examples run, its other commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import pytest
import typer
from phantoms import phantom

from ptrt.cli.main import application
from ptrt.runtime import Bundle, Task
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.probe import read_probe
from ptrt.runtime.core.onnx_sessions import onnxruntime

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, r"\w*") for line in block.splitlines() if line.startswith("ptrt ")]
    return [shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "1"), comments=True)[1:] for line in lines]


@pytest.fixture
def folder(tmp_path):
    scan = phantom("t1", shape=(132, 156, 18), spacing=(1, 1, 6))
    (tmp_path / "study/sub-01/anat").mkdir(parents=True)
    for name in ("t1.nii.gz", "study/sub-01/anat/sub-01_T1w.nii.gz"):
        nib.save(scan, tmp_path / name)
    for contrast, name in (("flair", "flair.nii.gz"), ("t1c", "t1ce.nii.gz")):
        nib.save(phantom(contrast, shape=(132, 156, 18), spacing=(1, 1, 6)), tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md"])
def test_command_examples_run(page, folder, ptrt):
    for arguments in commands(ROOT / page):
        if not any(word.endswith(".profile") for word in arguments):  # tests/adaptation has those
            ptrt(*arguments, cwd=folder)
    assert nib.load(folder / "t2.nii.gz").shape == (132, 156, 18)


@pytest.mark.parametrize("page", ["docs/python.md", "docs/cohorts.md"])
def test_python_examples_run(page, folder):
    for code in blocks(ROOT / page, "python"):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder)
        assert done.returncode == 0, done.stderr
    assert len(list(folder.rglob("*.nii.gz"))) >= 5


def test_a_graph_written_out_is_that_of_its_task(tmp_path):
    subprocess.run([sys.executable, "-c", *blocks(ROOT / "docs/bundle-format.md", "python")], cwd=tmp_path, check=True)
    slices, expected, _ = read_probe(Bundle(), Task(("t1", "flair"), "t2"), noisy=False)
    session = onnxruntime().InferenceSession(tmp_path / "my-graph/t1+flair-t2.fp16.onnx")
    (image,) = session.run(["image"], {"stack": slices.stacks.reshape(2, 10, *expected.shape[1:])})
    assert compare(expected, image[:, 0], slices.mask).decibels > 50


def test_the_training_example_runs(folder, phantom_cohort, ptrt):
    pytest.importorskip("torch")
    (folder / "DATA").symlink_to(phantom_cohort)
    quick = {"train": ["--steps", 40, "--width", 0.1, "--from", "t1", "--threads", 1], "export": ["--steps", 1]}
    for arguments in commands(ROOT / "docs/training.md"):
        ptrt(*arguments, *quick.get(arguments[0], []), cwd=folder)
    assert len(list((folder / "ptrt-eval").glob("*.html"))) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for name, *arguments in commands(page):
        typer.main.get_command(application()).commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
