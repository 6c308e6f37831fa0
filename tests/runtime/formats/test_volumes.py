"""Files reach the same voxels and geometry, however they are stored."""

import bz2
import gzip
import io
import tracemalloc
import zlib

import nibabel as nib
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from phantoms import AXIS_ORDERS

from ptrt.runtime import InputError
from ptrt.runtime.formats.nifti_writing import image_like, write_nifti
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.formats.volumes import read_scan

VOXELS = np.arange(60, dtype="<i2").reshape(3, 4, 5)
RAW = VOXELS.tobytes("F")
# The first axis runs to the patient's back, the second up, and the third to the left.
AFFINE = np.array([[0, 0, -4.0, -10], [-2, 0, 0, -20], [0, 3, 0, 30], [0, 0, 0, 1]])
NRRD = (
    "NRRD0004\n# a comment\ntype: short\ndimension: 3\nspace: left-posterior-superior\nsizes: 3 4 5\n"
    "space directions: (0,2,0) (0,0,3) (4,0,0)\nendian: little\nencoding: raw\nspace origin: (10,20,30)\n\n"
)
MHA = (
    "ObjectType = Image\nNDims = 3\nBinaryData = True\nBinaryDataByteOrderMSB = False\nCompressedData = False\n"
    "TransformMatrix = 0 1 0 0 0 1 1 0 0\nOffset = 10 20 30\nElementSpacing = 2 3 4\nDimSize = 3 4 5\n"
    "ElementType = MET_SHORT\nElementDataFile = LOCAL\n"
)
PACKED_NRRD, PACKED_MHA = NRRD.replace("raw", "gzip").encode(), MHA.replace("dData = False", "dData = True").encode()
ANGLES = st.one_of(st.floats(-0.07, 0.07), st.floats(-np.pi, np.pi), st.just(0.0))


@settings(max_examples=150)
@example(angles=(0.05, 0, 0), order=6, codes=(1, 0), kind=nib.Nifti1Image)
@given(
    angles=st.tuples(ANGLES, ANGLES, ANGLES),
    order=st.integers(0, len(AXIS_ORDERS) - 1),
    codes=st.sampled_from([(1, 0), (2, 0), (4, 0), (0, 1), (0, 2), (1, 1), (1, 4)]),
    kind=st.sampled_from([nib.Nifti1Image, nib.Nifti2Image]),
)
def test_the_result_lies_where_the_scan_does(tmp_path_factory, angles, order, codes, kind):
    upright = nib.Nifti1Image(VOXELS, np.diag([1, 2, 3.0, 1])).as_reoriented(AXIS_ORDERS[order])
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(*angles), [90, -120, 70]) @ upright.affine
    image, folder = kind(np.asarray(upright.dataobj), None), tmp_path_factory.mktemp("tilted")
    image.header.set_qform(affine, codes[0])
    image.header.set_sform(affine if codes[1] else None, codes[1])
    image.to_filename(folder / "in.nii")
    scan = read_scan(folder / "in.nii")
    write_nifti(image_like(scan.image, scan.voxels.astype("f4"), ""), folder / "out.nii", compress=False)
    given, made = nib.load(folder / "in.nii"), nib.load(folder / "out.nii")
    assert np.array_equal(scan.affine, given.affine) and np.array_equal(made.affine, given.affine)
    assert np.array_equal(made.get_qform(), given.get_qform())
    assert (made.header["qform_code"], made.header["sform_code"]) == codes
    assert np.allclose(scan.affine, affine, atol=0.005)  # all that 32 bits keep of a quaternion near a half turn
    assert scan.notes == ()


