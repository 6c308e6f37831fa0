"""Writing voxels as a new, derived MR series in the study and frame of reference of their source."""

import copy
import math
import os
import uuid
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.core.files import atomic_folder, check_output
from ptrt.runtime.core.tasks import ENHANCED, UNENHANCED
from ptrt.runtime.formats.dicom.files import import_pydicom, parsing, read_header
from ptrt.runtime.formats.dicom.frames import Frame
from ptrt.runtime.formats.dicom.reading import Series
from ptrt.runtime.formats.names import scan_suffix
from ptrt.runtime.formats.tags import MANUFACTURER

# Any program that saves a file again puts its own UID here, so this marks a file as ours and untouched.
IMPLEMENTATION_UID = "2.25.325048080694982127162736677716999124682"
NOTICE = "Synthetic image computed by ptrt, not acquired. For research, not for diagnosis."

# Only what is listed passes from the source, so no acquisition parameter or private tag can.
_COPIED_OR_EMPTY = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID",
    "AccessionNumber", "ReferringPhysicianName", "PatientPosition", "PositionReferenceIndicator",
)  # fmt: skip
_COPIED_IF_PRESENT = (
    "SpecificCharacterSet", "IssuerOfPatientID", "PatientAge", "PatientSize", "PatientWeight", "StudyDescription",
    "PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence",
    "LongitudinalTemporalInformationModified", "BurnedInAnnotation",
    "LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod",
)  # fmt: skip
_REQUIRED_BUT_UNKNOWN = ("ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength")
_FEWEST_LEVELS = 1000
_FINEST_SLOPE = 2.0**-10


