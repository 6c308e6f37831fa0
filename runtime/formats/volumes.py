"""Reading a scan into checked voxels and a geometry in millimetres."""

import math
import os
import zlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import isal_zlib
from nibabel.freesurfer.mghformat import MGHError
from nibabel.spatialimages import HeaderDataError, SpatialImage

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.dicom.detection import is_dicom
from ptrt.runtime.formats.names import SCAN_SUFFIXES, scan_suffix, unread_format
from ptrt.runtime.formats.nifti_reading import (
    is_stored,
    mgh_is_oriented,
    open_mgh,
    open_nifti,
    open_nifti_bytes,
    read_voxels,
    unoriented,
)
from ptrt.runtime.imaging.scan import Scan, same_grid

ScanLike = str | PathLike[str] | SpatialImage | bytes | bytearray | memoryview

BYTES = (bytes, bytearray, memoryview)
MAX_VOXELS = 2**28  # a 512 x 512 x 1024 scan
MAX_SIDE = 2048
MAX_SHEAR_DEGREES = 10
SYNTHETIC_MARK = b"ptrt synthetic"

_MILLIMETRES_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # NIFTI_UNITS_METER and NIFTI_UNITS_MICRON
_DAMAGE: Any = (
    *(OSError, EOFError, ValueError, OverflowError, KeyError, IndexError, TypeError),
    *(zlib.error, isal_zlib.error, HeaderDataError, MGHError),
)


def read_scan(source: ScanLike, name: str = "the image", slices: Sequence[Path] = ()) -> Scan:
    """Read a file, a DICOM series or a NIfTI's bytes, or take an image. All but one oriented volume is refused.

    `slices` picks one DICOM series' files from a folder that holds several.
    """
    if isinstance(source, SpatialImage):
        image = source
    elif isinstance(source, BYTES):
        try:
            image = open_nifti_bytes(bytes(source), name)
        except _DAMAGE as error:
            raise _damaged(name, error) from error
    elif is_dicom(path := as_path(source, name)):
        from ptrt.runtime.formats.dicom.reading import read_series

        image, name = read_series(path, slices).image, str(path)
    else:
        image, name = open_image(path), str(path)
    grid = grid_of(image, name)
    try:
        voxels = read_voxels(image) if is_stored(image) else np.asanyarray(image.dataobj)
    except _DAMAGE as error:
        raise _damaged(name, error) from error
    return Scan(name, voxels.reshape(grid.voxels.shape, order="A"), grid.affine, image, grid.notes)


def as_path(source: object, name: str) -> Path:
    if isinstance(source, str | PathLike):
        return Path(os.fsdecode(source))
    remedy = "an array has no orientation, so wrap it as nibabel.Nifti1Image(array, affine)"
    remedy = remedy if hasattr(source, "shape") else "give a path, a nibabel image or the bytes of a NIfTI file"
    raise InputError(f"{name}: is of type {type(source).__name__}, which ptrt does not read; {remedy}")


def grid_of(image: SpatialImage, name: str) -> Scan:
    """The scan's geometry, from its header alone. Its voxels are all zero."""
    shape = _volume_shape(image, name)
    affine, notes = _affine_in_millimetres(image, name)
    return Scan(name, np.broadcast_to(np.uint8(0), shape), affine, image, notes)


def read_real_scan(path: Path, slices: Sequence[Path] = ()) -> Scan:
    scan = read_scan(path, slices=slices)
    if is_synthetic(scan.image):
        raise InputError(f"{scan.name}: is synthetic; use real scans only")
    return scan


def read_real_scans(paths: list[Path]) -> list[Scan]:
    """One subject's contrasts, which must be real and aligned, as ground truth has to be."""
    scans = [read_real_scan(path) for path in paths]
    for scan in scans:
        if not same_grid(scan, scans[0]):
            raise InputError(f"{scan.name}: not on the grid of {scans[0].name}; register the contrasts first")
    return scans


