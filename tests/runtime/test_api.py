import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom
from PIL import Image

from ptrt.runtime import InputError, OutOfMemory, PtrtError, Synthesizer
from ptrt.runtime.backends.cpu.backend import CpuBackend
from ptrt.runtime.bundle.identification import identify
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.imaging.draws import Draw, seed_of

pytestmark = pytest.mark.plain_install

TASK = Task(("t1",), "t2")
SCANS = [phantom("t1", seed, (132, 156, 18), (1, 1, 6)) for seed in range(3)]


def test_threads_share_one_synthesizer_silently(synthesizer, capfd):
    def run(scan):
        return synthesizer.run(scan, source="t1").image.get_fdata()

    before = [np.array(scan.dataobj) for scan in SCANS]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, SCANS * 2))
    assert all(np.array_equal(made, run(scan)) for made, scan in zip(together, SCANS * 2, strict=True))
    assert all(np.array_equal(scan.dataobj, kept) for scan, kept in zip(SCANS, before, strict=True))
    assert tuple(capfd.readouterr()) == ("", "")


def test_misuse_raises_typed_errors(synthesizer):
    for options in (
        {"source": "ct"},
        {"source": "t1", "samples": 0},
        {"source": "t1", "seed": -1},
        {"source": "t1", "seed": 1.5},
    ):
        with pytest.raises(InputError):
            synthesizer.run(SCANS[0], **options)
    with pytest.raises(InputError, match="no back end"):
        Synthesizer(backend="tpu")
    with Synthesizer(backend="cpu") as closed:
        pass
    with pytest.raises(PtrtError, match="closed"):
        closed.run(SCANS[0], source="t1")


def test_samples_give_the_mean_and_deviation_of_the_draws(synthesizer):
    job = synthesizer.prepare(read_source(SCANS[0]), source="t1")
    result = synthesizer.finish(job, samples=np.int64(3), seed=np.uint8(4))
    assert json.loads(json.dumps(result.report()))["samples"] == 3
    backend = synthesizer._selector.choose(TASK, True).backend
    slices = job.scans[0].slices
    each = [Draw(seed_of(4, TASK, slices), index, 3, job.grid.slice_mm) for index in range(3)]
    draws, own = np.stack([backend.run_with_deviation(slices, TASK, draw) for draw in each], axis=1)
    deviation = np.sqrt(draws.var(0, ddof=1) + 0.75 * own[0] ** 2)
    assert np.allclose(result.image.dataobj, job.grid.restore(draws.mean(0), 1), atol=0.01)
    assert np.allclose(result.deviation.dataobj, job.grid.restore(deviation, 0), atol=0.01)
    assert result.deviation.get_fdata().max() > 10


def test_a_cpu_that_gets_int8_wrong_is_passed_over_aloud(monkeypatch):
    honest = CpuBackend._paste

    def saturating(self, out, window, answer):
        honest(self, out, window, np.minimum(answer, 1.2) if self.precision == "int8" else answer)

    monkeypatch.setattr(CpuBackend, "_paste", saturating)
    with Synthesizer(backend="cpu") as synthesizer:
        result = synthesizer.run(SCANS[0], source="t1")
    assert result.precision == "fp32"
    assert any("passed over cpu int8" in note and "probe" in note for note in result.notes)
    with Synthesizer(backend="cpu", precision="int8") as synthesizer, pytest.raises(PtrtError, match="probe"):
        synthesizer.run(SCANS[0], source="t1")


def test_the_command_writes_all_that_was_asked_for(ptrt, tmp_path):
    nib.save(SCANS[0], tmp_path / "in.nii.gz")
    extras = ("--samples", 2, "--report", "r.json", "--preview", "p.png", "--backend", "cpu")
    printed = ptrt(
        "synth", "in.nii.gz", "new/out.nii.gz", "--from", "T1", "--to", "flair", *extras, cwd=tmp_path
    ).stdout
    assert all(word in printed for word in ("T1 -> FLAIR", "cpu", " dB", " ms"))
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["source"], report["target"], report["backend"], report["samples"]) == ("t1", "flair", "cpu", 2)
    assert report["timings"].keys() >= {"read", "prepare", "network", "write"}
    assert (
        nib.load(tmp_path / "new/out_sd.nii.gz").shape == nib.load(tmp_path / "new/out.nii.gz").shape == (132, 156, 18)
    )
    assert np.asarray(Image.open(tmp_path / "p.png")).std() > 30


def test_synthesis_loads_no_heavy_library_and_opens_no_socket(tmp_path):
    nib.save(SCANS[0], tmp_path / "in.nii")
    script = (
        "import sys; sys.addaudithook(lambda event, _: event.startswith('socket.') and print(event));"
        "import ptrt.cli.main; ptrt.cli.main.application(); print(*{'numpy', 'nibabel'} & set(sys.modules), end='');"
        "ptrt.cli.startup.import_lean();"
        "from ptrt.runtime import Synthesizer; Synthesizer(backend='cpu').run('in.nii', source='t1').save('out.nii');"
        "print(*{'torch', 'onnx', 'skimage', 'scipy.ndimage'} & set(sys.modules), end='')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_verify_checks_every_back_end_that_runs(ptrt):
    printed = ptrt("verify", "--backend", "cpu").stdout
    assert (printed.count("cpu         int8"), printed.count("cpu         fp32")) == (28, 28)
    assert printed.count(" ok") == 56


def test_the_caller_outranks_the_name_and_the_image_checks_both():
    def identity(probabilities, given=None, named=None, enhanced=False):
        return identify("x", probabilities, given, named, enhanced, "--from ")

    sure, torn = {"t1": 0.02, "t2": 0.95, "flair": 0.02}, {"t1": 0.5, "t2": 0.0, "flair": 0.5}
    assert identity(sure)[:2] == ("t2", "image")
    assert identity(torn, named="flair")[:2] == ("flair", "name")
    assert identity(sure, "t1", "flair") == ("t1", "given", 0.02, "the image does not look like T1, but like T2")
    for probabilities, named in ((torn, None), (sure, "t1")):
        with pytest.raises(InputError, match="--from"):
            identity(probabilities, named=named)

    either, enhancing = {"t1": 0.55, "t1c": 0.4, "t2": 0.0}, {"t1": 0.02, "t1c": 0.95, "t2": 0.0}
    assert (identity(either).contrast, identity(either, enhanced=True).contrast) == ("t1", "t1c")
    assert identity(either, named="t1c").doubt is identity(sure, enhanced=True).doubt is None
    assert "looks like T1c" in identity(enhancing, named="t1").doubt
    assert identity(either, "t1", enhanced=True)[::3] == ("t1", "its file declares a contrast agent")


def test_running_out_of_memory_is_one_line_and_spoils_nothing(synthesizer, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OutOfMemory, match=r"^[^\n]+: ran out of memory; [^\n]+$"):
        patch.setattr(CpuBackend, "_compute", lambda *_: np.empty(2**60, np.uint8))
        synthesizer.run(SCANS[0], source="t1")
    assert synthesizer.run(SCANS[0], source="t1").target == "t2"


def test_threads_follow_slurm_s_grant(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert granted_threads() == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_used_synthesizer_works_in_a_forked_child():
    context = multiprocessing.get_context("fork")
    with Synthesizer(backend="cpu", threads=2) as synthesizer:
        expected = synthesizer.run(SCANS[0], source="t1").image.get_fdata()

        def again():
            assert np.array_equal(synthesizer.run(SCANS[0], source="t1").image.get_fdata(), expected)

        (child := context.Process(target=again)).start()
        child.join(60)
        child.kill()
    assert child.exitcode == 0
