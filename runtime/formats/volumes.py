"""Reading a scan into checked voxels and a geometry in millimetres."""

import math
import os
import threading
import warnings
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.spatialimages import HeaderDataError, SpatialImage

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import SCAN_SUFFIXES, scan_suffix
from ptrt.runtime.imaging.scan import Scan, same_grid

ScanLike = str | PathLike[str] | SpatialImage

MAX_VOXELS = 2**28  # a 512 x 512 x 1024 scan
MAX_SIDE = 2048
MAX_PADDING_BYTES = 512
MAX_MGH_FOOTER_BYTES = 2**24
MAX_SHEAR_DEGREES = 10
QUATERNION_TOLERANCE = np.float32(1e-3)
SYNTHETIC_MARK = b"ptrt synthetic"

_NIBABEL_SETTINGS = threading.Lock()
_MILLIMETRES_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # NIFTI_UNITS_METER and NIFTI_UNITS_MICRON
_DAMAGE: Any = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    zlib.error,
    isal_zlib.error,
    HeaderDataError,
    MGHError,
    KeyError,
    TypeError,
)


def read_scan(source: ScanLike, name: str = "the image") -> Scan:
    """Read a file or take a loaded image. Whatever is not one 3D volume with an orientation is refused."""
    if not isinstance(source, SpatialImage):
        name = str(source)
    image = source if isinstance(source, SpatialImage) else open_image(Path(source))
    shape = _volume_shape(image, name)
    affine, notes = _affine_in_millimetres(image, name)
    try:
        voxels = _read_voxels(image) if _is_on_disk(image) else np.asanyarray(image.dataobj)
    except _DAMAGE as error:
        raise _damaged(name, error) from error
    return Scan(name, voxels.reshape(shape, order="A"), affine, image, notes)


def read_real_scans(paths: list[Path]) -> list[Scan]:
    """One subject's contrasts, which must be real and aligned, as ground truth has to be."""
    scans = [read_scan(path) for path in paths]
    for scan in scans:
        if is_synthetic(scan.image):
            raise InputError(f"{scan.name}: is synthetic; use real scans only")
        if not same_grid(scan, scans[0]):
            raise InputError(f"{scan.name}: not on the grid of {scans[0].name}; register the contrasts first")
    return scans