NIFTI = nib.Nifti1Image(VOXELS, AFFINE).to_bytes()
IN_RAS = NRRD.replace("left-posterior", "right-anterior").replace("(0,2", "(0,-2").replace("(4", "(-4")
FILES = {
    "a.Nii.Gz": gzip.compress(NIFTI),
    "a.nIi": NIFTI,
    "raw.nrrd": NRRD.encode() + RAW,
    "crlf.NRRD": NRRD.replace("\n", "\r\n").encode() + RAW,
    "gzip.nrrd": PACKED_NRRD + gzip.compress(RAW),
    "bzip2.nrrd": NRRD.replace("raw", "bzip2").encode() + bz2.compress(RAW),
    "big.nrrd": NRRD.replace("little", "big").encode() + VOXELS.byteswap().tobytes("F"),
    "ras.nrrd": IN_RAS.replace("(10,20", "(-10,-20").encode() + RAW,
    "detached.nhdr": f"{NRRD[:-1]}data file: voxels.raw\n".encode(),
    "raw.mha": MHA.encode() + RAW,
    "crlf.mha": MHA.replace("\n", "\r\n").encode() + RAW,
    "zlib.mha": PACKED_MHA + zlib.compress(RAW),
    "big.mha": MHA.replace("MSB = False", "MSB = True").encode() + VOXELS.byteswap().tobytes("F"),
    "detached.mhd": MHA.replace("LOCAL", "voxels.raw").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_other_formats_and_spellings(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    (tmp_path / "voxels.raw").write_bytes(RAW)
    source = read_source(tmp_path / name)
    assert np.array_equal(source.scan.voxels, VOXELS) and np.array_equal(source.scan.affine, AFFINE)
    assert [file.name for file in source.files] == [name, "voxels.raw"][: 1 + ("detached" in name)]
    assert np.array_equal(image_like(source.scan.image, VOXELS.astype("f4"), "").affine, AFFINE)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_what_itk_writes(name, compressed, tmp_path):
    itk = pytest.importorskip("SimpleITK")
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.2, 0.1)) @ AFFINE
    nib.save(nib.Nifti1Image(VOXELS.astype("f4"), affine), tmp_path / "a.nii")
    itk.WriteImage(itk.ReadImage(tmp_path / "a.nii"), tmp_path / name, compressed)
    scan = read_scan(tmp_path / name)
    assert np.array_equal(scan.voxels, VOXELS) and np.allclose(scan.affine, affine, atol=1e-5)


BOMB = bytes(2**25)
BAD = {
    "cut.nrrd": (NRRD.encode() + RAW[:-2], "truncated"),
    "cut-gzip.nrrd": (PACKED_NRRD + gzip.compress(RAW)[:-4], "truncated"),
    "cut.mha": (MHA.encode() + RAW[:-2], "truncated"),
    "cut-zlib.mha": (PACKED_MHA + zlib.compress(RAW)[:-4], "truncated"),
    "bomb.nrrd": (PACKED_NRRD + gzip.compress(BOMB, 1), "more data"),
    "bomb.mha": (PACKED_MHA + zlib.compress(BOMB, 1), "more data"),
    "huge.mha": (MHA.replace("3 4 5", "2000 2000 2000").encode(), "over the limit"),
    "colour.mha": (f"ElementNumberOfChannels = 3\n{MHA}".encode() + 3 * RAW, "series of volumes"),
    "unoriented.nrrd": (NRRD.replace("left-posterior-superior", "3D-right-handed").encode() + RAW, "no orientation"),
    "unoriented.mha": (MHA.replace("TransformMatrix", "Comment").encode() + RAW, "no orientation"),
    "text.nrrd": (NRRD.replace("raw", "ascii").encode(), "stored as text"),
    "alone.mhd": (MHA.replace("LOCAL", "gone.raw").encode(), "gone.raw, is missing"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_in_little_memory(name, tmp_path):
    (tmp_path / name).write_bytes(BAD[name][0])
    tracemalloc.start()
    with pytest.raises(InputError, match=f"{name}: .*{BAD[name][1]}"):
        read_scan(tmp_path / name)
    assert tracemalloc.get_traced_memory()[1] < len(BOMB) / 4
    tracemalloc.stop()


def test_a_header_extension_is_never_held(tmp_path):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * len(BOMB)))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(image.to_bytes(), 1))
    tracemalloc.start()
    assert np.array_equal(read_scan(tmp_path / "a.nii.gz").voxels, VOXELS)
    assert tracemalloc.get_traced_memory()[1] < len(BOMB) / 4
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("given", "remedy"), [(VOXELS, "wrap it as"), (io.BytesIO(NIFTI), "give a path"), (7, "give a path")]
)
def test_what_is_neither_a_path_nor_an_image(given, remedy):
    with pytest.raises(InputError, match=f"the scan: .*{remedy}"):
        read_source(given)
    with pytest.raises(InputError, match=f"the mask: .*{remedy}"):
        read_source(nib.Nifti1Image(VOXELS, AFFINE), given)
