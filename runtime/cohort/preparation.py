"""Writing each subject's real contrasts stripped and aligned, in a folder that appears whole or not at all."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.exams import RealExam, read_real_exam
from ptrt.runtime.catalogue.grouping import Place
from ptrt.runtime.catalogue.listing import Entry, Grids, grouped
from ptrt.runtime.catalogue.masks import Masks
from ptrt.runtime.catalogue.sessions import Catalogue, Session, read_catalogue
from ptrt.runtime.catalogue.subjects import one_of_each, subject_of
from ptrt.runtime.cohort.outputs import BRATS_WORDS, real_image, unused_lines
from ptrt.runtime.cohort.planning import refuse_if_empty
from ptrt.runtime.cohort.records import DONE, FAILED, files_of, stamp, unchanged
from ptrt.runtime.cohort.request import shortened
from ptrt.runtime.cohort.summary import check_own_file
from ptrt.runtime.core.errors import InputError, OutOfMemory, OutputError, PtrtError, needing_memory
from ptrt.runtime.core.files import atomic_folder, json_bytes
from ptrt.runtime.core.tables import write_csv
from ptrt.runtime.core.tasks import display
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.nifti_writing import write_nifti
from ptrt.runtime.imaging.exam import FULL_COVERAGE
from ptrt.runtime.imaging.scan import Scan
from ptrt.runtime.labelling import mislabelled

KEPT = "kept"
RECORD, TABLE = "prepared.json", "prepared.csv"
COLUMNS = ("status", "folder", "reason", "notes")
Folder = str | PathLike[str]


@dataclass(frozen=True)
class Prepared:
    """What became of one subject."""

    status: str
    """`done`, `kept` if it was up to date, or `failed`."""
    folder: str
    """From the output folder."""
    reason: str = ""
    notes: tuple[str, ...] = ()


def prepare_cohort(
    folder: Folder,
    out: Folder,
    *,
    mask: Folder | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: Callable[[Prepared], None] = lambda subject: None,
    notify: Callable[[str], None] = lambda message: None,
) -> list[Prepared]:
    """A bad subject is returned as failed, and the rest go on. `notify` is told of the images that are not used."""
    root, results = Path(folder).resolve(), Path(out).resolve()
    if root.is_relative_to(results):
        raise OutputError(f"{out}: holds the input; choose a new folder")
    if threads is not None and threads < 1:
        raise InputError("threads must be at least 1")
    check_own_file(results / TABLE, ",".join(COLUMNS).encode())
    catalogue = read_catalogue(root, [results])
    refuse_if_empty(catalogue)
    masks = None if mask is None else Path(mask).resolve()
    work = _Preparation(catalogue, results, masks, threads or granted_threads(), overwrite)
    for line in unused_lines(work.unused()):
        notify(line)
    subjects, places = [], _places(catalogue)
    namesakes = Counter(place.casefold() for place in places)  # some file systems ignore case
    for session, place in zip(catalogue.sessions, places, strict=True):
        clash = f"{session} and another subject would share this folder; rename one of them"
        subjects.append(Prepared(FAILED, place, clash) if namesakes[place.casefold()] > 1 else work.run(session, place))
        progress(subjects[-1])
    write_csv(results / TABLE, COLUMNS, (asdict(one) | {"notes": "; ".join(one.notes)} for one in subjects))
    return subjects


def _places(catalogue: Catalogue) -> list[str]:
    """A folder is replaced whole, so none may hold another subject's."""
    places = [Path(one.name if catalogue.is_bids and one.name else str(one)) for one in catalogue.sessions]
    holders = {Path(), *(parent for place in places for parent in place.parents)}
    return [(place / "scans" if place in holders else place).as_posix() for place in places]


