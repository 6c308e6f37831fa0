"""A volume as a NIfTI image on its source's exact grid, and as a file."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from ptrt.runtime.core.errors import OutputError
from ptrt.runtime.formats.names import scan_stem, scan_suffix
from ptrt.runtime.formats.volumes import SYNTHETIC_MARK

# Only these are copied, so that neither the source's scaling nor its free text can reach the result.
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def image_like(source: Any, voxels: np.ndarray, description: str) -> nib.Nifti1Image:
    """`description` follows the mark that says the image is synthetic."""
    return on_grid_of(
        source, voxels.astype(np.float32, copy=False), SYNTHETIC_MARK + f" {description}; not for diagnosis".encode()
    )


def on_grid_of(source: Any, voxels: np.ndarray, description: bytes) -> nib.Nifti1Image:
    kind = nib.Nifti2Image if isinstance(source.header, nib.Nifti2Header) else nib.Nifti1Image
    header = kind.header_class()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(source.shape)
    if isinstance(source.header, nib.Nifti1Header):
        for field in _GEOMETRY_FIELDS:
            header[field] = source.header[field]
    else:
        header.set_qform(source.affine, "scanner")
        header.set_sform(source.affine, "scanner")
        header.set_xyzt_units("mm")
    header["descrip"] = description
    return kind(voxels.reshape(source.shape, order="A"), source.affine, header)


def check_nifti_name(path: Path) -> None:
    if scan_suffix(path) not in (".nii", ".nii.gz"):
        raise OutputError(f"{path}: ptrt writes .nii.gz or .nii, or a folder when it reads DICOM; change the name")


def deviation_path(path: Path) -> Path:
    """out.nii.gz gives out_sd.nii.gz."""
    stem = scan_stem(path)
    return path.with_name(f"{stem}_sd{path.name[len(stem) :]}")


def write_nifti(image: nib.Nifti1Image, file: Path, *, compress: bool) -> None:
    with file.open("wb") as stream:
        stream_nifti(image, stream, compress=compress)


def stream_nifti(image: nib.Nifti1Image, stream: Any, *, compress: bool) -> None:
    """Equal images give equal bytes: the gzip header holds no name or time."""
    if compress:
        with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed:
            image.to_stream(compressed)
    else:
        image.to_stream(stream)
