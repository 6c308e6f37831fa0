"""Every image under a folder, with what it declares. A scan is a file or a DICOM series."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.declarations import Declaration, declared
from ptrt.runtime.formats.dicom.detection import is_dicom
from ptrt.runtime.formats.names import says_synthetic, scan_stem, scan_suffix, unread_format
from ptrt.runtime.formats.sidecars import Sidecars
from ptrt.runtime.formats.sources import Source, read_source
from ptrt.runtime.formats.volumes import ScanLike, grid_of, is_synthetic, member_files, open_image
from ptrt.runtime.imaging.scan import Scan, same_grid

DAMAGED = "its DICOM files are damaged; export them again"
BRAIN_MM = 140
SLAB = 0.9  # of what another scan's field of view can hold of a brain

_VOXEL_HALVES = (".img", ".img.gz")
_NEVER_DICOM = (".json", ".raw", ".zraw", ".brik", ".rec")  # bare voxels may start as a DICOM tag does

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Entry:
    path: Path
    """From the listed folder. For DICOM the series' folder, or its first file if it has no folder to itself."""
    declared: Declaration = field(compare=False)
    unreadable: str | None = None
    """Why ptrt cannot read it at all."""
    slices: tuple[Path, ...] = field(default=(), repr=False, compare=False)
    """A DICOM series' files, by their whole paths."""
    study: str | None = field(default=None, repr=False, compare=False)
    patient: str | None = field(default=None, repr=False, compare=False)
    """Like `study`, a DICOM identifier. Never log them."""
    room: float = field(default=0.0, repr=False, compare=False)
    """The share of a brain that its field of view could hold. 0 if its header does not say."""
    names_subject: bool = field(default=True, repr=False, compare=False)
    """What precedes its last word is its session's name, as it is not in `A_301_T1W`."""

    @property
    def contrast(self) -> str | None:
        return self.declared.contrast

    @property
    def stem(self) -> str:
        return scan_stem(self.path)

    def is_slab_beside(self, others: Iterable["Entry"]) -> bool:
        return any(0 < self.room < SLAB * other.room for other in others)

    def files(self, root: Path) -> list[Path]:
        return list(self.slices) or member_files(open_image(root / self.path))

    def read(self, root: Path, mask: ScanLike | None = None) -> Source:
        """The catalogue's contrast stands, since it has seen the names of the subject's other scans."""
        return replace(read_source(root / self.path, mask, slices=self.slices), named=self.contrast)

    def grid(self, root: Path) -> Scan:
        """Its geometry, from headers alone."""
        if not self.slices:
            return grid_of(open_image(root / self.path), str(self.path))
        from ptrt.runtime.formats.dicom.reading import open_series

        return grid_of(open_series(root / self.path, self.slices), str(self.path))


class Grids:
    """Compares the grids of a folder's images, and reads each header once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._known: dict[Entry, Scan | None] = {}

    def same(self, a: Entry, b: Entry) -> bool:
        """A damaged image counts as being on any grid, so that it is used, and whoever reads it names it."""
        for entry in (a, b):
            if entry not in self._known:
                self._known[entry] = None
                with suppress(InputError):
                    self._known[entry] = entry.grid(self.root)
        first, second = self._known[a], self._known[b]
        return first is None or second is None or same_grid(first, second)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def room_in(sides_mm: Iterable[float]) -> float:
    return math.prod(min(1.0, float(side) / BRAIN_MM) for side in sides_mm)


def room_of(grid: Scan) -> float:
    return room_in(np.linalg.norm(grid.affine[:3, :3], axis=0) * grid.voxels.shape)


def walk(root: Path, skip: Callable[[Path], bool] = lambda folder: False) -> Iterator[list[Path]]:
    """The files of each folder, sorted, without hidden ones. A folder that several links lead to counts once."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot list this folder ({error.strerror}); check its permissions")

    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=refuse):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and not skip(Path(folder, name)))
        yield [Path(folder, name) for name in sorted(names) if name[0] != "."]


def scan_files(root: Path, skip_folders: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Every image file that ptrt reads. An hdr/img pair counts once, as its header."""
    for files in walk(root, lambda folder: folder.name in skip_folders):
        yield from (path for path in files if scan_suffix(path) not in (None, *_VOXEL_HALVES))


def list_entries(root: Path, skip: Callable[[Path], bool]) -> list[Entry]:
    """Headers and sidecars are read, and no voxels."""
    entries, dicom, sidecars = [], [], Sidecars()
    for files in walk(root, skip):
        headers = {scan_stem(path) for path in files if (scan_suffix(path) or "").startswith(".hdr")}
        rest = []
        for path in files:
            if scan_suffix(path) in _VOXEL_HALVES and scan_stem(path) in headers:
                continue
            if scan_suffix(path) or unread_format(path):
                entries.append(_file_entry(root, path, sidecars))
            elif path.suffix.lower() not in _NEVER_DICOM:
                rest.append(path)
        if any(map(is_dicom, rest)):
            dicom.append(rest)
    if dicom:
        from ptrt.runtime.catalogue.series import series_entries

        entries += series_entries(root, dicom)
    return entries


def _file_entry(root: Path, path: Path, sidecars: Sidecars) -> Entry:
    """A damaged file or sidecar is known by its name, and whoever reads it is told the rest."""
    relative, kind = path.relative_to(root), unread_format(path)
    try:
        said = declared(path, sidecars=sidecars)
    except InputError:
        said = declared(path, dicom={})
    if kind:
        return Entry(relative, said, f"ptrt does not read {kind}; convert it to .nii.gz")
    # Other tools leave no mark in the header, so the folders count too.
    marked = any(says_synthetic(folder) and folder.isalpha() for folder in relative.parent.parts)
    room = 0.0
    if not (marked or said.labels):  # a segmenter may copy a synthetic scan's header to its labels
        with suppress(InputError):
            marked = is_synthetic(image := open_image(path))
            room = room_of(grid_of(image, path.name))
    return Entry(relative, replace(said, synthetic=said.synthetic or marked), room=room)
