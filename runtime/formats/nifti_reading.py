"""Opening NIfTI and MGH files by their fixed headers alone.

`nibabel.load` would read header extensions of any size, refuse a suffix in mixed case, and log to the terminal.
"""

import logging
import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.fileholders import FileHolder
from nibabel.freesurfer.mghformat import MGHHeader
from nibabel.spatialimages import SpatialImage

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import scan_stem, scan_suffix
from ptrt.runtime.formats.streams import GZIP_MAGIC, MAX_PADDING_BYTES, Content, open_stream, read_array

MAX_EXTENSION_BYTES = 2**26
MAX_MGH_FOOTER_BYTES = 2**24
QUATERNION_EXCESS = 1e-3
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_CIFTI_INTENTS = range(3000, 3100)
_UNHEARD = logging.Logger(__name__, logging.CRITICAL + 1)


def open_nifti(path: Path) -> SpatialImage:
    header_file, image_file = _halves(path)
    with header_file.open("rb") as stream:
        matches = (stream.read(2) == GZIP_MAGIC) == header_file.name.lower().endswith("gz")
    if not matches:
        raise InputError(f"{path}: its name does not match its compression; add or remove .gz")
    files = {"image": FileHolder(str(image_file))}
    files |= {} if header_file == image_file else {"header": FileHolder(str(header_file))}
    with open_stream(header_file) as stream:
        return _open(stream, str(image_file), files, str(path), f"{scan_suffix(path)} file")


def open_nifti_bytes(content: bytes, name: str) -> SpatialImage:
    """Of a .nii or a .nii.gz. The voxels are not read yet."""
    with open_stream(stored := Content(content)) as stream:
        return _open(stream, stored, {"image": FileHolder()}, name, ".nii or .nii.gz")


def _open(stream: Any, voxels: str | Content, files: dict[str, FileHolder], name: str, form: str) -> SpatialImage:
    block, is_single = stream.read(nib.Nifti2Header.sizeof_hdr), "header" not in files
    kinds: Any = (nib.Nifti1Image, nib.Nifti2Image) if is_single else (nib.Nifti1Pair, nib.Nifti2Pair)
    kind = next((kind for kind in kinds if kind.header_class.may_contain_header(block)), None)
    if kind is None and not is_single and nib.AnalyzeHeader.may_contain_header(block):
        raise unoriented(name)
    if kind is None:
        raise InputError(f"{name}: not a readable {form}, as it has no NIfTI header; convert it again")
    header = kind.header_class(block[: kind.header_class.sizeof_hdr], check=False)
    if int(header["intent_code"]) in _CIFTI_INTENTS:
        raise InputError(f"{name}: holds CIFTI data, not a volume; give a 3D scan")
    header.check_fix(_UNHEARD)
    if header.get_data_offset() > MAX_EXTENSION_BYTES:
        raise InputError(
            f"{name}: its header extensions are over the limit of {MAX_EXTENSION_BYTES:,} bytes; drop them"
        )
    _shorten_quaternion(header)
    proxy = ArrayProxy(voxels, header, mmap=False)
    header.set_data_offset(0)
    return kind(proxy, header.get_best_affine(), header, file_map=files)


def open_mgh(path: Path) -> SpatialImage:
    with open_stream(path) as stream:
        header = MGHHeader.from_fileobj(stream)
    proxy = ArrayProxy(str(path), header, mmap=False)
    return nib.MGHImage(proxy, header.get_affine(), header, file_map={"image": FileHolder(str(path))})


def oriented_image(voxels: Any, affine: np.ndarray) -> nib.Nifti1Image:
    """A scan from another format as NIfTI, with nothing in its header but its geometry."""
    image = nib.Nifti1Image(voxels, affine, dtype=voxels.dtype.newbyteorder("="))
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def unoriented(name: str) -> InputError:
    return InputError(f"{name}: has no orientation, so left and right are unknown; convert it again from DICOM")


def _halves(path: Path) -> tuple[Path, Path]:
    """The file with the header and the file with the voxels."""
    suffix, stem = scan_suffix(path) or "", scan_stem(path)
    if suffix.startswith(".nii"):
        return path, path
    wanted = ".img" if suffix.startswith(".hdr") else ".hdr"
    own = path.name[len(stem) :]
    spellings = [half + ending for half in (wanted, wanted.upper(), wanted.title()) for ending in (own[4:], "", ".gz")]
    other = next((file for spelling in spellings if (file := path.with_name(stem + spelling)).is_file()), None)
    if other is None:
        raise InputError(f"{path}: its other half, {stem}{spellings[0]}, is missing; put the two files together")
    return (path, other) if wanted == ".img" else (other, path)


def _shorten_quaternion(header: Any) -> None:
    """One that was rounded past unit length is scaled back, as in the NIfTI C library. One just short is a tilt."""
    length = math.hypot(*(float(header[part]) for part in _QUATERNION))
    if abs(header.quaternion_threshold) <= length**2 - 1 < QUATERNION_EXCESS:
        for part in _QUATERNION:
            header[part] = float(header[part]) / length


def is_stored(image: Any) -> bool:
    """Whether its voxels still lie in a file, or in a file's content, that `read_voxels` reads."""
    stored = image.dataobj.file_like if type(image.dataobj) is ArrayProxy else None
    return isinstance(stored, Content) or (isinstance(stored, str) and bool(scan_suffix(Path(stored))))


def mgh_is_oriented(image: Any) -> bool:
    """nibabel replaces a missing orientation with a default, and sets the flag that would tell."""
    if not is_stored(image):
        return True
    with open_stream(image.dataobj.file_like) as stream:
        return any(stream.read(30)[28:])


def read_voxels(image: Any) -> np.ndarray:
    """Of a stored image, with slope and intercept applied."""
    proxy = image.dataobj
    padding = MAX_MGH_FOOTER_BYTES if isinstance(image, nib.MGHImage) else MAX_PADDING_BYTES
    with open_stream(proxy.file_like) as stream:
        # In a single file, an offset of 0 means straight after the header.
        stream.seek(proxy.offset or (image.header.single_vox_offset if isinstance(image, nib.Nifti1Image) else 0))
        voxels = read_array(stream, proxy.shape, proxy.dtype, padding)
    if (proxy.slope, proxy.inter) != (1, 0):
        voxels = voxels * np.float32(proxy.slope)
        voxels += np.float32(proxy.inter)
    return voxels
