"""Finding the images of one DICOM series among whatever else its folder holds."""

import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ptrt.runtime.core.errors import InputError, PtrtError, require
from ptrt.runtime.formats.dicom.detection import starts_as_dicom
from ptrt.runtime.formats.names import DICOM_SUFFIXES

MAX_FILES = 10_000
_WARNING_FILTERS = threading.RLock()  # they are the process's, so two threads would restore each other's
_SERIES_NAMED = 4


class Instance(NamedTuple):
    path: Path
    dataset: Any
    """A pydicom dataset whose pixels are still on disk."""


class Patient(NamedTuple):
    """Never log it. Whatever an anonymiser has blanked is empty."""

    identifier: str
    name: str
    birth_date: str

    @classmethod
    def of(cls, dataset: Any) -> "Patient":
        identifier, name, born = (str(dataset.get(f"Patient{key}") or "") for key in ("ID", "Name", "BirthDate"))
        return cls(identifier.strip(), " ".join(re.findall(r"[^\W_]+", name.casefold())), born.strip())


def are_several(patients: Iterable[Patient]) -> bool:
    """Whether any two contradict each other. A blank contradicts nothing."""
    return any(len(set(values) - {""}) > 1 for values in zip(*patients, strict=True))


def import_pydicom() -> Any:
    return require("pydicom", "dicom", "DICOM")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame `path` for whatever pydicom raises. It parses lazily, so any use of a dataset can fail."""
    try:
        with _WARNING_FILTERS, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom")  # scanners bend the standard in many harmless ways
            yield
    except (PtrtError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"{path}: permission denied; ask for the right to read it") from error
    except Exception as error:  # pydicom and its decoders have no common error class
        raise damaged(path, str(error)) from error


def damaged(path: Path, cause: str) -> InputError:
    cause = " ".join(cause.split())[:160]
    return InputError(f"{path}: cannot be read; it may be truncated or corrupt ({cause}); export or copy it again")


def read_header(path: Path) -> Any | None:
    """The file's dataset with its large values left on disk, or None if it is not DICOM."""
    pydicom = import_pydicom()
    with parsing(path):
        if not starts_as_dicom(path):
            return None
        dataset = pydicom.dcmread(path, defer_size=1024, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, _ = dataset.original_encoding
            syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
        return dataset


def find_series(path: Path, files: Sequence[Path] = ()) -> list[Instance]:
    """The images in a file, under a folder or among its `files`, which must all belong to one series."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; check the path")
    images, others = [], []
    for file in files or (_visible_files(path) if path.is_dir() else [path]):
        dataset = read_header(file) if file.is_file() else None
        if dataset is None:
            others.append(file)
        elif is_image(file, dataset):
            images.append(Instance(file, dataset))
    if lost := lost_slices([image.path for image in images], others):
        raise damaged(lost[0], "it is named like a slice but is not DICOM")
    if not images:
        raise InputError(f"{path}: holds no DICOM images; give the folder of one MR series")
    _check_one_series(path, images)
    return images


def _visible_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}); check its permissions") from error

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise InputError(f"{folder}: holds over {MAX_FILES:,} files; give the folder of one MR series")
    return sorted(files)


def is_image(path: Path, dataset: Any) -> bool:
    """Tell images from the DICOMDIR, reports and presentation states that are exported beside them."""
    with parsing(path):
        if "PixelData" in dataset:
            return True
        kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
        # A file cut short within its first tags has a part of a UID, or nothing after it.
        if not kind or not len(dataset) or "Image Storage" in kind.name:
            raise damaged(path, "it has no pixel data")
        return False


def lost_slices(images: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    """A first or last slice that was copied as an empty file would leave no gap to notice."""
    patterns = set(map(name_pattern, images))
    return [file for file in others if file.suffix.lower() in DICOM_SUFFIXES or name_pattern(file) in patterns]


def name_pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _check_one_series(path: Path, images: list[Instance]) -> None:
    series: dict[str, list[Instance]] = {}
    for image in images:
        with parsing(image.path):
            series.setdefault(str(image.dataset.get("SeriesInstanceUID")), []).append(image)
    if len(series) > 1:
        names = [_series_name(path, members) for members in list(series.values())[:_SERIES_NAMED]]
        listed = ", ".join(names) + (", ..." if len(series) > len(names) else "")
        raise InputError(f"{path}: holds {len(series)} series: {listed}; give a folder with only one")


def _series_name(folder: Path, members: list[Instance]) -> str:
    path, dataset = members[0]
    with parsing(path):
        description = str(dataset.get("SeriesDescription") or "")
        more = f" and {len(members) - 1} more" if len(members) > 1 else ""
        return f"{dataset.get('SeriesNumber') or '?'} {description!r} ({path.relative_to(folder)}{more})"
