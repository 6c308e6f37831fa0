"""However a brain is stored, it gives the same image."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import AXIS_ORDERS, phantom
from scipy import ndimage

from ptrt.runtime.bundle.agreement import IDENTICAL_DB, compare

pytestmark = pytest.mark.plain_install

CLEAN = phantom("t1", shape=(132, 156, 20), spacing=(1, 1, 6))
VOXELS = np.asarray(CLEAN.dataobj).astype(np.float32)
BRAIN = VOXELS > 0


@pytest.fixture(scope="module")
def agreement(synthesizer):
    expected = synthesizer.run(CLEAN, source="t1").image.get_fdata()

    def measure(scan):
        made = nib.as_closest_canonical(nib.squeeze_image(synthesizer.run(scan, source="t1").image)).get_fdata()
        assert np.count_nonzero((made > 0) != BRAIN) < 10
        return compare(expected, made, BRAIN).decibels

    return measure


def image(voxels, kind=nib.Nifti1Image, **header):
    made = kind(voxels, CLEAN.affine, dtype=voxels.dtype)
    for field, value in header.items():
        made.header[field] = value
    return made


def changed(*places_and_values):
    voxels = VOXELS.copy()
    for place, value in places_and_values:
        voxels[place] = value
    return image(voxels)


def with_forms(qform, sform, unit="mm", scale=1.0):
    made = nib.Nifti1Image(VOXELS, None)
    for setter, affine in ((made.set_qform, qform), (made.set_sform, sform)):
        setter(None if affine is None else np.diag([scale] * 3 + [1]) @ affine, 0 if affine is None else 1)
    made.header.set_xyzt_units(unit)
    return made


def big_endian():
    return nib.Nifti1Image(VOXELS.astype(">i2"), CLEAN.affine, nib.Nifti1Header(endianness=">"), dtype=">i2")


def rescaled():
    made = image((2 * VOXELS - 600).astype(np.int16))
    made.header.set_slope_inter(0.5, 300)
    return made


SHEAR = np.array([[1, 0.02, 0, 0], [0, 1, 0.03, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
Z_SCORES = (VOXELS - VOXELS[BRAIN].mean()) / VOXELS[BRAIN].std()
VARIANTS = {
    **{str(np.dtype(kind)): image(VOXELS.astype(kind)) for kind in ("u2", "i4", "u4", "i8", "u8", "f4", "f8")},
    "big-endian": big_endian(),
    "slope and intercept": rescaled(),
    "near 1e-7": image(VOXELS * np.float32(1e-10)),
    "near 1e7": image(VOXELS * np.float32(1e4)),
    "extreme voxels": changed(((60, 70, 10), 1e9), ((40, 90, 8), -1e9)),
    "a stray voxel in the air": changed(((1, 2, 0), 1e6)),
    "negative voxels": changed(((57, 78, 10), -30), ((75, 78, 10), -5)),
    "NaN background": changed((~BRAIN, np.nan)),
    "NaN and infinity in the brain": changed(((60, 40, 10), np.nan), ((50, 90, 9), np.inf), ((80, 60, 9), -np.inf)),
    "trailing axis": image(VOXELS[..., None]),
    "z-scored brain": image(Z_SCORES * BRAIN),
    "z-scored volume": image(Z_SCORES),
    "offset": image(VOXELS + 1024),
    "constant background": changed((~BRAIN, -1000)),
    "two backgrounds": image((VOXELS + 100) * np.pad(np.ones((124, 150, 20), "f4"), [(4, 4), (3, 3), (0, 0)])),
    "qform only": with_forms(CLEAN.affine, None),
    "sform only": with_forms(None, CLEAN.affine),
    "shear": with_forms(None, SHEAR @ CLEAN.affine),
    "metres": with_forms(CLEAN.affine, CLEAN.affine, "meter", 1e-3),
    "microns": with_forms(CLEAN.affine, CLEAN.affine, "micron", 1e3),
    "NIfTI-2": image(VOXELS, nib.Nifti2Image),
}

# These change voxels or their spacing, or round them differently. The others hold the very same numbers.
ALTERED = {"near 1e-7", "near 1e7", "extreme voxels", "a stray voxel in the air", "negative voxels"}
ALTERED |= {"NaN and infinity in the brain", "z-scored brain", "z-scored volume", "offset", "two backgrounds", "shear"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_stored_differently(variant, agreement, tmp_path):
    nib.save(VARIANTS[variant], tmp_path / "scan.nii")
    assert agreement(tmp_path / "scan.nii") >= (40 if variant in ALTERED else IDENTICAL_DB)


@pytest.mark.parametrize("name", ["a.b c/é ü.v2.nii.gz", "SCAN.NII.GZ", "SCAN.NII", "pair.hdr", "PAIR.IMG", "t.mgz"])
def test_named_differently(name, agreement, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    nib.save(CLEAN, path)
    assert agreement(path) == IDENTICAL_DB


def test_every_axis_order(agreement):
    assert min(agreement(CLEAN.as_reoriented(order)) for order in AXIS_ORDERS) >= 100


@pytest.mark.parametrize("excess", [1e-7, 1e-5])
def test_a_quaternion_rounded_past_unit_length(excess, agreement, tmp_path):
    turned = CLEAN.as_reoriented([[0, -1], [1, -1], [2, 1]])
    header = nib.Nifti1Header()
    header.set_data_shape(turned.shape)
    header.set_qform(turned.affine, 1)
    header["quatern_d"], header["vox_offset"] = 1 + excess, 352
    (tmp_path / "q.nii").write_bytes(header.binaryblock + bytes(4) + turned.get_fdata(dtype="f4").tobytes("F"))
    assert agreement(tmp_path / "q.nii") >= 100


def test_the_sform_wins_and_the_result_says_so(synthesizer, agreement):
    torn = with_forms(np.diag([-1, 1, 1, 1]) @ CLEAN.affine, CLEAN.affine)
    assert agreement(torn) >= 100
    assert "the qform and sform disagree; using the sform" in synthesizer.run(torn, source="t1").notes


def test_a_loose_or_soft_mask_changes_nothing(synthesizer):
    soft = (255 * ndimage.gaussian_filter(ndimage.binary_dilation(BRAIN, iterations=2).astype(float), 1)).astype("u1")
    expected = synthesizer.run(CLEAN, source="t1").image.get_fdata()
    for mask in (soft, (soft > 0).astype("u1")):
        assert np.array_equal(synthesizer.run(CLEAN, source="t1", mask=image(mask)).image.get_fdata(), expected)


def test_a_field_of_view_over_256_mm(synthesizer):
    padded = nib.Nifti1Image(np.pad(VOXELS, [(101, 90), (83, 100), (3, 0)]), CLEAN.affine)
    made, expected = (synthesizer.run(scan, source="t1").image.get_fdata() for scan in (padded, CLEAN))
    assert np.array_equal(made[101:-90, 83:-100, 3:], expected)


@pytest.mark.parametrize(
    "variant", ["metres", "qform only", "shear", "trailing axis", "slope and intercept", "NIfTI-2"]
)
def test_the_output_has_the_input_s_geometry_and_nothing_else_of_it(variant, synthesizer, tmp_path):
    nib.save(VARIANTS[variant], tmp_path / "plain.nii")
    given = nib.load(tmp_path / "plain.nii")
    given.header["cal_max"], given.header["descrip"], given.header["aux_file"] = 99, b"Jane Doe", b"Jane Doe"
    given.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    synthesizer.run(given, source="t1").save(tmp_path / "out.nii")
    made = nib.load(tmp_path / "out.nii")
    assert (type(made), made.shape) == (type(given), given.shape)
    for field in ("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_z", "quatern_d", "qoffset_y"):
        assert np.array_equal(made.header[field], given.header[field]), field
    assert (made.get_data_dtype(), made.dataobj.slope, made.dataobj.inter) == (np.float32, 1, 0)
    assert made.header["cal_max"] == 0
    assert made.header["descrip"] == b"ptrt synthetic T2 from T1; not for diagnosis"
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()
    assert np.median(made.get_fdata()[BRAIN]) == pytest.approx(1000, rel=0.25)
