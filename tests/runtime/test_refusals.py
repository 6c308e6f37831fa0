"""Each refusal is one line that names the file and the cause, with exit status 2 and nothing written."""

import gzip
import json
import resource
import shutil
import signal
import sys

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom

from ptrt.cli.main import main
from ptrt.runtime import InputError
from ptrt.runtime.backends.cpu.compiler import host_targets
from ptrt.runtime.backends.cuda.driver import gpu_problem
from ptrt.runtime.bundle.graphs import FUSED, INT8, Graph
from ptrt.runtime.bundle.manifest import BUNDLED, FORMAT_VERSION, Bundle
from ptrt.runtime.core.tasks import Task

SCAN = phantom("t1", shape=(132, 156, 20), spacing=(1, 1, 6))
VOXELS = np.asarray(SCAN.dataobj)
PLAIN = SCAN.to_bytes()
MGH = nib.MGHImage(VOXELS, SCAN.affine).to_bytes()
PACKED = gzip.compress(PLAIN)


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.nii").write_bytes(PLAIN)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def run(*arguments):
        before = contents()
        monkeypatch.setattr(sys, "argv", ["ptrt", "synth", "--from", "t1", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert (exit.value.code, printed.out, printed.err.count("\n")) == (2, "", 1), printed
        assert contents() == before
        return printed.err

    return run


def nifti(voxels, affine=SCAN.affine):
    return nib.Nifti1Image(voxels, affine).to_bytes()


def patched(**fields):
    header = nib.Nifti1Header(PLAIN[:348])
    for field, value in fields.items():
        header[field] = value
    return header.binaryblock + PLAIN[348:]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


BAD_FILES = {
    "empty.nii.gz": (b"", "empty"),
    "cut.nii.gz": (PACKED[:-5000], "truncated"),
    "no-trailer.nii.gz": (PACKED[:-4], "truncated"),
    "cut.nii": (PLAIN[:-2], "truncated"),
    "header-only.nii": (PLAIN[:100], "not a readable"),
    "crc.nii.gz": (flipped(PACKED, len(PACKED) - 6), "corrupt"),
    "bit.nii.gz": (flipped(PACKED, len(PACKED) // 2), "corrupt"),
    "packed.nii": (PACKED, "compression"),
    "plain.nii.gz": (PLAIN, "compression"),
    "text.mgz": (b"not a scan", "Not a gzipped file"),
    "scan.txt": (PLAIN, "not a scan"),
    "series.nii": (nifti(np.stack([VOXELS] * 2, -1)), "series of volumes"),
    "slice.nii": (nifti(VOXELS[..., 9]), "not a 3D"),
    "complex.nii": (nifti(VOXELS.astype(np.complex64)), "complex"),
    "rgb.nii": (nifti(np.zeros((9, 9, 9), [(name, "u1") for name in "RGB"])), "RGB"),
    "blank.nii": (nifti(VOXELS * 0), "blank"),
    "constant.nii": (nifti(VOXELS * 0 + 7), "constant"),
    "lost-axial.nii": (nifti(VOXELS * (np.arange(20) != 9).astype("i2")), "1 of its axial slices"),
    "lost-sagittal.nii": (nifti(VOXELS * (np.arange(132) // 3 != 15)[:, None, None].astype("i2")), "3 of its sagittal"),
    "nan.nii": (nifti(VOXELS * np.float32("nan")), "blank"),
    "mask.nii": (nifti((VOXELS > 0).astype(np.uint8)), "label map"),
    "atlas.nii": (nifti(((np.indices(VOXELS.shape) // 20).T @ [1, 7, 60] + 1).T.astype("i2") * (VOXELS > 0)), "label"),
    "unoriented.nii": (patched(qform_code=0, sform_code=0), "no orientation"),
    "tiny.nii": (nifti(VOXELS, np.diag([0.1, 0.1, 0.6, 1])), "too small"),
    "giant.nii": (nifti(VOXELS, np.diag([3.0, 3, 8, 1])), "too large"),
    "wrong-unit.nii": (patched(xyzt_units=1), "units"),
    "bomb.nii": (patched(dim=[3, 2000, 2000, 2000, 1, 1, 1, 1]), "over the limit"),
    "short-header.nii": (patched(dim=[3, 132, 156, 10, 1, 1, 1, 1]), "more data"),
    "unoriented.mgh": (MGH[:28] + bytes(2) + MGH[30:], "no orientation"),
    "extension.nii.gz": (gzip.compress(patched(vox_offset=2**30)[:348] + b"\1\0\0\0" + bytes(999)), "over the limit"),
    "sub-01_part-phase_T1w.nii": (PLAIN, "is a phase image, by its name"),
    "sub-01_T1map.nii": (PLAIN, "is a parameter map"),
    "case_t1.mnc": (PLAIN, "does not read MINC"),
    "text.nrrd": (b"not a scan", "NRRD"),
    "text.mha": (b"not a scan", "ElementDataFile"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file(name, refused, tmp_path):
    content, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    line = refused(name, "out.nii.gz")
    assert line.startswith(f"ptrt: {name}: ")
    assert cause in line.removeprefix(f"ptrt: {name}")


def test_a_loaded_image_has_its_checksum_read_too(synthesizer, tmp_path):
    (tmp_path / "crc.nii.gz").write_bytes(BAD_FILES["crc.nii.gz"][0])
    with pytest.raises(InputError, match="corrupt"):
        synthesizer.run(nib.load(tmp_path / "crc.nii.gz"), source="t1")


def test_a_missing_file(refused):
    assert "no such file" in refused("x" * 300 + ".nii", "out.nii.gz")
    assert "gone.nii.gz: no such file" in refused("gone.nii.gz", "out.nii.gz")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("functional.nii", "series"),
        ("example_nifti2.nii.gz", "series"),
        ("test.mgz", "series"),
        ("standard.nii.gz", "too small"),
        ("resampled_anat_moved.nii", "too small"),
        ("nifti1.hdr", "nifti1.img"),
        ("row_major.dconn.nii", "not a volume"),
    ],
)
def test_nibabel_s_own_samples(name, cause, refused):
    assert cause in refused(f"{nib.__path__[0]}/tests/data/{name}", "out.nii.gz")


def test_a_mask_on_another_grid(refused, tmp_path):
    (tmp_path / "mask.nii").write_bytes(nifti((VOXELS > 0).astype("u1"), np.diag([1.0, 1, 6, 1])))
    assert "mask.nii: the mask is not on the grid" in refused("good.nii", "out.nii", "--mask", "mask.nii")


def test_outputs_that_would_lose_a_file(refused, tmp_path):
    for name in ("old.nii", "new_sd.nii"):
        (tmp_path / name).write_bytes(b"precious")
    (tmp_path / "link.nii").symlink_to("good.nii")
    assert "--overwrite" in refused("good.nii", "old.nii")
    assert "new_sd.nii: already exists" in refused("good.nii", "new.nii", "--samples", 2)
    assert "old.nii: already exists" in refused("good.nii", "new.nii", "--report", "old.nii")
    assert "another output" in refused("good.nii", "new.nii", "--preview", "new.nii")
    assert "another output" in refused("good.nii", "folder/new.nii", "--report", "folder")
    for arguments in (["good.nii"], ["link.nii"], ["new.nii", "--report", "good.nii"]):
        assert "also an input" in refused("good.nii", *arguments, "--overwrite")


def test_requests_that_cannot_be_served(refused):
    assert "ptrt writes .nii.gz" in refused("good.nii", "out.png")
    assert "already T1" in refused("good.nii", "out.nii", "--to", "t1")
    assert "cpu has no fp16" in refused("good.nii", "out.nii", "--backend", "cpu", "--precision", "fp16")
    assert "not a bundle" in refused("good.nii", "out.nii", "--model", ".")


@pytest.mark.skipif(gpu_problem() is None, reason="there is a GPU")
@pytest.mark.parametrize("backend", ["tensorrt", "onnx-cuda", "torch-cuda"])
def test_a_named_back_end_never_falls_back(backend, refused):
    assert "no usable GPU" in refused("good.nii", "out.nii", "--backend", backend)


CPU_GRAPH = Bundle().template(Graph(Task(("t1",), "t2"), FUSED if host_targets() else INT8)).file


@pytest.mark.parametrize("name", ["manifest.json", "int8.tensors", CPU_GRAPH, "probe.npz", "classifier.onnx"])
def test_a_damaged_bundle(name, refused, tmp_path):
    file = shutil.copytree(BUNDLED, tmp_path / "bundle") / name
    file.write_bytes(flipped(file.read_bytes(), file.stat().st_size // 2))
    assert f"{name}: the bundle is damaged" in refused("good.nii", "out.nii", "--model", "bundle", "--backend", "cpu")


def test_a_newer_bundle(refused, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    assert "newer ptrt" in refused("good.nii", "out.nii", "--model", ".")


def test_a_full_disk_leaves_no_file(ptrt, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    (tmp_path / "in.nii").write_bytes(PLAIN)
    arguments = ("in.nii", "out.nii", "--from", "t1", "--preview", "p.png", "--backend", "cpu")
    done = ptrt("synth", *arguments, status=2, cwd=tmp_path, preexec_fn=limit_file_size)
    assert "out.nii: cannot write" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.nii"]
