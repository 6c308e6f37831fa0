"""Sorting the DICOM files of a folder tree into series."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.core.errors import BackendUnavailable, InputError, install_hint
from ptrt.runtime.formats.declarations import declared
from ptrt.runtime.formats.dicom.files import Instance, import_pydicom, is_image, lost_slices, parsing, read_header
from ptrt.runtime.formats.dicom.frames import read_tags
from ptrt.runtime.formats.tags import Tags
from ptrt.runtime.formats.words import LOCALISER

MOST_OF_A_LOCALISER = 0.75  # in one plane; a stack with a stray slice has more, and is refused when it is read


@dataclass
class _Series:
    tags: Tags
    study: str
    patient: str
    is_mr: bool
    files: list[Path] = field(default_factory=list)
    planes: Counter[tuple[float, ...]] = field(default_factory=Counter)
    """How many of its files have each orientation."""

    def add(self, file: Path, plane: tuple[float, ...]) -> None:
        self.files.append(file)
        alike = (known for known in self.planes if len(known) == len(plane) and math.dist(known, plane) < 0.1)
        self.planes[next(alike, plane)] += 1

    def why_no_scan(self) -> str | None:
        if not self.is_mr:
            return "not MR"
        is_localiser = max(self.planes.values()) <= MOST_OF_A_LOCALISER * self.planes.total()
        return f"{LOCALISER}, by the planes of its slices" if is_localiser else None


def series_entries(root: Path, folders: Sequence[Sequence[Path]]) -> list[Entry]:
    """`folders` has the files of each folder that holds DICOM."""
    try:
        import_pydicom()
    except BackendUnavailable:
        return [_unreadable(root, files[0].parent, f"it is DICOM; {install_hint('dicom')}") for files in folders]
    found: dict[tuple[str, str], _Series] = {}
    entries = []
    for files in folders:
        here, damaged = _sort(files, found)
        for series in here:
            series.files += damaged  # it may be a slice of any of them, so each is refused when it is read
        if damaged and not here:
            entries.append(_unreadable(root, files[0].parent, "its DICOM files are damaged; export them again"))
    homes = [Path(os.path.commonpath(series.files)) for series in found.values()]
    sharing = Counter(homes)
    for series, home in zip(found.values(), homes, strict=True):
        path = home if sharing[home] == 1 and home != root else series.files[0]
        said = declared(path, series.tags)
        if why := series.why_no_scan():
            said = replace(said, contrast=None, other=why)
        entries.append(Entry(path.relative_to(root), said, None, tuple(series.files), series.study, series.patient))
    return entries


def _sort(files: Sequence[Path], found: dict[tuple[str, str], _Series]) -> tuple[list[_Series], list[Path]]:
    """Add one folder's files to their series. Gives those series, and the files that are damaged slices."""
    here, images, others, damaged = {}, [], [], []
    for file in files:
        try:
            dataset = read_header(file) if file.is_file() else None
            if dataset is None:
                others.append(file)
            elif is_image(file, dataset):
                with parsing(file):
                    study = str(dataset.get("StudyInstanceUID") or file.parent.parent)
                    patient = str(dataset.get("PatientID") or "")
                    key = (f"{patient} {study}", str(dataset.get("SeriesInstanceUID") or file.parent))
                    plane = tuple(map(float, dataset.get("ImageOrientationPatient") or ()))
                    if key not in found:
                        found[key] = _Series(
                            read_tags(Instance(file, dataset)), key[0], patient, dataset.get("Modality") == "MR"
                        )
                here[key] = found[key]
                found[key].add(file, plane)
                images.append(file)
        except InputError:
            damaged.append(file)
    return list(here.values()), damaged + lost_slices(images, others)


def _unreadable(root: Path, folder: Path, why: str) -> Entry:
    return Entry(folder.relative_to(root), declared(folder, {}), why)