def open_image(path: Path) -> SpatialImage:
    """Read the header only."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise InputError(f"{path}: no such file; check the path")
    if kind := unread_format(path):
        raise InputError(f"{path}: ptrt does not read {kind}; convert it to .nii.gz")
    if not path.is_file() or (suffix := scan_suffix(path)) is None:
        raise InputError(f"{path}: not a scan that ptrt reads; give DICOM or one of {', '.join(SCAN_SUFFIXES)}")
    if path.stat().st_size == 0:
        raise InputError(f"{path}: the file is empty; copy or convert it again")
    try:
        if suffix in (".nrrd", ".nhdr", ".mha", ".mhd"):
            from ptrt.runtime.formats.itk_reading import open_metaimage, open_nrrd

            return open_metaimage(path) if suffix.startswith(".m") else open_nrrd(path)
        return open_mgh(path) if suffix in (".mgz", ".mgh") else open_nifti(path)
    except _DAMAGE as error:
        raise _damaged(str(path), error) from error


def member_files(image: SpatialImage) -> list[Path]:
    """The one or two files that an image was read from."""
    names = (image.file_map[part].filename for part in ("header", "image") if part in image.file_map)
    return list(dict.fromkeys(Path(name) for name in names if name))


def is_synthetic(image: SpatialImage) -> bool:
    return isinstance(image.header, nib.Nifti1Header) and image.header["descrip"].item().startswith(SYNTHETIC_MARK)


def _damaged(name: str, error: Exception) -> InputError:
    cause = f"{error} is missing or unknown" if type(error) is KeyError else " ".join(str(error).split())[:160]
    return InputError(f"{name}: cannot be read; it may be truncated or corrupt ({cause}); copy or convert it again")


def _volume_shape(image: SpatialImage, name: str) -> tuple[int, ...]:
    shape = tuple(int(side) for side in image.shape)
    size = "x".join(map(str, shape))
    if math.prod(shape[3:]) != 1:
        raise InputError(f"{name}: a series of volumes ({size}), not one scan; extract the volume you want")
    if len(shape) < 3 or min(shape[:3]) < 1:
        raise InputError(f"{name}: not a 3D volume ({size}); give a whole scan")
    if math.prod(shape) > MAX_VOXELS or max(shape) > MAX_SIDE:
        raise InputError(f"{name}: {size} is over the limit of {MAX_VOXELS:,} voxels and {MAX_SIDE} a side; crop it")
    if image.get_data_dtype().kind not in "iuf":
        kind = "complex" if image.get_data_dtype().kind == "c" else "RGB"
        raise InputError(f"{name}: holds {kind} data; give a magnitude image with one value per voxel")
    return shape[:3]


def _affine_in_millimetres(image: SpatialImage, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    header, notes = image.header, []
    if image.affine is None:
        raise unoriented(name)
    affine = np.array(image.affine, dtype=float)
    if isinstance(header, nib.Nifti1Header):
        if not header["sform_code"] and not header["qform_code"]:
            raise unoriented(name)
        scale = _MILLIMETRES_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
        if header["sform_code"] and header["qform_code"] and not _qform_matches(header, affine, 0.01 / scale):
            notes.append("the qform and sform disagree; using the sform")
        affine[:3] *= scale
    elif isinstance(header, nib.AnalyzeHeader) or (isinstance(image, nib.MGHImage) and not mgh_is_oriented(image)):
        raise unoriented(name)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if not np.isfinite(affine).all() or not spacing.all():
        raise unoriented(name)
    axes = affine[:3, :3] / spacing
    if np.abs(axes.T @ axes - np.eye(3)).max() > math.sin(math.radians(MAX_SHEAR_DEGREES)):
        raise InputError(f"{name}: its axes are sheared by over {MAX_SHEAR_DEGREES} degrees; resample it first")
    return affine, tuple(notes)


def _qform_matches(header: nib.Nifti1Header, sform: np.ndarray, tolerance: float) -> bool:
    try:
        return np.allclose(header.get_qform(), sform, atol=tolerance)
    except (ValueError, HeaderDataError):
        return False
