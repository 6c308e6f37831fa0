"""Sorting the DICOM files of a folder tree into series."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from ptrt.runtime.catalogue.listing import DAMAGED, Entry, room_in, room_of
from ptrt.runtime.core.errors import BackendUnavailable, InputError, install_hint
from ptrt.runtime.formats.declarations import declared
from ptrt.runtime.formats.dicom.files import (
    Instance,
    Patient,
    are_several,
    import_pydicom,
    is_image,
    lost_slices,
    name_pattern,
    parsing,
    read_header,
)
from ptrt.runtime.formats.dicom.frames import read_tags
from ptrt.runtime.formats.tags import Tags, t2_echo
from ptrt.runtime.formats.words import LOCALISER

MOST_OF_A_LOCALISER = 0.75  # in one plane; a stack with a stray slice has more, and is refused when it is read


@dataclass(eq=False)
class _Series:
    study: str
    patient: Patient
    is_mr: bool
    files: list[Path] = field(default_factory=list)
    echoes: dict[float, Tags] = field(default_factory=dict)
    """The tags of the first file with each echo time."""
    planes: Counter[tuple[float, ...]] = field(default_factory=Counter)
    """How many of its files have each orientation."""
    positions: set[tuple[float, ...]] = field(default_factory=set)
    sides_mm: tuple[float, ...] = ()
    """Of a slice."""
    numbers: set[int] = field(default_factory=set)

    def add(self, instance: Instance) -> None:
        dataset = instance.dataset
        plane, position = (
            tuple(map(float, dataset.get(f"Image{key}Patient") or ())) for key in ("Orientation", "Position")
        )
        if (echo := float(dataset.get("EchoTime") or 0)) not in self.echoes:
            self.echoes[echo] = read_tags(instance)
        if not self.files and (spacing := dataset.get("PixelSpacing")):
            self.sides_mm = float(spacing[0]) * dataset.Rows, float(spacing[1]) * dataset.Columns
        if len(position) == 3:
            self.positions.add(position)
        if isinstance(number := dataset.get("InstanceNumber"), int):
            self.numbers.add(number)
        self.files.append(instance.path)
        alike = (known for known in self.planes if len(known) == len(plane) and math.dist(known, plane) < 0.1)
        self.planes[next(alike, plane)] += 1

    def tags(self) -> Tags:
        return self.echoes[t2_echo(self.echoes) or next(iter(self.echoes))]

    def skipped_numbers(self) -> int:
        return max(self.numbers) - min(self.numbers) + 1 - len(self.numbers) if self.numbers else 0

    def room(self, root: Path, entry: Entry) -> float:
        if (count := len(self.positions)) > 1:
            depth = np.linalg.norm(np.ptp(list(self.positions), axis=0)) * count / (count - 1)
            return room_in((*self.sides_mm, float(depth)))
        with suppress(InputError):
            if entry.contrast:
                return room_of(entry.grid(root))
        return 0.0

    def why_no_scan(self) -> str | None:
        if not self.is_mr:
            return "not MR"
        is_localiser = max(self.planes.values()) <= MOST_OF_A_LOCALISER * self.planes.total()
        return f"{LOCALISER}, by the planes of its slices" if is_localiser else None


_Found = dict[tuple[Patient, str, str], _Series]


def series_entries(root: Path, folders: Sequence[Sequence[Path]]) -> list[Entry]:
    """`folders` has the files of each folder that holds DICOM."""
    try:
        import_pydicom()
    except BackendUnavailable:
        return [_unreadable(root, files[0].parent, f"it is DICOM; {install_hint('dicom')}") for files in folders]
    found: _Found = {}
    entries = []
    for files in folders:
        owners, damaged = _sort(files, found)
        for file, suspects in _suspects(owners, damaged) if damaged else ():
            for series in suspects:
                series.files.append(file)  # so that it is refused when it is read
        if damaged and not owners:
            entries.append(_unreadable(root, files[0].parent, DAMAGED))
    whole = [series for series in found.values() if series.files]
    homes = [Path(os.path.commonpath(series.files)) for series in whole]
    sharing, patients = Counter(homes), defaultdict(set)
    for series in whole:
        patients[series.study].add(series.patient)
    mixed = {study for study, own in patients.items() if are_several(own)}
    for series, home in zip(whole, homes, strict=True):
        path = home if sharing[home] == 1 and home != root else series.files[0]
        said = declared(path, series.tags())
        if why := series.why_no_scan():
            said = replace(said, contrast=None, other=why)
        study = f"{series.patient} {series.study}" if series.study in mixed else series.study
        entry = Entry(path.relative_to(root), said, None, tuple(series.files), study, series.patient.identifier)
        entries.append(replace(entry, room=series.room(root, entry)))
    return entries


def _sort(files: Sequence[Path], found: _Found) -> tuple[dict[Path, _Series], list[Path]]:
    """Add one folder's files to their series. Gives each image's series, and the files that are damaged slices."""
    owners, others, damaged = {}, [], []
    for file in files:
        try:
            dataset = read_header(file) if file.is_file() else None
            if dataset is None:
                others.append(file)
            elif is_image(file, dataset):
                with parsing(file):
                    patient = Patient.of(dataset)
                    study = f"{patient.identifier} {dataset.get('StudyInstanceUID') or file.parent.parent}"
                    key = (patient, study, str(dataset.get("SeriesInstanceUID") or file.parent))
                    if key not in found:
                        found[key] = _Series(study, patient, dataset.get("Modality") == "MR")
                    found[key].add(Instance(file, dataset))
                owners[file] = found[key]
        except InputError:
            damaged.append(file)
    return owners, damaged + lost_slices(list(owners), others)


def _suspects(owners: dict[Path, _Series], damaged: list[Path]) -> Iterator[tuple[Path, list[_Series]]]:
    """For each damaged file of a folder, the series that it may be a slice of: all, unless something says which."""
    every = list(dict.fromkeys(owners.values()))
    holed = [series for series in every if series.skipped_numbers()]
    fills_holes = sum(series.skipped_numbers() for series in holed) == len(damaged)
    by_pattern: dict[str, Counter[_Series]] = defaultdict(Counter)
    for file, series in owners.items():
        by_pattern[name_pattern(file)][series] += 1
    ordered = sorted([*owners, *damaged], key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name))
    runs = [(series, list(files)) for series, files in groupby(ordered, owners.get)]
    is_in_order = len(list(groupby(series for series, _ in runs if series))) == len(every)
    for at, (own, files) in enumerate(runs):
        before, after = (runs[near][0] if 0 <= near < len(runs) else None for near in (at - 1, at + 1))
        for file in () if own else files:
            namesakes = by_pattern[name_pattern(file)]
            if len(namesakes) == 1 and len(by_pattern) <= 2 * len(every) and namesakes.total() > 1:
                yield file, list(namesakes)
            elif is_in_order and before and before is after:
                yield file, [before]
            else:
                yield file, holed if fills_holes else every


def _unreadable(root: Path, folder: Path, why: str) -> Entry:
    return Entry(folder.relative_to(root), declared(folder, {}), why)