class _Preparation:
    def __init__(self, catalogue: Catalogue, out: Path, masks: Path | None, threads: int, overwrite: bool) -> None:
        self._catalogue, self._out, self._mask_folder = catalogue, out, masks
        self._threads, self._overwrite = threads, overwrite
        self._masks, self._classifier = Masks(catalogue, masks), Classifier(bundle := Bundle())
        self._network = bundle.network
        # A label map in another folder is a subject's if no other subject has that name.
        places = {Place(session.folder, session.name) for session in catalogue.sessions}
        named = {name: same[0] for name, same in grouped(places, lambda one: one.name).items() if name and not same[1:]}
        owned = ((place if place in places else named.get(place.name), entry) for place, entry in catalogue.labels)
        self._labels = grouped((pair for pair in owned if pair[0]), lambda pair: pair[0])

    def unused(self) -> list[tuple[str, str]]:
        carried = {entry for pairs in self._labels.values() for _, entry in pairs}
        return [
            (entry.path.as_posix(), reason)
            for entry, reason in self._catalogue.unused
            if entry not in carried and not self._masks.may_use(entry)
        ]

    def run(self, session: Session, place: str) -> Prepared:
        try:
            with needing_memory(place):
                return self._prepare(session, place)
        except (InputError, OutOfMemory) as error:
            reason = str(error)
        except PtrtError:
            raise
        except Exception as error:  # whatever one odd file sets off must not cost the rest of the cohort
            reason = f"{type(error).__name__} while reading it ({error}); check its files"
        return Prepared(FAILED, place, shortened(reason, (self._catalogue.root, self._out, self._mask_folder)))

    def _prepare(self, session: Session, place: str) -> Prepared:
        root, folder = self._catalogue.root, self._out / place
        grids, labels = Grids(root), self._label_map(session)
        scans = sorted(one_of_each(session), key=lambda scan: any(not grids.same(scan, one) for one in labels))
        masks = self._masks.of(session, scans, grids)
        inputs, sources = files_of(root, [*scans, *labels], masks), [scan.path.as_posix() for scan in scans]
        if (earlier := _own_record(folder)) and not self._overwrite:
            files = [(folder / name, was) for name, was in earlier["files"].items()]
            named = {placed["source"]: contrast for contrast, placed in earlier["contrasts"].items()}
            is_alike = earlier["sources"] == sources and len(inputs) == len(earlier["inputs"])
            is_alike &= named == {scan.path.as_posix(): scan.contrast for scan in scans}
            if is_alike and all(unchanged(*pair) for pair in (*files, *zip(inputs, earlier["inputs"], strict=True))):
                return Prepared(KEPT, place, notes=tuple(earlier["notes"]))
            raise InputError(
                f"{folder}: was prepared from other files or contrasts, or lacks a file; pass --overwrite to replace it"
            )
        stamps, subject = [stamp(path) for path in inputs], subject_of(root, scans, masks)
        if labels:
            subject.scans[LABELS] = root / labels[0].path
        exam = read_real_exam(subject, self._network, with_labels=True, threads=self._threads).complete()
        refused, suspect = mislabelled(exam, self._classifier)
        for reason in refused.values():
            raise InputError(reason)
        notes = (*(shortened(doubt, (root,)) for doubt in suspect.values()), *_notes(exam))
        with atomic_folder(folder) as staged:
            for word, what, scan in _volumes(exam):
                name = "_".join(filter(None, (session.name, word)))
                write_nifti(real_image(scan, what), staged / f"{name}.nii.gz", compress=True)
            written = {path.name: stamp(path, will_move=True) for path in sorted(staged.iterdir())}
            record = {"contrasts": _placements(exam, scans), "notes": notes, "sources": sources}
            (staged / RECORD).write_bytes(json_bytes(record | {"inputs": stamps, "files": written}))
            _own_record(folder)  # again, because it may have gained a file meanwhile
        return Prepared(DONE, place, notes=notes)

    def _label_map(self, session: Session) -> list[Entry]:
        """One or none."""
        labels = [entry for _, entry in self._labels.get(Place(session.folder, session.name), ())]
        if len(labels) > 1:
            raise InputError(f"{labels[0].path} and {labels[1].path} are both its label map; keep one of them")
        return labels


def _own_record(folder: Path) -> dict[str, Any] | None:
    """None if there is nothing to lose. A folder with anything but what was written there is refused."""
    if not os.path.lexists(folder):
        return None
    try:
        if not folder.is_symlink():
            if not (names := {path.name for path in folder.iterdir()}):
                return None
            record = json.loads((folder / RECORD).read_bytes())
            if all(unchanged(folder / name, record["files"][name]) for name in names - {RECORD}):
                return {key: record[key] for key in ("files", "inputs", "sources", "notes", "contrasts")}
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise InputError(f"{folder}: is in the way, and is not as ptrt prepare wrote it; move or delete it")


def _volumes(exam: RealExam) -> Iterator[tuple[str, str, Scan]]:
    """Each with the last word of its name, and what its header calls it."""
    for contrast in exam.scans:
        yield BRATS_WORDS[contrast], display(contrast), exam.stripped(contrast)
    yield "brain_mask", "brain mask", exam.mask()
    if exam.labels is not None:
        yield LABELS, "label map", exam.on_grid(exam.labels.astype(exam.labels.dtype.newbyteorder("=")))


def _placements(exam: RealExam, scans: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    sources = {scan.contrast: scan.path.as_posix() for scan in scans}
    return {
        contrast: {
            "source": sources[contrast],
            "coverage": round(member.coverage, 3),
            "transform": (np.eye(4) if member.transform is None else member.transform).tolist(),
        }
        for contrast, member in exam.members.items()
    }


def _notes(exam: RealExam) -> Iterator[str]:
    if exam.exam.brain.stripped:
        yield "ptrt found the brain in it"
    yield from exam.moves()
    for contrast, member in exam.members.items():
        yield from (f"the {display(contrast)}: {note}" for note in exam.scans[contrast].notes)
        if member.coverage < FULL_COVERAGE:
            yield f"the {display(contrast)} covers {member.coverage:.0%} of the brain, and is 0 in the rest"
