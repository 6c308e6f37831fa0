"""The command under qemu, as a processor of 2013 with AVX2 and nothing later."""

import json
import platform
import shutil
import subprocess
import sys

import nibabel as nib
import pytest
from phantoms import phantom

from ptrt.runtime.bundle.agreement import compare


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user")
def test_haswell_runs_the_kernels_and_agrees_with_this_machine(tmp_path, synthesizer):
    phantom("t1", shape=(132, 156, 3), spacing=(1, 1, 6)).to_filename(tmp_path / "t1.nii")
    command = ["synth", "t1.nii", "out.nii", "--from", "t1", "--backend", "cpu", "--threads", "1", "--report", "r.json"]
    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-m", "ptrt.cli", *command], cwd=tmp_path, check=True
    )
    assert json.loads((tmp_path / "r.json").read_text())["graph"] == "t1-t2.fused"
    native = synthesizer.run(tmp_path / "t1.nii", source="t1").image.get_fdata()
    assert compare(native, nib.load(tmp_path / "out.nii").get_fdata(), native > 0).decibels > 46
