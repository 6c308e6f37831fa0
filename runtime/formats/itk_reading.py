"""Opening NRRD and MetaImage (MHA) files, as 3D Slicer and ITK write them.

Their light libraries inflate a file without any bound, and MetaImage's cannot read a header alone. So pynrrd
reads only headers, MetaImage's `key = value` lines are read here, and voxels are read as NIfTI's are.
"""

import bz2
import io
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.fileholders import FileHolder

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.nifti_reading import oriented_image, unoriented
from ptrt.runtime.formats.streams import MAX_PADDING_BYTES, read_array

MAX_HEADER_BYTES = 2**20
_LPS = (-1, -1, 1)
_NRRD_SPACES = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps"), _LPS),
}
_NRRD_ENCODINGS: dict[str, Callable[[Any], Any]] = {
    "raw": lambda stream: stream,
    **dict.fromkeys(("gzip", "gz"), igzip.open),
    **dict.fromkeys(("bzip2", "bz2"), bz2.open),
}
_MILLIMETRES = {"": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001, "microns": 0.001}
_META_TYPES = {
    "CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4", "LONG": "i4",
    "ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8", "FLOAT": "f4", "DOUBLE": "f8",
}  # fmt: skip


@dataclass(frozen=True)
class _Voxels:
    """A nibabel array proxy: nothing is read until the size has been checked."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    decode: Callable[[Any], Any]
    is_proxy = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            return np.asarray(read_array(self.decode(stream), self.shape, self.dtype), dtype)


def open_nrrd(path: Path) -> nib.Nifti1Image:
    import nrrd

    start = _start_of(path)
    try:
        header = nrrd.read_header(start)
        # pynrrd tells the type, with its byte order, only of data that it has read.
        one_voxel = {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
        kind = {field: header[field] for field in ("type", "endian") if field in header}
        dtype = nrrd.read_data(one_voxel | kind, io.BytesIO(bytes(8))).dtype
    except (nrrd.NRRDError, StopIteration, IndexError) as error:
        raise ValueError(str(error)) from error
    skips = any(header.get(field) for field in ("line skip", "lineskip", "byte skip", "byteskip"))
    if skips or header["encoding"] not in _NRRD_ENCODINGS:
        raise _unusual(path)
    signs = _NRRD_SPACES.get(header.get("space", "").lower())
    if signs is None or "space directions" not in header:
        raise unoriented(str(path))
    axes = np.array([axis if axis is not None else [np.nan] * 3 for axis in header["space directions"]], float)
    spatial, sizes = np.isfinite(axes).all(axis=1), header["sizes"]
    shape = (*sizes[spatial], *sizes[~spatial])  # any other axis is refused later, unless its length is one
    scale = _MILLIMETRES[header.get("space units", ["mm"])[0]]
    detached = header.get("data file") or header.get("datafile")
    file, offset = (path.parent / detached, 0) if detached else (path, start.tell())
    voxels = _Voxels(file, offset, tuple(map(int, shape)), dtype, _NRRD_ENCODINGS[header["encoding"]])
    return _image(path, voxels, scale * axes[spatial], scale * header.get("space origin", np.zeros(3)), signs)


def open_metaimage(path: Path) -> nib.Nifti1Image:
    start, header = _start_of(path), {}
    for line in start:
        key, _, value = line.decode("utf-8-sig", "surrogateescape").partition("=")
        header[key.strip()] = value.strip()
        if "ElementDataFile" in header:
            break

    def numbers(*synonyms: str) -> np.ndarray | None:
        return next((np.array(header[key].split(), float) for key in synonyms if key in header), None)

    def is_set(*synonyms: str) -> bool:
        return any(header.get(key, "").lower() in ("true", "1") for key in synonyms)

    name, shape = header["ElementDataFile"], tuple(map(int, header["DimSize"].split()))
    if name.startswith("LIST") or "%" in name or header.get("HeaderSize", "0") != "0":
        raise _unusual(path)
    if (channels := int(header.get("ElementNumberOfChannels", 1))) > 1:
        shape += (channels,)
    directions, spacing = (
        numbers("TransformMatrix", "Rotation", "Orientation"),
        numbers("ElementSpacing", "ElementSize"),
    )
    if directions is None or spacing is None:
        raise unoriented(str(path))
    order = ">" if is_set("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    dtype = np.dtype(order + _META_TYPES[header["ElementType"].removeprefix("MET_")])

    def decode(stream: Any) -> Any:
        if not is_set("CompressedData"):
            return stream
        most, inflater = math.prod(shape) * dtype.itemsize + MAX_PADDING_BYTES + 1, zlib.decompressobj()
        content = inflater.decompress(stream.read(2 * most), most)
        if not inflater.eof and len(content) < most:
            raise EOFError("its compressed data ends early")
        return io.BytesIO(content)

    file, offset = (path, start.tell()) if name.upper() == "LOCAL" else (path.parent / name, 0)
    axes, origin = directions.reshape(len(spacing), -1) * spacing[:, None], numbers("Offset", "Position", "Origin")
    voxels = _Voxels(file, offset, shape, dtype, decode)
    return _image(path, voxels, axes[:3, :3], np.zeros(3) if origin is None else origin[:3], _LPS)


def _start_of(path: Path) -> io.BytesIO:
    with path.open("rb") as stream:
        return io.BytesIO(stream.read(MAX_HEADER_BYTES))


def _unusual(path: Path) -> InputError:
    return InputError(f"{path}: its voxels are stored as text, in pieces or after other data; save it again as NIfTI")


def _image(path: Path, voxels: Any, axes: np.ndarray, origin: np.ndarray, signs: tuple[int, ...]) -> nib.Nifti1Image:
    """Each row of `axes` is one voxel's step. `signs` turn the file's space into RAS."""
    if axes.shape != (3, 3):
        raise InputError(f"{path}: not a 3D volume ({'x'.join(map(str, voxels.shape))}); give a whole scan")
    if not voxels.file.is_file():
        raise InputError(f"{path}: its other half, {voxels.file.name}, is missing; put the two files together")
    affine = np.diag([*signs, 1]) @ nib.affines.from_matvec(axes.T, origin)
    if not np.isfinite(affine).all() or not np.linalg.det(affine):
        raise unoriented(str(path))
    image = oriented_image(voxels, affine)
    image.file_map = {"header": FileHolder(str(path)), "image": FileHolder(str(voxels.file))}
    return image