def open_image(path: Path) -> SpatialImage:
    """Read the header only."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise InputError(f"{path}: no such file; check the path")
    if not path.is_file() or scan_suffix(path) is None:
        raise InputError(f"{path}: not a scan that ptrt reads; give a file ending in {', '.join(SCAN_SUFFIXES)}")
    if path.stat().st_size == 0:
        raise InputError(f"{path}: the file is empty; copy or convert it again")
    try:
        image = _load_leniently(path)
    except ImageFileError as error:
        raise InputError(
            f"{path}: not a readable {scan_suffix(path)} file ({error}); "
            "if its name does not match its compression, rename it, else copy it again"
        ) from error
    except _DAMAGE as error:
        raise _damaged(str(path), error) from error
    if not isinstance(image, SpatialImage):
        raise InputError(f"{path}: holds {type(image).__name__} data, not a volume; give a 3D scan")
    for member in member_files(image):
        if not member.exists():
            raise InputError(f"{path}: its other half, {member.name}, is missing; put the two files together")
    return image


def _load_leniently(path: Path) -> Any:
    """Quietly, and with a quaternion that was rounded past unit length scaled back, as the NIfTI C library does."""
    headers = (nib.Nifti1Header, nib.Nifti2Header)
    with _NIBABEL_SETTINGS, warnings.catch_warnings(), nib.imageglobals.LoggingOutputSuppressor():
        warnings.simplefilter("ignore")
        strict = [header.quaternion_threshold for header in headers]
        try:
            for header in headers:
                header.quaternion_threshold = QUATERNION_TOLERANCE
            image: Any = nib.load(path, mmap=False)
        finally:
            for header, threshold in zip(headers, strict, strict=True):
                header.quaternion_threshold = threshold
    if isinstance(image.header, nib.Nifti1Header):
        parts = ("quatern_b", "quatern_c", "quatern_d")
        if (length := math.hypot(*(float(image.header[part]) for part in parts))) > 1 + 1e-7:
            for part in parts:
                image.header[part] = image.header[part] / length
    return image


def member_files(image: SpatialImage) -> list[Path]:
    """The one or two files that an image was read from."""
    names = (image.file_map[part].filename for part in ("header", "image") if part in image.file_map)
    return [Path(name) for name in names if name]


def is_synthetic(image: SpatialImage) -> bool:
    return isinstance(image.header, nib.Nifti1Header) and image.header["descrip"].item().startswith(SYNTHETIC_MARK)


def _damaged(name: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())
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
    unoriented = InputError(f"{name}: has no orientation, so left and right are unknown; convert it again from DICOM")
    if image.affine is None:
        raise unoriented
    affine = np.array(image.affine, dtype=float)
    if isinstance(header, nib.Nifti1Header):
        if not header["sform_code"] and not header["qform_code"]:
            raise unoriented
        scale = _MILLIMETRES_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
        if header["sform_code"] and header["qform_code"] and not _qform_matches(header, affine, 0.01 / scale):
            notes.append("the qform and sform disagree; using the sform")
        affine[:3] *= scale
    elif isinstance(header, nib.AnalyzeHeader) or (isinstance(image, nib.MGHImage) and not _mgh_is_oriented(image)):
        raise unoriented
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if not np.isfinite(affine).all() or not spacing.all():
        raise unoriented
    axes = affine[:3, :3] / spacing
    if np.abs(axes.T @ axes - np.eye(3)).max() > math.sin(math.radians(MAX_SHEAR_DEGREES)):
        raise InputError(f"{name}: its axes are sheared by over {MAX_SHEAR_DEGREES} degrees; resample it first")
    return affine, tuple(notes)


def _qform_matches(header: nib.Nifti1Header, sform: np.ndarray, tolerance: float) -> bool:
    try:
        return np.allclose(header.get_qform(), sform, atol=tolerance)
    except (ValueError, HeaderDataError):
        return False


def _is_on_disk(image: Any) -> bool:
    proxy = image.dataobj
    return type(proxy) is ArrayProxy and isinstance(proxy.file_like, str) and bool(scan_suffix(Path(proxy.file_like)))


def _open_stream(path: str) -> Any:
    return igzip.open(path) if path.lower().endswith("gz") else Path(path).open("rb")


def _mgh_is_oriented(image: Any) -> bool:
    """nibabel replaces a missing orientation with a default, and sets the flag that would tell."""
    if not _is_on_disk(image):
        return True
    with _open_stream(image.dataobj.file_like) as stream:
        return any(stream.read(30)[28:])


def _read_voxels(image: Any) -> np.ndarray:
    """Read to the end of the stream, which nibabel does not do, so that gzip checks its CRC."""
    proxy = image.dataobj
    is_mgh = isinstance(image, nib.MGHImage)
    with _open_stream(proxy.file_like) as stream:
        # In a single file, an offset of 0 means straight after the header.
        stream.seek(proxy.offset or (image.header.single_vox_offset if isinstance(image, nib.Nifti1Image) else 0))
        voxels: Any = np.empty(math.prod(proxy.shape), proxy.dtype)
        if (found := stream.readinto(voxels.view(np.uint8))) != voxels.nbytes:
            raise EOFError(f"{found:,} of {voxels.nbytes:,} bytes of voxels are there")
        allowed = MAX_MGH_FOOTER_BYTES if is_mgh else MAX_PADDING_BYTES
        if len(stream.read(allowed + 1)) > allowed:
            raise ValueError("there is more data than its header describes")
    voxels = voxels.reshape(proxy.shape, order="F")
    if (proxy.slope, proxy.inter) != (1, 0):
        voxels = voxels * np.float32(proxy.slope)
        voxels += np.float32(proxy.inter)
    return voxels
