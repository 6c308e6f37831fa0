"""The catalogue as training, calibration and scoring need it: one scan of each contrast for each subject."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ptrt.runtime.catalogue.choosing import tie
from ptrt.runtime.catalogue.grouping import Place
from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.catalogue.patients import patient_of
from ptrt.runtime.catalogue.sessions import Catalogue, Session, read_catalogue
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.runtime.formats.names import LABELS, parse_name


@dataclass
class Subject:
    """One session."""

    name: str
    scans: dict[str, Path] = field(default_factory=dict)
    """By kind: a contrast or LABELS. `read_scan` reads each, whether it is a file or a DICOM series."""
    patient: str = ""
    """Shared by the sessions of one person."""
    slices: dict[str, tuple[Path, ...]] = field(default_factory=dict, repr=False, compare=False)
    """The files of each DICOM series, which may share a folder with others."""
    masks: dict[str, Path | None] = field(default_factory=dict)
    """The brain masks, by contrast."""

    def __post_init__(self) -> None:
        self.patient = self.patient or self.name


def one_of_each(session: Session) -> tuple[Entry, ...]:
    """Its scans in the order of the contrasts, for work that needs all of them and cannot choose among repeats."""
    for scan, why in session.unread:
        if scan.contrast and all(other.contrast != scan.contrast for other in session.scans):
            raise InputError(f"{scan.path.as_posix()}: {why}")
    found: dict[str, Entry] = {}
    for scan in session.scans:
        if scan.contrast is None:
            raise InputError(f"{scan.path.as_posix()}: declares no contrast; end its name with one, such as _t1")
        if (first := found.setdefault(scan.contrast, scan)) != scan:
            raise InputError(tie(first, scan))
    return tuple(found[contrast] for contrast in CONTRASTS if contrast in found)


def subject_of(root: Path, scans: Sequence[Entry], masks: Sequence[Path | None]) -> Subject:
    """From one scan of each contrast, and a mask or None for each."""
    subject = Subject(scans[0].path.as_posix())
    for scan, mask in zip(scans, masks, strict=True):
        kind = str(scan.contrast)
        subject.scans[kind], subject.slices[kind], subject.masks[kind] = root / scan.path, scan.slices, mask
    return subject


def subject_scans(catalogue: Catalogue) -> Iterator[tuple[Place, str, str, Entry]]:
    """Each real scan and label map with its subject, patient and kind. A session's repeated runs count apart."""
    for session in catalogue.sessions:
        named = [(entry.contrast, entry) for entry in session.scans if entry.contrast]
        repeats = len(dict(named)) < len(named)
        for kind, entry in named:
            name = parse_name(entry.path).subject if repeats else session.name
            yield Place(session.folder, name), session.patient, kind, entry
    for place, entry in catalogue.labels:
        yield place, patient_of(*place), LABELS, entry


def find_subjects(root: Path) -> list[Subject]:
    """Those whose scans declare a contrast. Two scans that claim one place are refused."""
    found = list(subject_scans(read_catalogue(root)))
    folders = Counter(folder.name for folder, name in {place for place, *_ in found} if not name)
    subjects: dict[str, Subject] = {}
    for (folder, name), patient, kind, entry in found:
        name = name or (folder.as_posix() if folders[folder.name] > 1 else (root / folder).absolute().name)
        scans, path = subjects.setdefault(name, Subject(name, patient=patient)).scans, root / entry.path
        if kind in scans:
            raise InputError(f"{path}: {scans[kind]} is also the {kind} of subject {name}; keep one of them")
        scans[kind], subjects[name].slices[kind] = path, entry.slices
    return [subjects[name] for name in sorted(subjects)]


def subject_groups(root: Path) -> list[list[Subject]]:
    """Those of train/ and those of val/ if `root` has both folders, else all of them as one group."""
    folders = [root / "train", root / "val"]
    return [find_subjects(folder) for folder in (folders if all(map(Path.is_dir, folders)) else [root])]