def check_output_folder(folder: Path, *, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuse a folder that cannot be replaced whole without loss. `inputs` are files or folders."""
    place, sources = folder.resolve(), list(inputs)
    if any(source.resolve().is_relative_to(place) for source in sources):
        raise OutputError(f"{folder}: the output folder is or holds an input; choose another folder")
    if any(place.is_relative_to(series) for series in _series_folders(sources)):
        raise OutputError(f"{folder}: the output folder is or lies in the input series; choose a folder outside it")
    if not place.exists():
        check_output(folder, overwrite=overwrite)
        return
    if not place.is_dir():
        raise OutputError(f"{folder}: exists and is not a folder; choose another name")
    if os.path.ismount(place) or place == Path.cwd():
        raise OutputError(f"{folder}: a mount point or the current folder cannot be replaced; name a new folder in it")
    if not all(os.access(level, os.R_OK | os.W_OK | os.X_OK) for level in (place, place.parent)):
        raise OutputError(f"{folder}: cannot write there; choose another folder")
    entries = sorted(place.iterdir())
    series = None
    for entry in entries:
        uid = _own_series_uid(entry)
        series = series or uid
        if uid is None or uid != series:
            raise OutputError(
                f"{folder}: holds {entry.name}, and even --overwrite replaces nothing but one series that ptrt "
                "wrote; choose a new or empty folder"
            )
    if entries and not overwrite:
        raise OutputError(f"{folder}: already holds a series; choose another folder or pass --overwrite")


def _series_folders(inputs: list[Path]) -> list[Path]:
    """Folders given as inputs, and folders of slices. A lone enhanced file or a mask does not claim its folder."""
    parents = Counter(path.parent for path in set(inputs) if not path.is_dir() and not scan_suffix(path))
    folders = [path for path in inputs if path.is_dir()] + [path for path, count in parents.items() if count > 1]
    return [folder.resolve() for folder in folders]


def _own_series_uid(path: Path) -> str | None:
    """The series of a file that ptrt wrote. None for anything else."""
    try:
        dataset = read_header(path) if path.is_file() and not path.is_symlink() else None
        with parsing(path):
            if dataset is None or dataset.file_meta.get("ImplementationClassUID") != IMPLEMENTATION_UID:
                return None
            return str(dataset.SeriesInstanceUID)
    except InputError:
        return None


def write_series(series: Series, voxels: np.ndarray, folder: Path, *, description: str, target: str) -> None:
    """Write one classic MR file per slice of `series`. An earlier series by ptrt in `folder` is replaced."""
    if voxels.shape != series.image.shape:
        raise ValueError(f"voxels of shape {voxels.shape} are not on the series' grid, {series.image.shape}")
    slope = _rescale_slope(voxels)
    # Again, because the folder may have gained a file since the caller checked.
    check_output_folder(folder, overwrite=True, inputs=series.files)

    dataset = _inherit(series)
    _describe_series(dataset, series, description, target)
    _describe_pixels(dataset, series, voxels, slope)
    with atomic_folder(folder.resolve() if folder.is_symlink() else folder) as staged:
        for at, frame in enumerate(series.frames):
            _describe_slice(dataset, frame, at + 1)
            dataset.add_new("PixelData", "OW", np.rint(voxels[:, :, at].T / np.float32(slope)).astype("<i2").tobytes())
            dataset.save_as(staged / f"{at + 1:04d}.dcm", enforce_file_format=True)


def _rescale_slope(voxels: np.ndarray) -> float:
    """1 wherever whole numbers are fine enough, because some viewers mishandle a rescale in an MR image."""
    peak, largest = max(float(voxels.max()), -float(voxels.min())), np.iinfo(np.int16).max
    if not math.isfinite(peak):
        raise ValueError("the voxels must be finite")
    if _FEWEST_LEVELS <= peak <= largest:
        return 1.0
    return 2.0 ** math.ceil(math.log2(max(peak / largest, _FINEST_SLOPE)))  # a power of two divides exactly


def _new_uid() -> str:
    return import_pydicom().uid.generate_uid(prefix=None)  # from a random UUID, which needs no registered root


def _decimals(values: Any) -> list[str]:
    """Within the 16 characters that a decimal string may have."""
    return [f"{value:.10g}" for value in np.round(np.ravel(values).astype(float), 10)]


def _inherit(series: Series) -> Any:
    dataset, source = import_pydicom().Dataset(), series.header
    with parsing(series.files[0]):
        for keyword in _COPIED_OR_EMPTY:
            setattr(dataset, keyword, None)
        # Anonymisers sometimes remove these two, and no image is valid without them. One source's results share them.
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
            origin = ascii((keyword, series.files[0].resolve(), source.get("SeriesInstanceUID")))
            setattr(dataset, keyword, f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, origin).int}")
        for keyword in (*_COPIED_OR_EMPTY, *_COPIED_IF_PRESENT, "StudyInstanceUID", "FrameOfReferenceUID"):
            if source.get(keyword):
                dataset.add(copy.deepcopy(source[keyword]))
        dataset.remove_private_tags()
    return dataset


def _describe_series(dataset: Any, series: Series, description: str, target: str) -> None:
    pydicom, now = import_pydicom(), datetime.now()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.file_meta.ImplementationClassUID = IMPLEMENTATION_UID
    dataset.file_meta.ImplementationVersionName = "PTRT"
    dataset.SOPClassUID = pydicom.uid.MRImageStorage
    dataset.Modality = "MR"
    dataset.BodyPartExamined = "BRAIN"
    dataset.Manufacturer = dataset.ManufacturerModelName = MANUFACTURER
    dataset.SoftwareVersions = version("ptrt")

    dataset.SeriesInstanceUID = _new_uid()
    with parsing(series.files[0]):
        number = series.header.get("SeriesNumber")
    # Viewers sort by number: this comes after the acquired series and still shows its source.
    dataset.SeriesNumber = 10_000 * (1 + (*UNENHANCED, ENHANCED).index(target)) + (
        number % 10_000 if isinstance(number, int) else 0
    )
    dataset.SeriesDate = dataset.ContentDate = now.strftime("%Y%m%d")
    dataset.SeriesTime = dataset.ContentTime = now.strftime("%H%M%S")

    # Printable ASCII is valid in every character set that the source may use; a backslash separates values.
    text = "".join(letter if " " <= letter <= "~" and letter != "\\" else "?" for letter in description)
    text = text if "synthetic" in text[:64].lower() else f"Synthetic {text}"
    dataset.SeriesDescription = text[:64].strip()
    dataset.DerivationDescription = f"{NOTICE} {text}"[:1024].strip()
    dataset.ProtocolName = f"ptrt synthetic {target.upper()}"
    dataset.ImageComments = NOTICE
    dataset.SyntheticData = "YES"
    dataset.ImageType = ["DERIVED", "SECONDARY", "OTHER", "SYNTHETIC", target.upper()]
    dataset.ScanningSequence = "RM"  # research mode, the only term that claims no pulse sequence
    dataset.SequenceVariant = "NONE"
    for keyword in _REQUIRED_BUT_UNKNOWN:
        setattr(dataset, keyword, None)


def _describe_pixels(dataset: Any, series: Series, voxels: np.ndarray, slope: float) -> None:
    first = series.frames[0]
    dataset.Rows, dataset.Columns = first.shape
    dataset.ImageOrientationPatient = _decimals(first.orientation)
    dataset.PixelSpacing = _decimals(first.pixel_spacing)
    dataset.SliceThickness = _decimals(first.thickness) if first.thickness else None
    dataset.SpacingBetweenSlices = _decimals(np.linalg.det(series.image.affine) / first.pixel_spacing.prod())
    dataset.SamplesPerPixel = 1
    dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = 16, 16, 15, 1
    if slope != 1:
        dataset.RescaleSlope, dataset.RescaleIntercept, dataset.RescaleType = _decimals(slope), "0", "US"
    sample = voxels[::3, ::3]
    tissue = sample[sample > 0]
    width = max(math.ceil(np.percentile(tissue, 99.5)), 1) if tissue.size else 1
    dataset.WindowCenter, dataset.WindowWidth = _decimals(width / 2), _decimals(width)


def _describe_slice(dataset: Any, frame: Frame, number: int) -> None:
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = _new_uid()
    dataset.InstanceNumber = number
    dataset.ImagePositionPatient = _decimals(frame.position)
    dataset.pop("SourceImageSequence", None)
    if frame.sop_class and frame.sop_instance:
        with parsing(frame.path):
            source = import_pydicom().Dataset()
            source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID = frame.sop_class, frame.sop_instance
        if frame.index is not None:
            source.ReferencedFrameNumber = frame.index + 1
        source.SpatialLocationsPreserved = "YES"
        dataset.SourceImageSequence = [source]
